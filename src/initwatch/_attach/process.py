"""Looks at one process again and again, and gives the snapshot that its witness would have sent."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import time
from collections import deque
from typing import TYPE_CHECKING

import psutil
from msgspec import structs

from .._base.formatting import clean
from .._base.launchers import group_variables, launcher_identity
from .._base.masking import masked
from .._model.claims import PEER_KINDS
from .._model.evidence import Exit, Snapshot
from .._probes import procfs
from .._probes.exits import exit_of
from .._sampling.sampler import Sampler
from .._waits.resolve import wait_of
from . import search
from .roles import Candidate, Member
from .stacks import Dump, NoInterpreter, StackReader

if TYPE_CHECKING:
    from .._base.raw_stacks import RawThread

_PROBE_SEC = 1.0
_LOOKS_TO_BE_FROZEN = 3
_SERVING = re.compile(
    r"multiprocessing/resource_tracker\.py main|compile_worker/__main__\.py|data/_utils/worker\.py _worker_loop"
    r"|distributed/launcher/api\.py launch_agent|loky/backend/resource_tracker\.py|initwatch/_cli/main\.py"
    r"|multiprocessing/managers\.py serve_forever|multiprocessing/forkserver\.py main\n[^\n]*selectors\.py"
)


def exit_of_zombie(pid: int) -> Exit:
    """The status stays readable until the parent reaps it."""
    try:
        seen = procfs.stat(pid)
    except OSError:
        return Exit()
    if seen.state not in "ZX":
        return Exit()
    return exit_of(os.waitstatus_to_exitcode(seen.exit_code))


class AttachedProcess:
    """For one thread at a time."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._observer = Sampler(pid, _PROBE_SEC)
        self._reader = StackReader(pid, self._observer.limit)
        self.environ = search.environment(pid, self._observer.limit)
        self.age = 0.0
        with contextlib.suppress(psutil.Error):
            self.age = max(time.time() - psutil.Process(pid).create_time(), 0.0)
        self.error: OSError | None = None  # Why the latest look read no stacks.
        self.dump: Dump | None = None
        self._dumped_at = 0.0
        self._seen = Snapshot(0)
        self._times: list[float] = []
        self._gil: deque[tuple[int, object] | None] = deque([None], maxlen=_LOOKS_TO_BE_FROZEN)
        self._died: tuple[float, Exit] | None = None

    @property
    def watched_sec(self) -> float:
        return float("inf") if self._died else self._times[-1] - self._times[0]

    @property
    def has_no_interpreter(self) -> bool:
        return isinstance(self.error, NoInterpreter)

    def close(self) -> None:
        self._observer.close()

    def look(self) -> None:
        try:
            dump = self._reader.read()
        except OSError as error:
            self.error, dump = error, None
        if self._died or not procfs.is_alive(self.pid):
            self._died = self._died or (time.monotonic(), exit_of_zombie(self.pid))
            return
        if dump is not None:
            self.dump, self.error, self._dumped_at = dump, None, time.monotonic()
        unread: list[RawThread] = [
            {
                "name": "MainThread",
                "ident": 0,
                "tid": self.pid,
                "daemon": False,
                "cpu": None,
                "frames": [],
                "facts": {},
            }
        ]
        threads = self.dump.threads if self.dump else unread
        self._seen = self._observer.look(threads, {threads[0]["tid"]}, set())
        self._times.append(time.monotonic())
        holder = None if dump is None or dump.gil is None else dump.threads[dump.gil]
        self._gil.append(None if holder is None else (holder["tid"], holder["frames"]))

    def candidate(self, named: bool) -> Candidate:
        waits = [wait_of(thread) for thread in self._seen.threads]
        frames, facts = (
            (self.dump.threads[0]["frames"], self.dump.threads[0]["facts"]) if self.dump else ([], {})
        )
        rank, size = launcher_identity(self.environ)
        command: list[str] = []
        with contextlib.suppress(OSError):
            command = self._observer.limit("command", lambda: procfs.command(self.pid))
        return Candidate(
            self.pid,
            search.ancestors(self.pid),
            " ".join(command),
            named,
            None if rank is None else (rank, size),
            (self.dump.rank, self.dump.world_size) if self.dump else (None, None),
            self.environ.get("MASTER_PORT") or facts.get("init_method", ""),
            waits_for_peers=any(wait.kind in PEER_KINDS for wait in waits),
            waits_for_child=bool(waits) and waits[0].kind == "child",
            serves=bool(_SERVING.search("\n".join(f"{file} {name}" for file, _, name in frames))),
        )

    def _is_frozen(self) -> bool:
        """One thread has held the GIL on one line all along. If it computes, that may be plain Python."""
        holder = self._gil[-1]
        if holder is None or self._gil.count(holder) < _LOOKS_TO_BE_FROZEN:
            return False
        threads = (thread for thread in self._seen.threads if thread.tid == holder[0])
        return any(thread.blocked or wait_of(thread).kind in PEER_KINDS for thread in threads)

    def snapshot(self, member: Member, period: float) -> Snapshot:
        seen, now = self._seen, time.monotonic()
        watched = self._times[-1] - self._times[0] if self._times else 0.0
        missing = [f"its stacks could not be read: {clean(str(self.error))}"] * (self.error is not None)
        if self.dump is not None and self.dump.without_locals:
            missing.append("py-spy could not read all of its variables")
        return structs.replace(
            seen,
            rank=member.rank,
            world_size=member.world_size,
            host=clean(socket.gethostname()),
            pid=self.pid,
            liveness="dead"
            if self._died
            else "frozen"
            if seen.liveness == "alive" and self._is_frozen()
            else seen.liveness,
            period=period,
            # It has no checkpoints, and nothing is known of the time before the first look.
            elapsed_sec=watched,
            quiet_sec=watched,
            looked_sec=watched,
            stacks_age=now - self._dumped_at if self.error and self.dump else 0.0,
            settings={clean(k): clean(v) for k, v in masked(group_variables(self.environ)).items()},
            missing=(*missing, *seen.missing),
            ending_sec=self._died and now - self._died[0],
            exit=self._died and self._died[1],
        )
