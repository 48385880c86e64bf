"""When each signal of a process's progress last advanced. Pure.

Every source reports here, and a checkpoint erases nothing. A signal that is not reported is still.
"""

from __future__ import annotations

from typing import NamedTuple

from .._base.formatting import clean
from .._model.evidence import Progress

_MOST_SIGNALS = 24


class _Signal(NamedTuple):
    kind: str  # As in `Progress`.
    tid: int
    is_unawaited: bool


class _Advance(NamedTuple):
    time: float
    rate: float
    target: str


class History:
    def __init__(self) -> None:
        self._latest: dict[_Signal, _Advance] = {}
        # By thread, for those that now only spin in a wait: when each was last seen to work, if ever.
        self.spinning: dict[int, float | None] = {}

    def advanced(
        self,
        kind: str,
        tid: int,
        time: float,
        rate: float = 0.0,
        target: str = "",
        *,
        is_unawaited: bool = False,
    ) -> None:
        self._latest[_Signal(kind, tid, is_unawaited)] = _Advance(time, rate, target)

    def moved_bytes(
        self, kind: str, tid: int, time: float, amount: float, seconds: float, target: str
    ) -> None:
        """`amount` moved in the `seconds` before `time`. The rate is spread over any pause, and smoothed."""
        rate, earlier = amount / seconds, self._latest.get(_Signal(kind, tid, False))
        if earlier is not None and time > earlier.time:
            rate = (amount / max(time - earlier.time, seconds) + earlier.rate) / 2
            target = target or earlier.target
        self.advanced(kind, tid, time, rate, target)

    def unknown(self, tid: int, time: float, why: str) -> None:
        """The thread may have advanced unseen."""
        self.advanced("unmeasured", tid, time, target=why)

    def computed(self, tid: int) -> bool:
        return _Signal("cpu", tid, False) in self._latest

    def signals(self, now: float) -> tuple[Progress, ...]:
        """The newest first. The CPU time of a thread that only waits, such as NCCL's proxy, is left out."""
        self._latest = dict(sorted(self._latest.items(), key=lambda item: -item[1].time)[:_MOST_SIGNALS])
        found = []
        for (kind, tid, is_unawaited), (time, rate, target) in self._latest.items():
            if (worked_at := self.spinning.get(tid, time) if kind == "cpu" else time) is not None:
                found.append(Progress(kind, now - worked_at, rate, clean(target), tid, is_unawaited))
        return tuple(found)
