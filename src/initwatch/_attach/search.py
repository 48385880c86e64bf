"""Finds the Python processes under the given pids, and what their variables and stacks say of their roles."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence

import psutil

from .._base.errors import UsageError
from .._base.launchers import launcher_identity
from .._probes import procfs
from .._probes.limit import Limiter

MOST_PROCESSES = 512
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_PYTHON = re.compile(r"(.*/)?(lib)?python[^/]*$")


def refusal(pid: int, pids: Sequence[int]) -> UsageError:
    """Why this process may not be read, and how to get the permission."""
    again = f'sudo "$(command -v initwatch)" attach {" ".join(map(str, pids[:16]))}'
    owner, scope = "", b"0"
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        owner = process.username() if process.uids().effective != os.geteuid() else ""
    with contextlib.suppress(OSError):
        scope = procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip()
    container = "in a container, add the SYS_PTRACE capability (docker: --cap-add SYS_PTRACE)"
    if scope == b"3":
        why, remedy = (
            "kernel.yama.ptrace_scope is 3, which bars root too",
            "start the job under `initwatch run`",
        )
    elif os.geteuid() == 0:
        why, remedy = "root lacks ptrace permission here", container
    elif owner:
        why, remedy = f"it belongs to user {owner}", f"run this as {owner}, or as root: {again}; {container}"
    elif scope != b"0":
        why = f"kernel.yama.ptrace_scope is {scope.decode()}"
        remedy = f"run {again}, or `sudo sysctl kernel.yama.ptrace_scope=0`; {container}"
    else:
        why, remedy = "reading it needs ptrace permission", f"run {again}; {container}"
    return UsageError(f"permission denied for pid {pid}: {why}\n  {remedy}")


def _process_of(pid: int) -> int:
    """`top -H` and py-spy show thread ids, which stand for their process."""
    try:
        match = re.search(rb"^Tgid:\s*(\d+)", procfs.read(f"/proc/{pid}/status"), re.M)
    except PermissionError:
        raise refusal(pid, [pid]) from None
    except OSError:
        match = None
    if match is None:
        raise UsageError(f"no process with pid {pid} runs on this host, or in this container")
    return int(match[1])


def ancestors(pid: int) -> tuple[int, ...]:
    found: list[int] = []
    with contextlib.suppress(OSError):
        while (pid := procfs.stat(pid).parent) and pid not in found:
            found.append(pid)
    return tuple(found)


def tree(pids: Sequence[int]) -> tuple[set[int], list[int]]:
    """The given processes, and those with all their descendants in the order of starting."""
    named = {_process_of(pid) for pid in pids}
    if not any(map(procfs.is_alive, named)):  # Beside live ones, an unreaped rank tells how it died.
        raise UsageError(f"pid {pids[0]} has ended, and only waits to be reaped: name its parent")
    started, pending = {}, list(named)
    while pending:
        pid = pending.pop()
        with contextlib.suppress(OSError):
            if pid not in started and pid != os.getpid() and (pid in named or not _is_witness(pid)):
                started[pid] = procfs.stat(pid).started
                pending += procfs.children(pid)
    return named, sorted(started, key=lambda pid: (started[pid], pid))


def _is_witness(pid: int) -> bool:
    # `initwatch run` has the same name as a witness, and has the job below it.
    return procfs.is_witness(pid) and not procfs.children(pid)


def is_python(pid: int, limit: Limiter) -> bool:
    """Raises PermissionError for a process that may not be read."""
    try:
        if _PYTHON.match(os.readlink(f"/proc/{pid}/exe")):
            return True
        mapped = limit(("maps", pid), lambda: procfs.mapped_files(pid))
    except PermissionError:
        raise
    except OSError:
        return False
    return any(_PYTHON.match(path) and ".so" in path for path, _ in mapped)


def environment(pid: int, limit: Limiter) -> dict[str, str]:
    """As it was when the process started."""
    try:
        data = limit(("environ", pid), lambda: procfs.read(f"/proc/{pid}/environ", 1 << 22))
    except OSError:
        return {}
    pairs = (os.fsdecode(entry).partition("=") for entry in data.split(b"\0"))
    return {name: value for name, _, value in pairs}


def local_size(environ: Mapping[str, str]) -> int | None:
    """How many ranks the launcher put on this host, where it says so."""
    size = launcher_identity(environ)[1]
    for name in _LOCAL_SIZES[:1] if "RANK" in environ else _LOCAL_SIZES[1:]:
        if re.fullmatch(r"[0-9]{1,7}", environ.get(name, "")):
            return int(environ[name])
    nodes = environ.get("SLURM_STEP_NUM_NODES", "")
    if size and "RANK" not in environ and re.fullmatch(r"[1-9][0-9]{0,6}", nodes):
        return size // int(nodes)
    return None


def siblings_left_out(
    ranks: Sequence[int], looked_at: Sequence[int], environ: Mapping[str, str], limit: Limiter
) -> Iterator[tuple[int, int]]:
    """The rank and pid of processes of the same job that run beside the named ones."""

    def job(variables: Mapping[str, str]) -> tuple[object, ...]:
        return launcher_identity(variables)[1], variables.get("MASTER_ADDR"), variables.get("MASTER_PORT")

    parents = {pid for rank in ranks for pid in ancestors(rank)[:1]} - {1, *looked_at}
    for pid in sorted({child for parent in parents for child in procfs.children(parent)} - {*looked_at}):
        other = environment(pid, limit)
        if (rank := launcher_identity(other)[0]) is not None and job(other) == job(environ):
            yield rank, pid
