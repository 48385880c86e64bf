"""Who holds a lock file. All of these can hang on the lock's file system.

A kernel lock's file is never opened: closing it would drop this process's own POSIX lock on it.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator

from . import procfs

_BUILD_TOOL = re.compile(
    r"ninja|g?make|cmake|nvcc|cicc|ptxas|hipcc|cc1(plus)?|(.*-)?(cc|gcc|[gc]\+\+|clang.*|ld)"
)


def _pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdigit())


def _open_as(pid: int, real_path: str) -> list[int]:
    return [number for number, target in procfs.descriptors(pid).items() if target == real_path]


def _holds(pid: int, real_path: str) -> bool | None:
    """None when the process is not ours to look into."""
    try:
        return any(
            b"\nlock:" in procfs.read(f"/proc/{pid}/fdinfo/{each}") for each in _open_as(pid, real_path)
        )
    except PermissionError:
        return None
    except OSError:
        return False


def are_listed() -> bool:
    """Not under gVisor, nor where /proc shows only processes."""
    return os.path.exists("/proc/locks")


def kernel_holders(path: str) -> list[int]:
    """Live processes on this host that hold an flock, POSIX or OFD lock on the path."""
    try:
        status, table = os.stat(path), procfs.read("/proc/locks", 1 << 24).decode()
    except OSError:
        return []
    real_path = os.path.realpath(path)
    device = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}"
    rows = re.findall(rf"^\d+: (?!->)\S+ +\S+ +\S+ +(-?\d+) (\w+:\w+):{status.st_ino} ", table, re.M)
    # On overlayfs and btrfs the two devices differ, and then only the descriptor can confirm.
    named = {
        int(pid)
        for pid, listed in rows
        if (held := _holds(int(pid), real_path)) or (held is None and listed == device)
    }
    if named or not rows:
        return sorted(named)
    # The pid that took it has gone and a forked child holds it, or it is an OFD lock, listed as -1.
    return [pid for pid in _pids() if _holds(pid, real_path)] or [
        int(pid) for pid, listed in rows if listed == device and procfs.is_alive(int(pid))
    ]


def marker_holders(path: str) -> tuple[list[int], bool]:
    """For a lock that is a file's existence: who has it open, or else builds in its folder.

    Also whether every process of the file's owner could be looked into.
    """
    real_path, owner = os.path.realpath(path), os.stat(path).st_uid
    folder = os.path.dirname(real_path)
    openers, builders = [], []
    for pid in _pids():
        try:
            if not procfs.is_witness(pid) and _open_as(pid, real_path):
                openers.append(pid)
            elif _BUILD_TOOL.fullmatch(procfs.stat(pid).name) and os.readlink(f"/proc/{pid}/cwd") == folder:
                builders.append(pid)
        except OSError:
            pass
    return openers or builders, os.geteuid() in (0, owner)


def marker_record(path: str) -> tuple[int, str]:
    """The pid and host that filelock writes into a soft lock, if it did."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        return 0, ""
    lines = procfs.read(path, 1024).decode(errors="replace").split("\n")
    if len(lines) > 1 and re.fullmatch(r"[0-9]{1,9}", lines[0]):
        return int(lines[0]), lines[1].strip()
    return 0, ""
