"""Samples a process that has no watcher, and gives the snapshot that its witness would have sent."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections import deque
from collections.abc import Container
from typing import TYPE_CHECKING

from msgspec import structs

from .._base import masking
from .._base.formatting import clean, printable
from .._base.launchers import group_variables, is_helper_stack, launcher_identity
from .._base.pids import ancestors
from .._base.raw_stacks import raw_thread
from .._diagnosis.waits.from_engines import role_of
from .._diagnosis.waits.resolve import wait_of
from .._engines.model import Role
from .._model.claims import PEER_KINDS
from .._model.evidence import MOST_ANCESTORS, Exit, Snapshot
from .outside_stacks import NoInterpreter, StackReader, StackSample
from .process import environment
from .roles import Candidate
from .sampler import Sampler
from .system import procfs
from .system.exits import exit_of_zombie

if TYPE_CHECKING:
    from .._base.raw_stacks import RawThread

_PROBE_SEC = 1.0
_LOOKS_TO_BE_FROZEN = 3
_LONGEST_ROLE = 60


def is_python(pid: int) -> bool:
    try:
        return procfs.runs_python(pid)
    except OSError:
        return False


class OutsideProcess:
    """Only one thread may use it at a time."""

    def __init__(self, pid: int, native_after: float | None = None) -> None:
        """`native_after` is as for `Sampler`."""
        self.pid = pid
        self._sampler = Sampler(pid, _PROBE_SEC)
        self._sampler.native_after = native_after
        self.limit = self._sampler.limit
        self._reader = StackReader(pid, self.limit)
        self.environ = environment(pid, self.limit)
        self._born = time.monotonic() - procfs.age(pid)
        self.command: list[str] = []
        self._read_command()
        self.role: Role | None = None  # The last that its stack has shown.
        self.error: OSError | None = None  # Why the latest look read no stacks.
        self.stacks: StackSample | None = None
        self._stacks_read_at = 0.0
        self._tasks: dict[int, procfs.Task] = {}  # Its threads' counters, just before its stacks were read.
        self.latest = Snapshot(0)
        self._look_times: list[float] = []  # The first and the last.
        # For each recent look, the tid and frames of the thread that held the GIL.
        self._gil_holders: deque[tuple[int, object] | None] = deque([None], maxlen=_LOOKS_TO_BE_FROZEN)
        # When its death was noticed, and how it ended.
        self._death: tuple[float, Exit] | None = None

    @property
    def age(self) -> float:
        return time.monotonic() - self._born

    @property
    def watched_sec(self) -> float:
        """For how long it has been sampled. Infinite once it is dead, since there is no more to learn."""
        return float("inf") if self._death else self._look_times[-1] - self._look_times[0]

    @property
    def sample_age(self) -> float:
        return time.monotonic() - self._look_times[-1] if self._look_times else 0.0

    @property
    def has_no_interpreter(self) -> bool:
        return isinstance(self.error, NoInterpreter)

    @property
    def raw_threads(self) -> list[RawThread]:
        """Without stacks, the kernel can still say what the main thread does."""
        return self.stacks.threads if self.stacks else [raw_thread("MainThread", 0, self.pid)]

    def with_ras_evidence(self, snapshot: Snapshot) -> Snapshot:
        return self._sampler.with_ras_evidence(snapshot)

    def close(self) -> None:
        self._sampler.close()

    def _read_command(self) -> None:
        with contextlib.suppress(OSError):
            before, self.command = self.command, self.limit("command", lambda: procfs.command(self.pid))
            if before and self.command != before:
                # An exec may bring new variables. Keep the old ones too, since a new process title erases them.
                self.environ |= environment(self.pid, self.limit)

    def start_afresh(self) -> None:
        """After a checkpoint."""
        self._sampler.start_afresh()
        self._look_times = []

    def _read_stacks(self) -> StackSample | None:
        """A run of py-spy costs much, and the stacks of threads that have not run cannot have changed."""
        if self.stacks and not self.error and not procfs.has_run(self.pid, self._tasks):
            return self.stacks
        self._tasks = {}
        with contextlib.suppress(OSError):
            self._tasks = procfs.tasks(self.pid, {})
        return self._reader.read()

    def look(self, *, with_stacks: bool = True, leaving_out: Container[int] = ()) -> None:
        """Without `with_stacks`, the last stacks stand. `leaving_out` is as for `Sampler.look`."""
        try:
            stacks = self._read_stacks() if with_stacks else None
        except OSError as error:
            self.error, stacks = error, None
        if self._death or not procfs.is_alive(self.pid):
            self._death = self._death or (time.monotonic(), exit_of_zombie(self.pid))
            return
        if stacks is not None:
            self.stacks, self.error, self._stacks_read_at = stacks, None, time.monotonic()
        self._read_command()  # It changes at an exec(), and when the process sets its title.
        threads = self.raw_threads
        self.latest = self._sampler.look(threads, {threads[0]["tid"]}, set(), leaving_out)
        self.role = (self.latest.threads and role_of(self.latest.threads[0].frames)) or self.role
        self._look_times[1:] = [time.monotonic()]
        holder = None if stacks is None or stacks.gil is None else stacks.threads[stacks.gil]
        self._gil_holders.append(None if holder is None else (holder["tid"], holder["frames"]))

    def candidate(self, *, named: bool = False) -> Candidate:
        """What `roles` needs to decide whether this is a rank. `named`: the user gave its pid."""
        waits = [wait_of(thread) for thread in self.latest.threads]
        main, stacks, role = self.raw_threads[0], self.stacks, self.role
        rank, size = launcher_identity(self.environ)
        return Candidate(
            self.pid,
            ancestors(self.pid),
            " ".join(self.command),
            named,
            None if rank is None else (rank, size),
            (stacks.rank, stacks.world_size) if stacks else (None, None),
            self.environ.get("MASTER_PORT") or main["facts"].get("init_method", ""),
            waits_for_peers=any(wait.kind in PEER_KINDS - {"workers"} for wait in waits),
            waits_for_child=bool(waits) and waits[0].kind == "child",
            # A spawner does not count: `roles` needs it, to see that its workers only inherit its variables.
            is_helper=is_helper_stack([(file, function) for file, _, function in main["frames"]]),
            coordinates=role is not None and not (role.is_rank or role.takes_tasks),
        )

    def snapshot_by_role(self, period: float) -> Snapshot:
        """For a process that is not a rank. With no known role, it goes by its command."""
        words = (
            os.path.basename(word) if word[:1] == "/" else word
            for word in masking.command(self.command).split()
        )
        role = self.role.name if self.role else clean(" ".join(words), _LONGEST_ROLE)
        return structs.replace(self.snapshot(-1, None, period), role=role or "a process", settings={})

    def _is_frozen(self) -> bool:
        """Whether one thread has held the GIL on one line over the last looks, while it waits.

        A thread that computes does not count: a one-line loop of plain Python looks the same.
        """
        holder = self._gil_holders[-1]
        if holder is None or self._gil_holders.count(holder) < _LOOKS_TO_BE_FROZEN:
            return False
        threads = (thread for thread in self.latest.threads if thread.tid == holder[0])
        return any(thread.blocked or wait_of(thread).kind in PEER_KINDS for thread in threads)

    def snapshot(self, rank: int, world_size: int | None, period: float) -> Snapshot:
        latest, now = self.latest, time.monotonic()
        watched = self._look_times[-1] - self._look_times[0] if self._look_times else 0.0
        missing = [f"its stacks could not be read: {clean(str(self.error))}"] if self.error else []
        if self.stacks is not None and self.stacks.without_locals:
            missing.append("py-spy could not read all of its variables")
        liveness = "frozen" if latest.liveness == "alive" and self._is_frozen() else latest.liveness
        return structs.replace(
            latest,
            rank=rank,
            world_size=world_size,
            host=printable(socket.gethostname()),
            pid=self.pid,
            ancestors=ancestors(self.pid)[:MOST_ANCESTORS],
            liveness="dead" if self._death else liveness,
            period=period,
            # An unarmed process has no checkpoints, and nothing is known of the time before the first look.
            elapsed_sec=watched,
            quiet_sec=watched,
            looked_sec=watched,
            stacks_age=now - self._stacks_read_at if self.error and self.stacks else 0.0,
            settings={clean(k): clean(v) for k, v in masking.masked(group_variables(self.environ)).items()},
            missing=(*missing, *latest.missing),
            ending_sec=self._death and now - self._death[0],
            exit=self._death and self._death[1],
        )
