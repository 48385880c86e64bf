"""Finds the ranks that the hooks cannot arm, and gives each a witness that watches it from outside.

Their Python lacks initwatch, runs with -I, or has a sitecustomize that hides ours. They are found as `attach`
finds ranks, and then reported as any other. They have no phases, and their exceptions are not seen.

A process is taken for such a rank only once it runs its own program: by then the hooks would have armed it.
If it arms after all, the monitor sends this watcher away.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING

from .._base import child, identify
from .._base.native import socket_pair
from .._base.origin import Origin
from .._base.settings import Settings
from .._base.threads import OwnThread
from .._inprocess.shared_state import STAMP, SharedState
from .._sources.system import procfs
from .._sources.system.exits import RankProcess
from . import roles
from .watched import WatchedProcess
from .witness import Witness

if TYPE_CHECKING:
    from .._inprocess.protocol import RankConfig

_BOOT_SEC = 10.0  # An interpreter whose stack cannot be read is taken to run its program after this long.


def _has_opted_out(process: WatchedProcess, address: str) -> bool:
    """The job has turned initwatch off in it, or has pointed it at another monitor."""
    settings = Settings(process.known.environ)
    try:
        return settings.disabled() or (settings.find("MONITOR") or ("", address))[1] != address
    except ValueError:
        return False


def _runs_its_program(process: WatchedProcess, period: float) -> bool:
    if process.known.stacks is None:
        is_old = monotonic() - process.born > min(_BOOT_SEC, max(period / 2, 2.0))
        return is_old and process.latest is not None and procfs.is_python(process.pid)
    frames = process.known.stacks.threads[0]["frames"]
    return not frames[0][0].startswith("<frozen importlib")


def _launched(process: WatchedProcess) -> tuple[int, int | None] | None:
    rank, size = identify.rank_and_size(process.known.environ)
    if rank is None:
        return (0, 1) if Settings(process.known.environ).find("LONE") else None
    return rank, size


def find(processes: Sequence[WatchedProcess], address: str, period: float) -> list[roles.Member]:
    """Those of `processes` that surely are ranks. They are in the order of starting, and none has the hooks."""
    candidates = []
    for process in processes:
        program = identify.program(process.known.command)
        is_a_tool = identify.is_tool(program) or identify.is_launcher(program)
        if _runs_its_program(process, period) and not (is_a_tool or _has_opted_out(process, address)):
            candidate = roles.candidate(process)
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


def watch(member: roles.Member, process: WatchedProcess, address: str, token: str) -> OwnThread:
    """Takes over `process`. The thread ends when the monitor has the rank's ending, or wants no more of it."""
    starter = f"{socket.gethostname()} pid {next(iter(member.process.ancestors), 0)}"
    is_as_launched = member.process.launched == (member.rank, member.world_size)
    origin = identify.origin(process.known.environ, starter) if is_as_launched else Origin("", starter)
    config: RankConfig = {
        "rank": member.rank, "world_size": member.world_size, "world": str(origin), "automatic": True,
        "period": process.period, "monitor": (address, token), "host": socket.gethostname(), "pid": process.pid,
        "ancestors": member.process.ancestors,
        "session": os.urandom(8).hex(), "armed_at": process.born, "lead": (0, 0), "settings": {},
        "first_line_only": True,
    }  # fmt: skip
    state, (ended, far_end), pidfd = SharedState(), socket_pair(), child.open_pidfd(process.pid)
    state.cells[STAMP] = process.born
    far_end.close()
    witness = Witness(ended, state, config, RankProcess(process.pid, pidfd), unarmed=process)

    def run() -> None:
        try:
            witness.run()
        finally:
            os.close(pidfd)

    (thread := OwnThread("rank", run)).start()
    return thread
