"""Watches from outside the ranks that the hooks cannot arm.

Their Python lacks initwatch, runs with -I, or has a sitecustomize that hides ours. They are found as `attach`
finds ranks, and then reported as any other. They have no phases, and their exceptions are not seen.

A process is taken for such a rank only once it runs its own program: by then the hooks would have armed it.
If it arms after all, the monitor sends this watcher away.
"""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Sequence
from time import monotonic

from msgspec import structs

from .._base import child, identify
from .._base.origin import Origin
from .._base.settings import Settings, look_interval
from .._base.threads import OwnThread
from .._base.worker import Worker
from .._diagnosis.endings import REQUESTS_TO_END
from .._diagnosis.waits.resolve import wait_of
from .._model.evidence import Exit, Snapshot
from .._sources import roles
from .._sources.outside import OutsideProcess, is_python
from .._sources.system.exits import RankProcess
from .helpers import Helpers
from .monitor_client import MonitorClient
from .waiting import InputWait

BURST_SEC, BURST_INTERVAL_SEC = 1.6, 0.4  # When the monitor asks for a look now: how long, and how often.
_BOOT_SEC = 10.0  # An interpreter whose stack cannot be read is taken to run its program after this long.
_LAST_REPORT_SEC = 3.0
_NO_HOOKS = "it is watched from outside, with no phases or exceptions: initwatch did not load in its Python"


def _has_opted_out(process: OutsideProcess, address: str) -> bool:
    """The job has turned initwatch off in it, or has pointed it at another monitor."""
    settings = Settings(process.environ)
    try:
        return settings.disabled() or (settings.find("MONITOR") or ("", address))[1] != address
    except ValueError:
        return False


def _runs_its_program(process: OutsideProcess, period: float) -> bool:
    if process.stacks is None:
        return process.age > min(_BOOT_SEC, max(period / 2, 2.0)) and is_python(process.pid)
    frames = process.raw_threads[0]["frames"]
    return not frames[0][0].startswith("<frozen importlib")


def _launched(process: OutsideProcess) -> tuple[int, int | None] | None:
    rank, size = identify.rank_and_size(process.environ)
    if rank is None:
        return (0, 1) if Settings(process.environ).find("LONE") else None
    return rank, size


def find(processes: Sequence[OutsideProcess], address: str, period: float) -> list[roles.Member]:
    """Those of `processes` that surely are ranks. They are in the order of starting, and none has the hooks."""
    candidates = []
    for process in processes:
        program = identify.program(process.command)
        is_a_tool = identify.is_tool(program) or identify.is_launcher(program)
        if _runs_its_program(process, period) and not (is_a_tool or _has_opted_out(process, address)):
            candidate = process.candidate()
            candidate.launched = _launched(process)
            candidates.append(candidate)
    found = []
    for world in roles.worlds(candidates) if candidates else ():
        is_a_group = len(world) > 1 and any(member.process.waits_for_peers for member in world)
        for member in world:
            rank, size = member.process.launched or (None, None)
            if rank == member.rank and (len(world) == 1 or size == member.world_size):
                found += [] if member.process.is_helper else [member._replace(world_size=size)]
            elif is_a_group and not member.guessed:
                found.append(member._replace(world_size=member.world_size or len(world)))
    return found


class OutsideRank:
    """Takes over `process`. It has one thread for the monitor and the rank's death, and one to look at the rank."""

    def __init__(
        self, member: roles.Member, process: OutsideProcess, period: float, address: str, token: str
    ) -> None:
        self.process, self._member, self._period = process, member, period
        self.is_watched = True  # Until the monitor has its ending, or wants no more of it.
        self._session, self._born = os.urandom(8).hex(), monotonic() - process.age
        self._input, self._worker = InputWait(), Worker("sampler")
        self._client = MonitorClient(
            address, token, self._session, period, monotonic(), wake=self._input.wake, shared=True
        )
        self._pidfd = child.open_pidfd(process.pid)
        self._life = RankProcess(process.pid, self._pidfd)
        self._helpers = Helpers(process.pid, process.limit)
        self._latest = process.snapshot(member.rank, member.world_size, period)  # The worker replaces it.
        self._is_looking = False
        self._exit: Exit | None = None
        self._died_at = 0.0
        starter = f"{socket.gethostname()} pid {next(iter(member.process.ancestors), 0)}"
        is_as_launched = member.process.launched == (member.rank, member.world_size)
        self._origin = identify.origin(process.environ, starter) if is_as_launched else Origin("", starter)
        OwnThread("rank", self._run).start()

    @property
    def may_be_a_wrapper(self) -> bool:
        threads = self._latest.threads
        return bool(threads) and wait_of(threads[0]).kind in ("child", "workers")

    def _run(self) -> None:
        try:
            if self._watch_until_it_ends():
                self._exit, self._died_at = self._life.exit(), monotonic()
                self._client.deliver(self._snapshot, self._input, monotonic() + _LAST_REPORT_SEC)
        finally:
            self.is_watched = False
            self._client.close()
            self._input.close()
            os.close(self._pidfd)
            self._worker.add(self.process.close)
            self._worker.close(0.0)

    def _watch_until_it_ends(self) -> bool:
        """False if the monitor wants no more of it first."""
        client, told, ordered_at, asked_until = self._client, self._latest, monotonic(), 0.0
        while not self._life.has_ended():
            now = monotonic()
            if any(receipt.look for receipt in client.collect(now)):
                asked_until = now + BURST_SEC
            if client.receipt.over or client.receipt.closing:
                return False
            if told is not self._latest:
                client.note_sample(told := self._latest, was_asked=now < asked_until + 1)
            client.send_if_due(now, self._snapshot)
            interval = min(look_interval(self._period), BURST_INTERVAL_SEC if now < asked_until else math.inf)
            if not self._is_looking and now >= ordered_at + interval:
                self._is_looking, ordered_at = True, now
                self._worker.add(self._look)
            due = [each for each in (client.due(), ordered_at + interval) if each > now]
            pidfds = [] if self._life.pidfd is None else [self._life.pidfd]
            self._input.wait(min(due, default=now + interval) - now, client, pidfds, self._life.has_ended)
        return True

    def _look(self) -> None:
        try:
            self.process.look()
            helpers = self._helpers.look(self.process.latest, self._period)
            seen = self.process.snapshot(self._member.rank, self._member.world_size, self._period)
            self._latest = self._latest if seen.exit else structs.replace(seen, helpers=helpers)
        finally:
            self._is_looking = False
            self._input.wake()

    def _snapshot(self) -> Snapshot:
        now, end, seen = monotonic(), self._exit, self._latest
        return structs.replace(
            seen,
            session=self._session,
            world=str(self._origin),
            automatic=True,
            outside=True,
            armed_at=self._born,
            elapsed_sec=now - self._born,
            quiet_sec=now - self._born,
            missing=(*seen.missing, _NO_HOOKS),
            liveness="dead" if end else seen.liveness,
            exit=end,
            ending_sec=now - self._died_at if end else None,
            # Who sent such a signal is not seen, but nearly always it is the launcher.
            ended_by="an unseen sender" if end and end.signal in REQUESTS_TO_END else "",
        )
