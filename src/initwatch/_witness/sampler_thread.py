"""Takes looks at the rank on a thread of its own, so that a slow probe never delays news of a death."""

from __future__ import annotations

import time
from _queue import Empty, SimpleQueue  # gevent replaces those in `queue`.
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import structs

from .._base.formatting import clean
from .._base.masking import masked
from .._base.threads import OwnThread, own_native_ids, wait_for_end
from .._model.evidence import Progress, Snapshot
from .._probes import procfs, pyspy
from .._rank.shared_state import BEAT, WATCHER, SharedState
from .._rank.watcher import TICK_SEC
from .._sampling.sampler import Sampler

if TYPE_CHECKING:
    from .._base.raw_stacks import RawThread

_FROZEN_AFTER_SEC = 0.3
_SURELY_FROZEN_SEC = 3.0
_PYSPY_SEC = 5.0
_INSIDE = "the witness is a thread, so it cannot see this rank stopped, holding the GIL or dying"


class Look(NamedTuple):
    stamp: float  # The checkpoint that it belongs to.
    first: float  # When the first look since that checkpoint was taken.
    time: float
    number: int
    evidence: Snapshot


class SamplerThread:
    def __init__(
        self,
        board: SharedState,
        brief: dict[str, Any],
        inside: bool,
        ask: Callable[[], None],
        wake: Callable[[], None],
    ) -> None:
        self._board, self._brief, self._inside, self._ask, self._wake = board, brief, inside, ask, wake
        self._observer = Sampler(brief["pid"], 0.5)
        self._orders: SimpleQueue[tuple[float, float] | None] = SimpleQueue()
        self._answers: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._thread = OwnThread("lookout", self._run)
        self._closed = False
        # Written by the lookout's thread. `busy` is set by the witness's, and cleared by this one.
        self.latest: Look | None = None
        self.busy = False
        self._unanswered = False
        self._last: tuple[float, list[RawThread]] = (0.0, [])
        self._settings: dict[str, str] = brief["settings"]
        self._from_outside: tuple[float, list[RawThread]] | None = None

    def order(self, stamp: float, period: float) -> None:
        self.busy = True
        if not self._thread.native_id:
            try:
                self._thread.start()
            except RuntimeError:
                self._fail(stamp, "no thread could start")
                return
        self._orders.put((stamp, period))

    def answer(self, stacks: dict[str, Any]) -> None:
        self._answers.put(stacks)

    def close(self) -> None:
        self._closed = True
        self._orders.put(None)
        if self._inside:
            wait_for_end(self._thread, 0.3)

    def _run(self) -> None:
        while (order := self._orders.get()) is not None:
            try:
                self._look(*order)
            except Exception as error:
                self._fail(order[0], repr(error))
        self._observer.close()

    def _fail(self, stamp: float, reason: str) -> None:
        why = clean(f"the rank could not be looked at: {reason}")
        self._publish(
            stamp, Snapshot(rank=0, progress=(Progress("unmeasured", 0.0, target=why),), missing=(why,))
        )

    def _publish(self, stamp: float, evidence: Snapshot) -> None:
        last, now = self.latest, time.monotonic()
        first, count = (last.first, last.number) if last is not None and last.stamp == stamp else (now, 0)
        self.latest = Look(stamp, first, now, count + 1, evidence)
        self.busy = False
        self._wake()

    def _look(self, stamp: float, period: float) -> None:
        observer = self._observer
        observer.limit.seconds = min(max(period / 4, 0.3), 2.0)
        if self.latest is None or self.latest.stamp != stamp:
            observer.start_afresh()
        answered, missing, age = self._hear_from_rank(stamp + period), [_INSIDE] if self._inside else [], 0.0
        stacks = self._last[1]
        if not answered:
            try:
                stacks = self._read_from_outside()
            except OSError as error:
                missing.append(f"its stacks could not be read now: {clean(str(error))}")
                age = time.monotonic() - self._last[0] if stacks else 0.0
        leads = {*self._brief["lead"], *(thread for *_, thread in self._board.open_phases())}
        ours = {int(self._board.cells[WATCHER])}
        if self._inside:
            ours |= own_native_ids
        evidence = observer.look(stacks or [self._lead_without_frames()], leads, ours)
        frozen = not answered and evidence.liveness == "alive" and not self._inside and self._answers.empty()
        evidence = structs.replace(
            evidence,
            liveness="frozen" if frozen else evidence.liveness,
            stacks_age=age,
            settings={clean(name): clean(value) for name, value in masked(self._settings).items()},
            missing=(*missing, *evidence.missing),
        )
        self._publish(stamp, evidence)

    def _lead_without_frames(self) -> RawThread:
        ident, tid = self._brief["lead"]
        return {
            "name": "the thread that armed",
            "ident": ident,
            "tid": tid,
            "daemon": False,
            "cpu": None,
            "frames": [],
            "facts": {},
        }

    def _watcher_sleeps(self) -> int:
        try:
            return procfs.task(self._brief["pid"], int(self._board.cells[WATCHER])).sleeps
        except OSError:
            return 0

    def _hear_from_rank(self, deadline: float) -> bool:
        """Asks the watcher for the stacks. False if it cannot run."""
        if self._unanswered:
            if self._answers.empty():
                return False
            self._answers.get()  # Of the moment when it thawed. Ask again.
        self._ask()
        self._unanswered = True
        asked, sleeps = time.monotonic(), self._watcher_sleeps()
        while not self._closed:
            try:
                answer = self._answers.get(timeout=0.03)
            except Empty:
                # A thread that waits for the GIL wakes every few ms. One that waits for a core does not.
                waited = time.monotonic() - asked
                if procfs.is_stopped(self._brief["pid"]) or waited > _SURELY_FROZEN_SEC:
                    break
                beat_age = time.monotonic() - self._board.cells[BEAT]
                is_due = asked + waited >= deadline and beat_age > TICK_SEC + 0.03
                if (
                    is_due or min(waited, beat_age) > _FROZEN_AFTER_SEC
                ) and self._watcher_sleeps() - sleeps > 10:
                    break
            else:
                self._unanswered = False
                self._last, self._settings = (time.monotonic(), answer["threads"]), answer["settings"]
                return True
        return False

    def _read_from_outside(self) -> list[RawThread]:
        if self._inside:
            raise OSError("the watcher does not answer")
        beat = self._board.cells[BEAT]
        # While the watcher has not run, the GIL has not changed hands, so no stack has changed.
        if self._from_outside is None or self._from_outside[0] != beat:
            threads = pyspy.dump(self._brief["pid"], _PYSPY_SEC)
            known = [*self._last[1], self._lead_without_frames()]
            for thread in threads:
                same = (
                    each for each in known if each["ident"] == thread["ident"] or each["tid"] == thread["tid"]
                )
                if (before := next(same, None)) is not None:
                    thread["ident"], thread["tid"], thread["daemon"] = (
                        before["ident"],
                        before["tid"],
                        before["daemon"],
                    )
                    if before["frames"] == thread["frames"]:
                        thread["facts"] = before["facts"]
            threads.sort(key=lambda thread: thread["name"] != "MainThread")
            self._from_outside = beat, threads
        return self._from_outside[1]
