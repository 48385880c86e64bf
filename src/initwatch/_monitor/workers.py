"""The processes that the host has handed to `Monitor.watch`, whose exits the monitor sees first-hand.

A worker that dies before it arms has no witness. Nothing here takes an exit status from the host: a bare
pid is never reaped, and an object is asked in its own way, so that it keeps the answer.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import psutil
from msgspec import structs

from .._base.formatting import clean, rank_list
from .._base.settings import whole_number
from .._diagnosis.endings import ended
from .._diagnosis.wording import finding
from .._model.evidence import Exit, Snapshot
from .._probes import procfs
from .._probes.exits import exit_of
from .world import World

_LOOK_SEC = 0.05
# For its witness to tell more, if it had one. After a clean exit that may be that it was ready.
_AFTER_AN_ERROR_SEC, _AFTER_A_CLEAN_EXIT_SEC = 0.5, 3.0


class _Worker:
    def __init__(self, handle: Any, rank: int | None) -> None:
        pid = handle if hasattr(handle, "__index__") else getattr(handle, "pid", "")
        if pid is None:
            raise ValueError(f"watch() takes workers that have started, and {handle!r:.80} has not")
        if isinstance(pid, bool) or not hasattr(pid, "__index__"):
            raise TypeError(f"watch() takes pids, or Popen or Process objects, not {handle!r:.80}")
        self.pid, self.rank, self._handle = whole_number(pid, "pid", 1), rank, handle
        if self.pid >= 2**31:
            raise ValueError(f"pid={self.pid} is no process's")
        self.end: Exit | None = None
        self.ended_at = 0.0

    def look(self) -> Exit | None:
        handle = self._handle
        try:
            if callable(getattr(handle, "poll", None)):
                code = handle.poll()
            else:
                code = getattr(handle, "exitcode", getattr(handle, "returncode", None))
        except (ValueError, OSError):  # A Process that has been closed.
            code = None
        return exit_of(code) if isinstance(code, int) else self._ask_the_kernel()

    def _ask_the_kernel(self) -> Exit | None:
        try:
            news = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except (OSError, AttributeError):  # It is no child of this process, or was reaped.
            is_alive = procfs.is_alive(self.pid) if os.name == "posix" else psutil.pid_exists(self.pid)
            return None if is_alive else Exit()
        if news is None:
            return None
        return exit_of(news.si_status if news.si_code == os.CLD_EXITED else -news.si_status)


class Workers:
    """For the thread that polls the monitor."""

    def __init__(self, world_size: int) -> None:
        self._size = world_size
        self._all: list[_Worker] = []
        self._pending: list[_Worker] = []  # Those whose end has not been passed on.
        self._is_ordered = True
        self._looked_at = -_LOOK_SEC

    def add(self, workers: object) -> None:
        if isinstance(workers, Mapping):
            new = [_Worker(handle, self._checked(rank)) for rank, handle in workers.items()]
        elif isinstance(workers, Iterable) and not isinstance(workers, str | bytes):
            new = [_Worker(handle, None) for handle in workers]
            self._is_ordered &= isinstance(workers, Sequence) or iter(workers) is workers
        else:
            new = [_Worker(workers, None)]
        known = {each.pid for each in self._all}
        new = [each for each in new if each.pid not in known]
        self._all, self._pending = self._all + new, self._pending + new

    def _checked(self, rank: object) -> int:
        if (number := whole_number(rank, "rank", 0)) >= self._size:
            raise ValueError(f"rank {number} is outside a world of size {self._size}: ranks count from 0")
        return number

    def look(self, now: float) -> None:
        if now >= self._looked_at + _LOOK_SEC:
            self._looked_at = now
            for worker in self._pending:
                if worker.end is None and (end := worker.look()) is not None:
                    if end == Exit():  # Another thread has reaped it, and may have the status now.
                        end = worker.look() or end
                    worker.end, worker.ended_at = end, now

    def tell(self, world: World, now: float, deaf_at: float) -> None:
        """Call it under the poller's lock. `deaf_at` is the last time at which no rank could be heard."""
        due = []
        for worker in self._pending:
            if worker.end is not None and worker.end.is_clean:
                if now >= worker.ended_at + _AFTER_A_CLEAN_EXIT_SEC:
                    due.append(worker)
            elif worker.end is not None and (world.is_ending or now >= worker.ended_at + _AFTER_AN_ERROR_SEC):
                due.append(worker)
        if due and not world.over:
            self._pending = [each for each in self._pending if each.end is None or each not in due]
            host = clean(socket.gethostname())
            heard = {
                each.seen.pid: each.seen for each in world.roster.entries.values() if each.seen.host == host
            }
            ranks = self._ranks(heard)
            for worker in due:
                seen = heard.get(worker.pid)
                is_unknown = (worker.end or Exit()).is_clean and (seen is None or seen.stage == "starting")
                if not is_unknown or deaf_at < worker.ended_at - _AFTER_A_CLEAN_EXIT_SEC:
                    self._pass_on(worker, seen, ranks.get(worker.pid), world, now)
                elif not world.is_blind:
                    world.go_blind(
                        f"pid {worker.pid} may have been ready, but exited while it could not be heard"
                    )

    def _ranks(self, heard: dict[int, Snapshot]) -> dict[int, int]:
        """By pid. A list gives the ranks if it has one worker for each, and no rank has said otherwise."""
        by_place = {worker.pid: at for at, worker in enumerate(self._all)}
        fits = self._is_ordered and len(self._all) == self._size
        fits = fits and all(worker.rank is None for worker in self._all)
        if fits and all(heard[pid].rank == at for pid, at in by_place.items() if pid in heard):
            return by_place
        return {worker.pid: worker.rank for worker in self._all if worker.rank is not None}

    def _pass_on(
        self, worker: _Worker, seen: Snapshot | None, rank: int | None, world: World, now: float
    ) -> None:
        entries, end = world.roster.entries, worker.end or Exit()
        death: dict[str, Any] = {"liveness": "dead", "exit": end, "ending_sec": now - worker.ended_at}
        if seen is not None:
            # Its witness is a thread, or has gone too. Of a ready rank, a lost status is no news.
            if seen.exit is None and (seen.stage == "starting" or end != Exit()):
                elapsed = now - world.roster.began - seen.armed_sec
                world.take(structs.replace(seen, elapsed_sec=elapsed, **death), now)
        elif rank is not None and rank not in entries:
            host = clean(socket.gethostname())
            world.take(Snapshot(rank, host, worker.pid, f"pid {worker.pid}", never_armed=True, **death), now)
        elif rank is not None and entries[rank].seen.stage != "starting":
            pass  # It was a wrapper, and the rank under it has said how its startup ended.
        elif not end.is_clean or self._nobody_is_left(world):
            unheard = [each for each in range(self._size) if each not in entries]
            evidence = [
                f"pid {worker.pid}, which was given to watch(), {ended(end)} before all ranks were ready",
                f"nothing has been heard from {rank_list(unheard)}" if unheard else "",
            ]
            summary = f"the worker with pid {worker.pid} {ended(end)}"
            world.host_says_failed(finding("died", [], summary, evidence, "read that process's output"), now)

    def _nobody_is_left(self, world: World) -> bool:
        """A launcher may exit cleanly once its own ranks are done, while others still start."""
        starting = (each.seen for each in world.roster.entries.values() if each.seen.stage == "starting")
        return not self._pending and all(seen.exit is not None for seen in starting)
