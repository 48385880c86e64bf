"""A process's counters, threads, children and descriptors, from /proc.

psutil has no per-thread I/O or run-queue time, and its `open_files()` hangs on a hung mount.
"""

from __future__ import annotations

import errno
import functools
import os
import re
import time
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from ..._base.child import PROCESS_NAME
from ..._base.shared_file import is_shared_file

_TICK = 1 / os.sysconf("SC_CLK_TCK") if hasattr(os, "sysconf") else 0.01
_MOST_THREADS = 1024
_MOST_DESCRIPTORS = 4096
_MOST_DESCENDANTS = 256
_OF_THE_SYSTEM = (
    "/usr/lib/locale/",
    "/usr/share/",
    "/etc/",
    "/dev/shm/mpi",
    "/dev/shm/sem.",
    "/dev/shm/nccl",
    "/SYSV",
)
_PYTHON = re.compile(r"(.*/)?(lib)?python[^/]*$")
STATES = {"R": "running", "S": "sleeping", "D": "in uninterruptible sleep", "T": "stopped",
          "t": "stopped by a debugger", "Z": "dead", "X": "dead", "I": "sleeping"}  # fmt: skip


@functools.lru_cache(maxsize=1)
def _is_foreign(own_pid: int) -> bool:
    """Whether /proc belongs to another pid namespace. The argument keeps the cache right after a fork."""
    try:
        return os.readlink("/proc/self") != str(own_pid)
    except OSError:
        return False


def check_namespace() -> None:
    """Raises OSError if /proc's pids are not ours, as under `unshare --pid` without a new mount of /proc."""
    if _is_foreign(os.getpid()):
        raise OSError(errno.ESTALE, "it shows another pid namespace")


def read(path: str, most: int = 1 << 16) -> bytes:
    """The first `most` bytes of a file."""
    if path.startswith("/proc/") and path[6:7].isdigit():
        check_namespace()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = b""
        while len(data) < most and (chunk := os.read(descriptor, most - len(data))):
            data += chunk
        return data
    finally:
        os.close(descriptor)


