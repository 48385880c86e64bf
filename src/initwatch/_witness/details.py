"""The evidence that is asked for only once a rank has stopped advancing: its ledger, its tasks, and NCCL's RAS."""

from __future__ import annotations

import time
from _queue import Empty, SimpleQueue  # gevent replaces those in `queue`.
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import structs

from .._base.formatting import clean
from .._diagnosis.ras import obstacle_in
from .._diagnosis.waits.flight_recorder import ledger_of
from .._model.evidence import Raised, Snapshot, Task
from .._sources.sampler import Sampler, failure_of
from .._sources.system import ras

if TYPE_CHECKING:
    from .._inprocess.protocol import RawLedger, RawRaised, RawTask

    Answer = tuple[RawLedger | str | None, list[RawRaised], list[RawTask]]

_ANSWER_SEC = 3.0
_RAS_PERMIT_SEC = 2.0  # The monitor's permission to ask RAS lapses after this long.

_ranks_here: set[int] = set()  # The pids of the ranks that this process watches.


class Details:
    """For the sampler's thread, but for `take_answer` and `ras_permitted_at`."""

    def __init__(self, pid: int, sampler: Sampler, ask: Callable[[bool], None]) -> None:
        self._pid, self._sampler, self._ask = pid, sampler, ask
        self._answers: SimpleQueue[Answer] = SimpleQueue()
        self._found = Snapshot(0)
        self._mark: int | None = None  # The recorder's, when the ledger was read.
        self._read_at = 0.0
        self.ras_permitted_at = -float("inf")  # The witness's thread writes it at each receipt.
        _ranks_here.add(pid)

    def close(self) -> None:
        _ranks_here.discard(self._pid)

    def take_answer(self, answer: Answer) -> None:
        self._answers.put(answer)

    def forget(self) -> None:
        """The rank has advanced."""
        self._found, self._mark = Snapshot(0), None

    def _take_ledger(self, raw: RawLedger | str | None, evidence: Snapshot) -> None:
        """`raw` is as from `_inprocess.recorder.read`."""
        found = self._found
        if not isinstance(raw, dict):
            found.ledger = None
            found.ledger_errors = (clean(f"no ledger of collectives: {raw}"),) if raw else ()
            return
        try:
            nccl = self._sampler.nccl_entries() if raw["has_nccl_entries"] else []
        except OSError as error:
            nccl, self._mark = [], 0  # As if the recorder had moved, so that it is tried again.
            raw["unread"]["nccl"] = f"torch's flight recorder could not be read: {error.strerror or error}"
        if (ledger := ledger_of(raw, evidence.threads, nccl)) is None:
            return self._take_ledger("this torch's flight recorder has an unknown format", evidence)
        lines = (
            f"no ledger of the collectives on {backend}: {why}" for backend, why in raw["unread"].items()
        )
        found.ledger, found.ledger_errors = ledger, tuple(map(clean, lines))

    def _read(self, evidence: Snapshot, mark: int, with_ledger: bool) -> None:
        while not self._answers.empty():  # It came too late for an earlier sample.
            self._answers.get()
        self._ask(with_ledger)
        try:
            ledger, raised, tasks = self._answers.get(timeout=_ANSWER_SEC)
        except Empty:
            return
        if with_ledger:
            self._mark, self._read_at = mark, time.monotonic()
            self._take_ledger(ledger, evidence)
        self._sampler.answers.take_tasks(tasks)
        self._found.raised = tuple(
            Raised(clean(name, 120), failure_of(raw), is_task) for name, raw, is_task in raised
        )
        self._found.tasks = tuple(
            Task(clean(name, 120), self._sampler.stack(raw), count) for name, raw, count in tasks
        )

    def add_to(
        self, evidence: Snapshot, mark: int | None, holds_sec: float, *, with_ledger: bool
    ) -> Snapshot:
        """`mark` is None if the watcher cannot answer. A ledger that moves is read once in `holds_sec` at most."""
        now, found = time.monotonic(), self._found
        if mark is not None:
            is_due = self._mark is None or (mark != self._mark and now - self._read_at > holds_sec)
            self._read(evidence, mark, is_due and with_ledger)
        return structs.replace(
            evidence,
            ledger=found.ledger,
            raised=found.raised,
            tasks=found.tasks,
            ledger_errors=found.ledger_errors,
        )

    def add_ras(self, evidence: Snapshot, period: float, quiet_sec: float) -> Snapshot:
        """Asks once in a stall, if the monitor has just permitted it and this newer sample agrees."""
        evidence, found = self._sampler.with_ras_evidence(evidence), self._found
        if not found.ras and time.monotonic() - self.ras_permitted_at < _RAS_PERMIT_SEC:
            rank = structs.replace(evidence, period=period, quiet_sec=quiet_sec, looked_sec=quiet_sec)
            if obstacle_in(rank) is None:
                found.ras = ras.ask(self._pid, evidence.ras_address, _ranks_here.copy())
        return structs.replace(evidence, ras=found.ras)
