"""Follows one process and its descendants over time, from the outside."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Container
from typing import TypeVar

from msgspec import structs

from .._base import masking
from .._base.formatting import clean
from .._model.evidence import Holder
from .progress import ProgressMeter
from .readings import Lookups, Reading, Role
from .system import blocked, procfs, sockets
from .system.limit import Limiter
from .system.procfs import Task

_T = TypeVar("_T")
_U = TypeVar("_U")
_MOST_CHILDREN = 48
_CATCH_SEC = 0.12
_NOT_DATA = (
    "/usr/lib/locale/",
    "/usr/share/",
    "/etc/",
    "/dev/shm/mpi",
    "/dev/shm/sem.",
    "/dev/shm/nccl",
    "/SYSV",
)


def environment(pid: int, limit: Limiter) -> dict[str, str]:
    """The variables that the process started with. Its secrets are concealed from now on."""
    try:
        data = limit(("environ", pid), lambda: procfs.read(f"/proc/{pid}/environ", 1 << 22))
        argv = limit(("command", pid), lambda: procfs.command(pid))
    except OSError:
        return {}
    pairs = (os.fsdecode(entry).partition("=") for entry in data.split(b"\0"))
    masking.conceal_those_of(environ := {name: value for name, _, value in pairs}, argv)
    return environ


class Process:
    def __init__(self, pid: int, limit: Limiter, *, with_children: bool = True) -> None:
        self.pid = pid
        self.meter = ProgressMeter()
        self.state = ""
        self.tasks: dict[int, Task] = {}
        self.files: dict[int, str] = {}
        self.sockets: dict[str, sockets.Socket] = {}
        self.children: dict[int, Process] = {}
        self.leaving_out: Container[int] = ()  # Descendants that are not followed, nor are theirs.
        self.missing: list[str] = []
        # Whether the bytes that it moves in these ways can be counted.
        self.counts_files = self.counts_sockets = self.counts_mapped = False
        self._limit = limit
        self._with_children = with_children
        self._first_read: float | None = None
        self._mappings: set[tuple[str, int]] | None = None
        self._command = ""
        self._parents: dict[int, int] = {}  # For each descendant, the thread that it comes from.
        self._totals: tuple[Task, Task] | None = None
        self._read_at = self._looked_at = 0.0
        self._stat: procfs.Stat | None = None
        self._reading: Reading | None = None  # The last that the meter was given.

    def attempt(self, what: str, probe: Callable[[], _T], otherwise: _U) -> _T | _U:
        """The probe's answer, or `otherwise` and a note of what is missing."""
        try:
            return probe()
        except (FileNotFoundError, ProcessLookupError):
            return otherwise
        except OSError as error:
            self.missing.append(f"{what} could not be read: {error.strerror or error}")
            return otherwise

    def read(self) -> None:
        """The first half of a look. Raises OSError if the process cannot be seen."""
        self.missing, self.counts_files = [], False
        self._stat = procfs.stat(self.pid)
        before, self.tasks, after = (
            procfs.totals(self.pid),
            procfs.tasks(self.pid, self.tasks),
            procfs.totals(self.pid),
        )
        self._totals = None if before is None or after is None else (before, after)
        self._read_at = time.monotonic()
        states = {task.state for task in self.tasks.values()} - {"Z", "X"}
        self.state = next((state for state in "TtRD" if state in states), "S" if states else "Z")
        self.files = self.attempt("open files", lambda: procfs.descriptors(self.pid), {})
        self.sockets, counted = self.attempt(
            "sockets", lambda: sockets.tcp_sockets(self.pid, self.files), ({}, True)
        )
        self.counts_files = self._totals is not None
        self.counts_sockets = counted or all(each.listening for each in self.sockets.values())
        if not self.counts_sockets:
            self.missing.append("bytes received could not be counted")

    def measure(self, roles: dict[int, Role], ours: set[int]) -> None:
        """The second half: feeds the meter. `ours` are initwatch's own threads."""
        assert self._stat is not None
        if self._totals is None:
            self.missing.append("bytes read and written could not be counted")
        inside = self.pid == os.getpid()  # Then the probes' own reading is in the totals.
        tasks = {
            tid: task
            for tid, task in self.tasks.items()
            if tid not in ours and not task.name.startswith("ZMQbg")
        }
        mapped, anonymous = procfs.resident(self.pid)
        # Its own program is a mapped file, so 0 means that they are not counted.
        self.counts_mapped = mapped > 0
        reading = Reading(
            self._read_at, tasks, None if inside else self._totals, self._offsets(), mapped, anonymous,
            self.sockets, self._stat.reaped_cpu, self._stat.reaped_faults,
        )  # fmt: skip
        lookups = Lookups(size=self._size, mapped_file=self.mapped_file)
        if not inside:  # Inside the rank, this busy loop would compete with the job for the GIL.
            lookups.catch_open = lambda: self.attempt(
                "opens", lambda: procfs.catch_open(self.pid, self.files, _CATCH_SEC), None
            )
        self._reading = reading
        self.meter.advance(reading, roles, lookups)
        if self._with_children:
            self._measure_children(roles)
        self._first_read = self._first_read or self._read_at

    def _offsets(self) -> dict[str, tuple[int, str]]:
        offsets: dict[str, tuple[int, str]] = {}
        output = (self.files.get(1), self.files.get(2))
        for descriptor, path in self.files.items():
            if procfs.is_file(path) and path not in output:
                try:
                    at, modes = procfs.position(self.pid, descriptor)
                except OSError:
                    continue
                offsets[path] = offsets.get(path, (0, ""))[0] + at, modes
        return offsets

    def _size(self, path: str) -> int | None:
        return self.attempt(path, lambda: self._limit(("size", path), lambda: os.stat(path).st_size), None)

    def mapped_file(self) -> tuple[str, bool]:
        found: dict[tuple[str, int], int] = self.attempt(
            "mapped files", lambda: self._limit(("maps", self.pid), lambda: procfs.mapped_files(self.pid)), {}
        )
        data = {
            key: size
            for key, size in found.items()
            if size >= 1 << 16
            and ".so" not in key[0]
            and "/bin/" not in key[0]
            and not key[0].startswith(_NOT_DATA)
        }
        new = set() if self._mappings is None else data.keys() - self._mappings
        if len(self._mappings or ()) < 1 << 14:
            self._mappings = (self._mappings or set()) | data.keys()
        return max(new or data, key=lambda key: data[key], default=("", 0))[0], bool(new)

    def _measure_children(self, roles: dict[int, Role]) -> None:
        self._parents = procfs.descendants(self.pid, list(self.tasks), self.leaving_out)
        known, self.children = self.children, {}
        # The newest first: a build's compilers come after the job's idle helpers.
        for pid in sorted(self._parents, reverse=True)[:_MOST_CHILDREN]:
            child = known.get(pid) or Process(pid, self._limit, with_children=False)
            try:
                if pid not in known and self._first_read is not None:  # A new child: all its work is recent.
                    birth = Reading(self._looked_at, {}, mapped=1 << 60, anonymous=1 << 60)
                    child.meter.advance(birth, {}, Lookups())
                child._look_as_a_child()
            except OSError:
                continue
            self.children[pid] = child
            self._credit(child, roles.get(self._parents[pid], Role()), is_new=pid not in known)
        self._looked_at = self._read_at

    def _look_as_a_child(self) -> None:
        """Most helpers sleep. If none of its threads has run, the last reading still holds."""
        if self._reading is not None and not procfs.has_run(self.pid, self.tasks):
            self._read_at = time.monotonic()
            self.meter.advance(structs.replace(self._reading, time=self._read_at), {}, Lookups())
        else:
            self.read()
            self.measure({}, set())

    def _credit(self, child: Process, role: Role, *, is_new: bool) -> None:
        """Counts a child's work as progress of the thread that started it."""
        work = [each for each in child.meter.progress(child._read_at) if each.age <= 0]
        # Starting a command costs some CPU time. If a polling loop or a daemon reruns it, that is no progress.
        is_rerun = role.waits_for_child and (role.daemon or role.loop.polls())
        least_cpu = 0.5 if is_rerun else 0.03 if is_new else 0.0
        if work and sum(task.cpu for task in child.tasks.values()) >= least_cpu:
            cores = sum(each.rate for each in work if each.kind in ("cpu", "child"))
            where = f" at {work[0].target}" if work[0].target and work[0].kind != "child" else ""
            what = f"pid {child.pid} {child.command()}{where}"
            self.meter.note("child", self._parents[child.pid], self._read_at, cores, what)

    def motionless_child(self, tid: int) -> Process | None:
        """The newest descendant of a thread, provided that none of them has run since the last look."""
        own = [child for pid, child in self.children.items() if self._parents[pid] == tid]
        settled = all(not child.meter.ran and child._first_read != child._read_at for child in own)
        return own[0] if own and settled else None

    def blocked_in(self, tid: int, name: str) -> tuple[str, str]:
        """As in `Thread.blocked`, and the path or `socket:[inode]`, which has not been cleaned."""
        task = self.tasks.get(tid)
        if task is None or task.state not in "SD":
            return "", ""
        arguments = self.pid, tid, task.state, self.files, self.sockets
        kind, target = self.attempt(
            f"the system call of {name}",
            lambda: self._limit(("blocked", tid), lambda: blocked.blocked_in(*arguments)),
            (blocked.channel(self.pid, tid), ""),
        )
        streams = {self.files.get(1): "stdout", self.files.get(2): "stderr"}
        return kind, f"{streams[target]} ({target})" if kind == "pipe_write" and target in streams else target

    def command(self) -> str:
        if not self._command:
            words: list[str] = self.attempt(
                "a command", lambda: self._limit(("command", self.pid), lambda: procfs.command(self.pid)), []
            )
            if not any(words):
                return f'"{clean(self._stat.name)}"' if self._stat else ""
            self._command = f'"{clean(masking.command(words), 160)}"'
        return self._command

    def as_holder(self) -> Holder:
        now = self._read_at
        state = procfs.STATES.get(self.state, self.state)
        return Holder(
            self.pid, self.command(), state, self.meter.progress(now)[:4], now - (self._first_read or now)
        )