def _numbers(path: str) -> dict[bytes, int]:
    """The `name: number` lines of a file. Empty if it cannot be read."""
    try:
        rows = [line.split() for line in read(path).splitlines()]
    except OSError:
        return {}
    return {row[0].rstrip(b":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _io(folder: str) -> dict[bytes, int]:
    """Empty unless the bytes read and written are both counted. gVisor writes `char` for `rchar`."""
    io = {b"rchar" if name == b"char" else name: count for name, count in _numbers(f"{folder}/io").items()}
    return io if {b"rchar", b"syscr", b"wchar", b"syscw"} <= io.keys() else {}


class Stat(Struct, frozen=True):
    name: str
    state: str
    parent: int
    faults: int
    cpu: float
    reaped_faults: int
    reaped_cpu: float
    thread_count: int
    started: int
    exit_code: int | None


def stat(pid: int, tid: int | None = None) -> Stat:
    text = read(f"/proc/{pid}/stat" if tid is None else f"/proc/{pid}/task/{tid}/stat")
    head, _, tail = text.rpartition(b") ")
    fields = tail.split()
    if len(fields) < 20:
        raise ProcessLookupError(pid)
    counts = [int(field) for field in fields[7:15]]
    exit_code = int(fields[49]) if len(fields) > 49 else None
    minor_faults = counts[0]
    if exit_code == 0 and not minor_faults:  # gVisor keeps neither, and writes 0 for both.
        exit_code = None
    return Stat(
        name=head.partition(b"(")[2].decode(errors="replace"),
        state=fields[0].decode(),
        parent=int(fields[1]),
        faults=minor_faults + counts[2],
        cpu=(counts[4] + counts[5]) * _TICK,
        reaped_faults=counts[1] + counts[3],
        reaped_cpu=(counts[6] + counts[7]) * _TICK,
        thread_count=int(fields[17]),
        started=int(fields[19]),
        exit_code=exit_code,
    )


def age(pid: int) -> float:
    """Seconds since the process began, or 0 if that cannot be read."""
    try:
        return max(float(read("/proc/uptime").split()[0]) - stat(pid).started * _TICK, 0.0)
    except OSError:
        return 0.0


def is_alive(pid: int) -> bool:
    with suppress(OSError):
        # A process whose main thread has exited shows as a zombie while its other threads run on.
        # They are counted from stat, because gVisor may hide a zombie's task folder.
        found = stat(pid)
        return found.state not in "ZX" or found.thread_count > 1
    try:
        return pid > 0 and hasattr(os, "getpgid") and os.getpgid(pid) >= 0  # In case /proc only hides it.
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False


def is_stopped(pid: int) -> bool:
    try:
        return stat(pid).state in "Tt"
    except OSError:
        return False


class Task(Struct, frozen=True):
    """One thread's counters since it began."""

    name: str = ""
    state: str = "S"
    cpu: float = 0.0
    queued: float = 0.0  # Seconds spent runnable, waiting for a core.
    sleeps: int = 0  # Voluntary context switches.
    faults: int = 0
    read: int = 0
    reads: int = 0
    written: int = 0
    writes: int = 0
    from_storage: int = 0
    sched: bytes = b""  # The raw schedstat line, which changes whenever the thread runs.


def task(pid: int, tid: int, before: Task | None = None) -> Task:
    """`before` is the previous reading. It saves the other reads if the thread has not run since."""
    folder = f"/proc/{pid}/task/{tid}"
    try:
        sched = read(f"{folder}/schedstat")
    except FileNotFoundError:
        sched = b""
    times = [int(field) / 1e9 for field in sched.split()[:2]]
    precise = len(times) == 2 and times[0] > 0
    if precise and before is not None and before.sched == sched and before.state not in "RTt":
        return before  # It has not run, so nothing has changed.
    status, io = stat(pid, tid), _io(folder)
    return Task(
        name=status.name,
        state=status.state,
        cpu=times[0] if precise else status.cpu,
        queued=times[1] if precise else 0.0,
        sleeps=_numbers(f"{folder}/status").get(b"voluntary_ctxt_switches", 0),
        faults=status.faults,
        read=io.get(b"rchar", 0),
        reads=io.get(b"syscr", 0),
        written=io.get(b"wchar", 0),
        writes=io.get(b"syscw", 0),
        from_storage=io.get(b"read_bytes", 0),
        sched=sched,
    )


def tasks(pid: int, before: dict[int, Task]) -> dict[int, Task]:
    found = {}
    for tid in sorted(map(int, os.listdir(f"/proc/{pid}/task")))[:_MOST_THREADS]:
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has just ended.
            found[tid] = task(pid, tid, before.get(tid))
    return found


def has_run(pid: int, before: dict[int, Task]) -> bool:
    """False only if none of these threads has run since. A new thread needs an old one to start it."""
    try:
        return not before or any(task(pid, tid, earlier) is not earlier for tid, earlier in before.items())
    except OSError:
        return True


def tasks_within_totals(
    pid: int, before: dict[int, Task]
) -> tuple[tuple[Task, Task] | None, dict[int, Task]]:
    """The process's totals just before and after its threads' counters, and those counters."""
    first, found, last = totals(pid), tasks(pid, before), totals(pid)
    return None if first is None or last is None else (first, last), found


def totals(pid: int) -> Task | None:
    """The I/O of the whole process, finished threads and reaped children included. None if refused."""
    io = _io(f"/proc/{pid}")
    if not io:
        return None
    return Task(read=io[b"rchar"], reads=io[b"syscr"], written=io[b"wchar"], writes=io[b"syscw"])


def resident(pid: int) -> tuple[int, int]:
    """Resident bytes: those of mapped files and shared memory, and the anonymous ones."""
    status = _numbers(f"/proc/{pid}/status")
    anonymous = status.get(b"RssAnon", status.get(b"VmRSS", 0))  # gVisor has only the sum.
    return (status.get(b"RssFile", 0) + status.get(b"RssShmem", 0)) * 1024, anonymous * 1024


def children(pid: int, tids: list[int] | None = None) -> dict[int, int]:
    """Each child, with the thread that started it."""
    found = {}
    if not os.path.exists(f"/proc/{pid}/task/{pid}/children"):
        import psutil  # This kernel has no such file, so all processes must be searched.

        try:
            return {child.pid: pid for child in psutil.Process(pid).children()}
        except psutil.Error:
            return {}
    with suppress(OSError):
        for tid in tids or map(int, os.listdir(f"/proc/{pid}/task")):
            with suppress(OSError):
                found.update(dict.fromkeys(map(int, read(f"/proc/{pid}/task/{tid}/children").split()), tid))
    return found


class Descent(NamedTuple):
    tid: int  # The thread that it descends from,
    child: int  # and through which child of that thread.


def descendants(
    pid: int, tids: list[int] | None = None, leaving_out: Container[int] = ()
) -> dict[int, Descent]:
    """Witnesses are left out too."""
    found: dict[int, Descent] = {}
    pending = [(child, Descent(tid, child)) for child, tid in children(pid, tids).items()]
    while pending and len(found) < _MOST_DESCENDANTS:
        child, descent = pending.pop()
        if child not in found and child not in leaving_out and not is_witness(child):
            found[child] = descent
            pending += [(grandchild, descent) for grandchild in children(child)]
    return found


def is_witness(pid: int) -> bool:
    """Whether this is a process of initwatch's, by its name, or the caller itself."""
    try:
        return pid == os.getpid() or stat(pid).name == PROCESS_NAME
    except OSError:
        return False


def command(pid: int) -> list[str]:
    """Can hang: it reads the process's memory."""
    return [os.fsdecode(part) for part in read(f"/proc/{pid}/cmdline", 1 << 18).rstrip(b"\0").split(b"\0")]


def environment(pid: int) -> dict[str, str]:
    """The variables that it started with. Can hang, as `command` can."""
    entries = (
        os.fsdecode(entry).partition("=") for entry in read(f"/proc/{pid}/environ", 1 << 22).split(b"\0")
    )
    return {name: value for name, _, value in entries}


def cwd(pid: int) -> str:
    return os.readlink(f"/proc/{pid}/cwd")


def size(path: str) -> int:
    """Can hang."""
    return os.stat(path).st_size


def descriptors(pid: int) -> dict[int, str]:
    """What each descriptor points to. Reading the links does not touch the files."""
    found = {}
    for name in os.listdir(f"/proc/{pid}/fd")[:_MOST_DESCRIPTORS]:
        with suppress(FileNotFoundError):
            found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


def is_file(target: str) -> bool:
    """Whether a descriptor's target is a file of the job's: no device, pipe or socket, nor our shared state."""
    is_special = target.startswith(("/dev/", "/proc/", "/sys/")) and not target.startswith("/dev/shm/")
    return target.startswith("/") and not is_special and not is_shared_file(target)


def position(pid: int, descriptor: int) -> tuple[int, str]:
    """The offset, and "r", "w" or "rw"."""
    fields = read(f"/proc/{pid}/fdinfo/{descriptor}", 128).split()
    if len(fields) < 4 or fields[0] != b"pos:":
        raise FileNotFoundError(descriptor)
    return int(fields[1]), ("r", "w", "rw", "")[int(fields[3], 8) & 3]


def offsets(pid: int, files: dict[int, str]) -> dict[str, tuple[int, str]]:
    """As `position`, for each of the job's open files but its stdout and stderr."""
    found: dict[str, tuple[int, str]] = {}
    for descriptor, path in files.items():
        if is_file(path) and path not in (files.get(1), files.get(2)):
            with suppress(OSError):
                at, modes = position(pid, descriptor)
                found[path] = found.get(path, (0, ""))[0] + at, modes
    return found


def catch_open(pid: int, taken: dict[int, str], seconds: float) -> str | None:
    """Polls the lowest free descriptor numbers for `seconds`, to catch a file that is open only for a moment."""
    free = [number for number in range(len(taken) + 2) if number not in taken][:2]
    folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY)
    try:
        give_up = time.monotonic() + seconds
        while time.monotonic() < give_up:
            for number in free:
                try:
                    target = os.readlink(str(number), dir_fd=folder)
                except FileNotFoundError:
                    continue
                if is_file(target):
                    return target
    finally:
        os.close(folder)
    return None


def mapped_files(pid: int, *, without_code: bool = False) -> dict[tuple[str, int], int]:
    """The length of each mapping of a file, by path and offset. Can hang."""
    found, code = {}, set()
    for line in read(f"/proc/{pid}/maps", 1 << 22).splitlines():
        fields = line.split(None, 5)
        if len(fields) == 6 and is_file(path := os.fsdecode(fields[5])):
            start, end = (int(address, 16) for address in fields[0].split(b"-"))
            found[path, int(fields[2], 16)] = end - start
            if without_code and b"x" in fields[1]:
                code.add(path)
    return {key: length for key, length in found.items() if key[0] not in code}


def mapped_data(pid: int) -> dict[tuple[str, int], int]:
    """The mappings that may be a job's input: no code, nothing small, and none of the system's own. Can hang."""
    found = mapped_files(pid, without_code=True).items()
    return {
        key: length for key, length in found if length >= 1 << 16 and not key[0].startswith(_OF_THE_SYSTEM)
    }


def runs_python(pid: int, *, embedded_too: bool = False) -> bool:
    """Raises OSError if the process has gone or may not be read. With `embedded_too` it can hang."""
    if _PYTHON.match(os.readlink(f"/proc/{pid}/exe")):
        return True
    return embedded_too and any(_PYTHON.match(path) and ".so" in path for path, _ in mapped_files(pid))


def is_python(pid: int) -> bool:
    try:
        return runs_python(pid)
    except OSError:
        return False


def oom_kills() -> int:
    return _numbers("/proc/vmstat").get(b"oom_kill", 0)


def fingerprint(pid: int) -> str:
    """Identifies a process by boot, pid namespace and start time. Only a reader for whom `pid` means the same
    process gets the same text.
    """
    try:
        boot = read("/proc/sys/kernel/random/boot_id").decode().strip()
    except FileNotFoundError:  # gVisor has no boot id, and gives every sandbox the same namespace numbers.
        boot = f"{os.uname().nodename}-{_numbers('/proc/stat').get(b'btime')}".replace(" ", "")
    return f"{boot} {os.readlink('/proc/self/ns/pid')} {stat(pid).started}"
