"""Samples the rank on a thread of its own, so that a slow probe never delays the news of a death.

For each sample it first asks the watcher for the stacks. If the watcher cannot answer, the rank is stopped
or some thread holds the GIL, and py-spy reads the stacks from outside. `Sampler` adds what the kernel says.
"""

from __future__ import annotations

import math
import time
from _queue import Empty, SimpleQueue  # gevent replaces those in `queue`.
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from .._base.formatting import clean
from .._base.masking import masked
from .._base.raw_stacks import raw_thread
from .._base.settings import details_after
from .._base.threads import own_native_ids
from .._base.worker import Worker
from .._diagnosis.summary import stalling
from .._inprocess.protocol import RankConfig, ToRank
from .._inprocess.shared_state import BEAT, STAMP, WATCHER, SharedState
from .._inprocess.stacks import UNREAD
from .._inprocess.watcher import TICK_SEC
from .._model.evidence import Progress, Snapshot
from .._sources.process import environment
from .._sources.sampler import Sampler
from .._sources.system import procfs, pyspy
from .details import Details
from .helpers import Helpers

if TYPE_CHECKING:
    from .._base.raw_stacks import RawThread

_FROZEN_AFTER_SEC = 0.3
_SURELY_FROZEN_SEC = 3.0
_PYSPY_SEC = 5.0
_DETAILS_WHEN_ASKED_SEC = 0.5
_INSIDE = "the witness is a thread, so it cannot see this rank stopped, holding the GIL or dying"


class Sample(NamedTuple):
    stamp: float  # The time of the checkpoint that it follows.
    first: float  # When the first sample since that checkpoint was taken.
    time: float
    number: int  # 1 for that first sample.
    evidence: Snapshot


