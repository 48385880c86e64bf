"""Ranks whose witness is a thread, which dies or stops with them. For those on this host, /proc tells instead."""

from __future__ import annotations

import os
from collections.abc import Iterator

from msgspec import structs

from .._model.evidence import Exit, Snapshot
from .._sources.system import procfs
from .roster import Roster


class ThreadWitnessed:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._ranks: set[int] = set()
        self._vanished: set[int] = set()  # Those whose process has been found gone.

    def add(self, rank: int) -> None:
        self._ranks.add(rank)

    def forget(self, rank: int) -> None:
        self._ranks.discard(rank)
        self._vanished.discard(rank)

    def news(self, now: float, *, of_ready_ranks_too: bool) -> Iterator[Snapshot]:
        """The snapshots that the witnesses of dead and stopped ranks cannot send."""
        try:
            # A fingerprint without its start time names the boot and the pid namespace.
            here = procfs.fingerprint(os.getpid()).rpartition(" ")[0] if self._ranks else ""
        except OSError:
            return
        for rank in list(self._ranks):
            entry = self._roster.entries[rank]
            snapshot, silence = entry.snapshot, now - entry.heard_at
            is_watched = (snapshot.stage == "starting" or of_ready_ranks_too) and snapshot.exit is None
            if not is_watched or not snapshot.process.startswith(f"{here} "):
                self._ranks.discard(rank)
            elif not procfs.is_alive(snapshot.pid):
                if rank in self._vanished:  # Only at the second look, since a last message may be under way.
                    # A ready rank's thread says nothing as it ends, so its end may well have been a good one.
                    end = Exit(status=0) if snapshot.stage == "ready" else Exit()
                    dead = structs.replace(snapshot, liveness="dead", exit=end, ending_sec=0.0)
                    yield structs.replace(dead, elapsed_sec=snapshot.elapsed_sec + silence)
                self._vanished.add(rank)
            elif procfs.is_stopped(snapshot.pid):
                timers = "elapsed_sec", "quiet_sec", "looked_sec", "stacks_age"
                ages = {name: getattr(snapshot, name) + silence for name in timers}
                yield structs.replace(snapshot, liveness="stopped", progress=(), **ages)
