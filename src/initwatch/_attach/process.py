"""Samples one unarmed process repeatedly, and gives the snapshot that its witness would have sent."""

from __future__ import annotations

import contextlib
import socket
import time
from collections import deque
from typing import TYPE_CHECKING

import psutil
from msgspec import structs

from .._base.formatting import clean
from .._base.launchers import group_variables, is_helper_stack, launcher_identity
from .._base.masking import masked
from .._base.pids import ancestors
from .._base.raw_stacks import raw_thread
from .._model.claims import PEER_KINDS
from .._model.evidence import Exit, Snapshot
from .._probes import procfs
from .._probes.exits import exit_of_zombie
from .._sampling.sampler import Sampler
from .._waits.resolve import wait_of
from . import search
from .roles import Candidate, Member
from .stacks import NoInterpreter, StackReader, StackSample

if TYPE_CHECKING:
    from .._base.raw_stacks import RawThread

_PROBE_SEC = 1.0
_LOOKS_TO_BE_FROZEN = 3


class AttachedProcess:
    """One process under `attach`. Only one thread may use it at a time."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._sampler = Sampler(pid, _PROBE_SEC)
        self._reader = StackReader(pid, self._sampler.limit)
        self.environ = search.environment(pid, self._sampler.limit)
        self.age = 0.0
        with contextlib.suppress(psutil.Error):
            self.age = max(time.time() - psutil.Process(pid).create_time(), 0.0)
        self.error: OSError | None = None  # Why the latest look read no stacks.
        self.stacks: StackSample | None = None
        self._stacks_read_at = 0.0
        self._latest = Snapshot(0)
        self._look_times: list[float] = []
        # For each recent look, the tid and frames of the thread that held the GIL.
        self._gil_holders: deque[tuple[int, object] | None] = deque([None], maxlen=_LOOKS_TO_BE_FROZEN)
        # When its death was noticed, and how it ended.
        self._death: tuple[float, Exit] | None = None

    @property
    def watched_sec(self) -> float:
        """For how long it has been sampled. Infinite once it is dead, since there is no more to learn."""
        return float("inf") if self._death else self._look_times[-1] - self._look_times[0]

    @property
    def has_no_interpreter(self) -> bool:
        return isinstance(self.error, NoInterpreter)

    @property
    def _raw_threads(self) -> list[RawThread]:
        """Without stacks, the kernel can still say what the main thread does."""
        return self.stacks.threads if self.stacks else [raw_thread("MainThread", 0, self.pid)]

    def close(self) -> None:
        self._sampler.close()

    def look(self) -> None:
        try:
            stacks = self._reader.read()
        except OSError as error:
            self.error, stacks = error, None
        if self._death or not procfs.is_alive(self.pid):
            self._death = self._death or (time.monotonic(), exit_of_zombie(self.pid))
            return
        if stacks is not None:
            self.stacks, self.error, self._stacks_read_at = stacks, None, time.monotonic()
        threads = self._raw_threads
        self._latest = self._sampler.look(threads, {threads[0]["tid"]}, set())
        self._look_times.append(time.monotonic())
        holder = None if stacks is None or stacks.gil is None else stacks.threads[stacks.gil]
        self._gil_holders.append(None if holder is None else (holder["tid"], holder["frames"]))

    def candidate(self, named: bool) -> Candidate:
        """What `roles` needs to decide whether this is a rank. `named`: the user gave its pid."""
        waits = [wait_of(thread) for thread in self._latest.threads]
        main = self._raw_threads[0]
        rank, size = launcher_identity(self.environ)
        command: list[str] = []
        with contextlib.suppress(OSError):
            command = self._sampler.limit("command", lambda: procfs.command(self.pid))
        return Candidate(
            self.pid,
            ancestors(self.pid),
            " ".join(command),
            named,
            None if rank is None else (rank, size),
            (self.stacks.rank, self.stacks.world_size) if self.stacks else (None, None),
            self.environ.get("MASTER_PORT") or main["facts"].get("init_method", ""),
            waits_for_peers=any(wait.kind in PEER_KINDS for wait in waits),
            waits_for_child=bool(waits) and waits[0].kind == "child",
            # A spawner does not count: `roles` needs it, to see that its workers only inherit its variables.
            is_helper=is_helper_stack([(file, function) for file, _, function in main["frames"]]),
        )

    def _is_frozen(self) -> bool:
        """Whether one thread has held the GIL on one line over the last looks, while it waits.

        A thread that computes does not count: a one-line loop of plain Python looks the same.
        """
        holder = self._gil_holders[-1]
        if holder is None or self._gil_holders.count(holder) < _LOOKS_TO_BE_FROZEN:
            return False
        threads = (thread for thread in self._latest.threads if thread.tid == holder[0])
        return any(thread.blocked or wait_of(thread).kind in PEER_KINDS for thread in threads)

    def snapshot(self, member: Member, period: float) -> Snapshot:
        latest, now = self._latest, time.monotonic()
        watched = self._look_times[-1] - self._look_times[0] if self._look_times else 0.0
        missing = [f"its stacks could not be read: {clean(str(self.error))}"] if self.error else []
        if self.stacks is not None and self.stacks.without_locals:
            missing.append("py-spy could not read all of its variables")
        liveness = "frozen" if latest.liveness == "alive" and self._is_frozen() else latest.liveness
        return structs.replace(
            latest,
            rank=member.rank,
            world_size=member.world_size,
            host=clean(socket.gethostname()),
            pid=self.pid,
            liveness="dead" if self._death else liveness,
            period=period,
            # An unarmed process has no checkpoints, and nothing is known of the time before the first look.
            elapsed_sec=watched,
            quiet_sec=watched,
            looked_sec=watched,
            stacks_age=now - self._stacks_read_at if self.error and self.stacks else 0.0,
            settings={clean(k): clean(v) for k, v in masked(group_variables(self.environ)).items()},
            missing=(*missing, *latest.missing),
            ending_sec=self._death and now - self._death[0],
            exit=self._death and self._death[1],
        )
