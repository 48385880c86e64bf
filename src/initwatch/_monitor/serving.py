"""A world that is watched on after it has become ready. Pure.

Its ranks stay ready in the roster and in the report. The diagnosis is shown them as ranks that have yet to finish,
and that have been watched only since the job was last idle.
"""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import structs

from .._diagnosis.verdict import diagnose_server
from .._model.evidence import Snapshot
from .._model.report import Finding, Report
from . import outcome


class Serving:
    def __init__(self, ready: Report, now: float) -> None:
        self.ready_sec = ready.elapsed_sec
        self._idle_at = now
        self._left = {each.rank for each in ready.snapshots if each.exit is not None}  # In good order.
        self._ready_secs = {each.rank: each.ready_sec for each in ready.snapshots}

    def take(self, snapshot: Snapshot, *, is_stalled: bool) -> None:
        """Marks a rank's new snapshot as ready. One that a hook armed never says so itself."""
        if snapshot.stage == "failed":
            return
        if snapshot.exit is not None and (snapshot.ended_by or snapshot.exit.status is not None):
            ended = structs.replace(snapshot, stage="starting", automatic=True)
            outcome.classify_exit(ended, "command", is_stalled=is_stalled)
            self._left |= {snapshot.rank} if ended.stage == "exited" else set()
        snapshot.stage, snapshot.ready_sec = "ready", self._ready_secs.get(snapshot.rank)

    def unfinished(self, snapshots: Iterable[Snapshot], now: float) -> list[Snapshot]:
        return [
            structs.replace(
                each,
                stage="failed"
                if each.stage == "failed"
                else "exited"
                if each.rank in self._left
                else "starting",
                automatic=True,
                looked_sec=min(each.looked_sec, now - self._idle_at),
            )
            for each in snapshots
        ]

    def stalls(self, report: Report, now: float, provisional_after: float | None = None) -> list[Finding]:
        others = (each for each in report.processes if each.rank < 0)
        ranks = report.snapshots if any(each.pid for each in report.snapshots) else []
        found = diagnose_server(self.unfinished((*ranks, *others), now), report.world_size, provisional_after)
        if found is None:
            self._idle_at = now
        return found or []