class SamplerThread:
    """`send` takes a message to the watcher. Its stacks come back through `take_answer`. `wake` follows each sample."""

    def __init__(
        self,
        state: SharedState,
        config: RankConfig,
        inside: bool,
        send: Callable[[ToRank], None],
        wake: Callable[[], None],
    ) -> None:
        self._state, self._inside, self._send, self._wake = state, inside, send, wake
        self._pid, self._lead = config["pid"], config["lead"]
        self._lead_without_frames = raw_thread("the thread that armed", *self._lead)
        self._sampler = Sampler(self._pid, 0.5)
        self._helpers = Helpers(self._pid, self._sampler.limit)
        self.details = Details(
            self._pid, self._sampler, lambda with_ledger: send(("ask_details", with_ledger))
        )
        self._worker = Worker("sampler")
        self._answers: SimpleQueue[tuple[list[RawThread], dict[str, str], int]] = SimpleQueue()
        self._closed = False
        self.busy = False  # Set by the witness's thread, and cleared by the worker.
        # Written by the worker.
        self.latest: Sample | None = None
        self._unanswered = False  # The watcher has been asked, and has not answered.
        self._stacks: list[RawThread] = []  # The watcher's last answer, and when it came.
        self._stacks_at = 0.0
        self._settings, self._ledger_mark = config["settings"], 0
        self._from_outside: tuple[float, list[RawThread]] | None = None  # BEAT then, and py-spy's stacks.

    def order(self, stamp: float, period: float, *, was_asked: bool) -> None:
        """Has one sample taken. It appears in `latest`. `was_asked`: somebody waits for an answer now."""
        after_sec = min(details_after(period), _DETAILS_WHEN_ASKED_SEC if was_asked else math.inf)
        self.busy = True
        try:
            self._worker.add(lambda: self._try_sample(stamp, period, after_sec))
        except RuntimeError:
            self._publish_failure(stamp, "no thread could start")

    def take_answer(self, stacks: list[RawThread], settings: dict[str, str], ledger_mark: int) -> None:
        self._answers.put((stacks, settings, ledger_mark))

    def close(self) -> None:
        self._closed = True
        self.details.close()
        if self._worker.has_started:  # Only the worker's thread may use the sampler.
            self._worker.add(self._sampler.close)
        self._worker.close(0.3 if self._inside else 0.0)

    def _try_sample(self, stamp: float, period: float, after_sec: float) -> None:
        try:
            self._publish(stamp, self._sample(stamp, period, after_sec))
        except Exception as error:
            self._publish_failure(stamp, repr(error))

    def _publish_failure(self, stamp: float, reason: str) -> None:
        why = clean(f"the rank could not be looked at: {reason}")
        unmeasured = Progress("unmeasured", 0.0, target=why)
        self._publish(stamp, Snapshot(rank=0, progress=(unmeasured,), missing=(why,)))

    def _publish(self, stamp: float, evidence: Snapshot) -> None:
        last, now = self.latest, time.monotonic()
        first, count = (last.first, last.number) if last is not None and last.stamp == stamp else (now, 0)
        self.latest = Sample(stamp, first, now, count + 1, evidence)
        self.busy = False
        self._wake()

    def _sample(self, stamp: float, period: float, after_sec: float) -> Snapshot:
        """`after_sec`: how long the rank must have shown no progress for the costlier evidence to be read."""
        # Inside the rank, walking native stacks would compete with the job for the GIL.
        self._sampler.native_after = None if self._inside else after_sec
        self._sampler.limit.seconds = min(max(period / 4, 0.3), 2.0)
        if self.latest is None:
            environment(self._pid, self._sampler.limit)  # For its secrets.
        if self.latest is None or self.latest.stamp != stamp:
            self._sampler.start_afresh()
            self.details.forget()
            self._helpers = Helpers(self._pid, self._sampler.limit)
        answered = self._ask_watcher(stamp + period)
        stacks, missing, age = self._stacks, [_INSIDE] if self._inside else [], 0.0
        if answered and not stacks:
            missing.append(UNREAD)
        elif not answered:
            try:
                stacks = self._read_from_outside()
            except OSError as error:
                missing.append(f"its stacks could not be read now: {clean(str(error))}")
                age = time.monotonic() - self._stacks_at if stacks else 0.0
        leads = {*self._lead, *(thread for *_, thread in self._state.open_phases())}
        ours = {int(self._state.cells[WATCHER])}
        if self._inside:
            ours |= own_native_ids
        mark = self._ledger_mark if answered else None
        evidence = self._sampler.look(stacks or [self._lead_without_frames], leads, ours, ledger_mark=mark)
        frozen = not answered and evidence.liveness == "alive" and not self._inside and self._answers.empty()
        evidence = structs.replace(
            evidence,
            liveness="frozen" if frozen else evidence.liveness,
            stacks_age=age,
            settings={clean(name): clean(value) for name, value in masked(self._settings).items()},
            missing=(*missing, *evidence.missing),
        )
        if period and not self._inside:  # From inside, py-spy would be a child that the job did not make.
            evidence.helpers = self._helpers.look(evidence, period)
        watched = time.monotonic() - self.latest.first if self.latest and self.latest.stamp == stamp else 0.0
        is_stalling, waits = stalling(evidence, watched, after_sec)
        if is_stalling:
            evidence = self.details.add_to(evidence, mark, details_after(period), with_ledger=waits)
            return self.details.add_ras(evidence, period, time.monotonic() - self._state.cells[STAMP])
        self.details.forget()
        return evidence

    def _watcher_sleeps(self) -> int:
        """How many times the watcher's thread has gone to sleep."""
        try:
            return procfs.task(self._pid, int(self._state.cells[WATCHER])).sleeps
        except OSError:
            return 0

    def _ask_watcher(self, deadline: float) -> bool:
        """Asks the watcher for the stacks, and waits for them. False if it cannot run."""
        if self._unanswered:
            if self._answers.empty():
                return False
            self._answers.get()  # These stacks are from the moment when the rank ran again. Ask for new ones.
        self._send(("ask",))
        self._unanswered = True
        asked, sleeps = time.monotonic(), self._watcher_sleeps()
        while not self._closed:
            try:
                self._stacks, self._settings, self._ledger_mark = self._answers.get(timeout=0.03)
            except Empty:
                if self._cannot_answer(asked, sleeps, deadline):
                    break
            else:
                self._unanswered, self._stacks_at = False, time.monotonic()
                return True
        return False

    def _cannot_answer(self, asked: float, sleeps_before: int, deadline: float) -> bool:
        """Tells a watcher that is stopped or locked out of the GIL from one that only waits for a core."""
        now = time.monotonic()
        if procfs.is_stopped(self._pid) or now - asked > _SURELY_FROZEN_SEC:
            return True
        beat_age = now - self._state.cells[BEAT]
        report_is_due = now >= deadline and beat_age > TICK_SEC + 0.03
        is_overdue = report_is_due or min(now - asked, beat_age) > _FROZEN_AFTER_SEC
        # A thread that waits for the GIL wakes and sleeps every few ms. One that waits for a core does not.
        return is_overdue and self._watcher_sleeps() - sleeps_before > 10

    def _read_from_outside(self) -> list[RawThread]:
        """The stacks from py-spy, with the ids and facts that only the watcher's last answer has."""
        if self._inside:
            raise OSError("the watcher does not answer")
        beat = self._state.cells[BEAT]
        # While the watcher has not run, the GIL has not changed hands, so no stack has changed.
        if self._from_outside is None or self._from_outside[0] != beat:
            threads = pyspy.dump(self._pid, _PYSPY_SEC)
            for thread in threads:
                _fill_in(thread, [*self._stacks, self._lead_without_frames])
            threads.sort(key=lambda thread: thread["name"] != "MainThread")
            self._from_outside = beat, threads
        return self._from_outside[1]


def _fill_in(thread: RawThread, earlier: list[RawThread]) -> None:
    for known in earlier:
        if known["ident"] == thread["ident"] or known["tid"] == thread["tid"]:
            thread["ident"], thread["tid"], thread["daemon"] = known["ident"], known["tid"], known["daemon"]
            if known["frames"] == thread["frames"]:
                thread["facts"] = known["facts"]
            return
