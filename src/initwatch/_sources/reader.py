"""The sources' only way to the clock and to probes. A probe that hangs or fails costs one missing fact."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any, TypeVar

from .._base.formatting import clean
from .._base.threads import Event
from .._base.worker import Worker

_T = TypeVar("_T")
_SLOW_SEC = 2.0
_MOST_HUNG = 24
_MOST_STRETCH = 8  # A probe that is known to be slow gets up to this many times the limit.


class Unanswered(OSError):
    """The probe has not returned."""


class _ProbeCall:
    def __init__(self, probe: Callable[[], Any]) -> None:
        self.probe = probe
        self.done = Event()
        self.took = 0.0
        self.value: Any = None
        self.error: Exception | None = None

    def run(self) -> None:
        began = monotonic()
        try:
            self.value = self.probe()
        except Exception as error:
            self.error = error
        self.took = monotonic() - began
        self.done.set()


class Limiter:
    """Calls probes on a worker thread, and raises Unanswered after `seconds`. For one calling thread.

    A hung probe keeps its worker, and later probes get a new one. No probe with the same key runs until
    the hung one returns, so a hung mount costs one thread and not one for each call.

    A late result describes some earlier moment, so it is dropped. The next call with that key is given
    more time instead, so that a probe which is always slow still answers.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._worker = Worker("probe")
        self._late: dict[Hashable, _ProbeCall] = {}

    def __call__(self, key: Hashable, probe: Callable[[], _T]) -> _T:
        allowed = self.seconds
        if (late := self._late.get(key)) is not None:
            if not late.done.is_set():
                raise Unanswered("it did not answer in time")
            allowed = min(2 * self._late.pop(key).took, _MOST_STRETCH * allowed)
        call = self._start(probe)
        if not call.done.wait(max(allowed, self.seconds)):
            self._late[key] = call
            self._replace_worker(0.0)
            raise Unanswered("it did not answer in time")
        if call.took > self.seconds:
            self._late[key] = call
        if call.error is not None:
            raise call.error
        return call.value  # type: ignore[no-any-return]

    def _start(self, probe: Callable[[], Any]) -> _ProbeCall:
        if len(self._late) >= _MOST_HUNG:
            self._late = {key: call for key, call in self._late.items() if not call.done.is_set()}
        if len(self._late) >= _MOST_HUNG:
            raise Unanswered("too many probes are hung")
        call = _ProbeCall(probe)
        try:
            self._worker.add(call.run)
        except RuntimeError as error:
            raise Unanswered("no thread could start") from error
        return call

    def _replace_worker(self, timeout: float) -> None:
        """The new worker starts no thread until it has a probe to run."""
        old, self._worker = self._worker, Worker("probe")
        old.close(timeout)

    def close(self) -> None:
        """Ends its thread. A later probe starts another."""
        self._replace_worker(0.2)


class Reader:
    """Calls probes for one thread at a time. Whatever goes wrong in a probe comes out as an OSError.

    A probe's positional arguments say what is read, and must be plain values: with the probe's name they identify the
    reading, to the time limit and in a recording. Its keyword arguments are what earlier readings have given.
    """

    def __init__(self) -> None:
        self.limit = Limiter(1.0)
        self._slow_limit = Limiter(_SLOW_SEC)
        self.faults: list[str] = []  # Those of initwatch's own probes, in this look.

    def now(self) -> float:
        return monotonic()

    def begin_look(self, period: float) -> None:
        self.limit.seconds, self.faults = min(max(period / 4, 0.5), 2.0), []

    def __call__(self, probe: Callable[..., _T], *what: Hashable, **given: Any) -> _T:
        """Under the time limit."""
        return self._call(self.limit, probe, what, given)

    def slowly(self, probe: Callable[..., _T], *what: Hashable, **given: Any) -> _T:
        """For a probe that walks a process's memory, and needs more time."""
        return self._call(self._slow_limit, probe, what, given)

    def directly(self, probe: Callable[..., _T], *what: Hashable, **given: Any) -> _T:
        """For a probe that cannot hang, or has a time limit of its own."""
        return self._call(None, probe, what, given)

    def _call(
        self,
        limit: Limiter | None,
        probe: Callable[..., _T],
        what: tuple[Hashable, ...],
        given: dict[str, Any],
    ) -> _T:
        try:
            return limit((probe, what), lambda: probe(*what, **given)) if limit else probe(*what, **given)
        except OSError:
            raise
        except Exception as error:
            self.faults.append(clean(f"initwatch's probe {probe.__name__} met a fault: {error!r}"))
            raise Unanswered("the probe met a fault") from error

    def close(self) -> None:
        self.limit.close()
        self._slow_limit.close()
