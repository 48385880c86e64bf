"""Who holds a lock file. All of these can hang on the lock's file system.

A kernel lock's file is never opened: closing it would drop this process's own POSIX lock on it.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat

from ..._base.pids import all_pids
from . import mounts, procfs

_BUILD_TOOL = re.compile(
    r"ninja|g?make|cmake|nvcc|cicc|ptxas|hipcc|cc1(plus)?|(.*-)?(cc|gcc|[gc]\+\+|clang.*|ld)"
)
# File systems whose flock reaches every host, with the mount options under which it does not. Many others keep
# flock to each host without an error.
_NFS = "nolock|local_lock=(all|flock)"
_SHARED_LOCKS = {"nfs": _NFS, "nfs4": _NFS, "lustre": "localflock|noflock", "cifs": "nobrl", "smb3": "nobrl",
                 "gfs2": "localflocks", "ocfs2": "localflocks", "ceph": ""}  # fmt: skip


def lock_service(real_path: str) -> str:
    """The type of the path's file system, if all who mount it as that type see each other's flock. Else ""."""
    kind = mounts.lookup(mounts.table(), real_path)
    if mounts.is_local(kind):
        return kind
    if kind not in _SHARED_LOCKS:
        return ""
    device = os.stat(real_path).st_dev
    row = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - {kind} \S* (\S+)$"
    found = re.search(row, os.fsdecode(procfs.read("/proc/self/mountinfo", 1 << 22)), re.M)
    if not found or any(re.fullmatch(_SHARED_LOCKS[kind], option) for option in found[1].split(",")):
        return ""
    return kind


def _descriptors_on(pid: int, real_path: str) -> list[int]:
    return [number for number, target in procfs.descriptors(pid).items() if target == real_path]


def _holds(pid: int, real_path: str) -> bool | None:
    """Whether the process has the file open and locked. None if we may not read its descriptors."""
    try:
        infos = (procfs.read(f"/proc/{pid}/fdinfo/{number}") for number in _descriptors_on(pid, real_path))
        return any(b"\nlock:" in info for info in infos)
    except PermissionError:
        return None
    except OSError:
        return False


def are_listed() -> bool:
    """Whether the kernel lists locks. It does not under gVisor, nor where /proc shows only processes."""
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
    # On overlayfs and btrfs, stat() and /proc/locks give different devices. So confirm a holder by its
    # descriptors, and go by the device only where those may not be read.
    named = {
        int(pid)
        for pid, listed in rows
        if (held := _holds(int(pid), real_path)) or (held is None and listed == device)
    }
    if named or not rows:
        return sorted(named)
    # The listed pid does not hold it: a forked child has inherited the lock, or it is an OFD lock, which is
    # listed with pid -1. Search all processes.
    return [pid for pid in all_pids() if _holds(pid, real_path)] or [
        int(pid) for pid, listed in rows if listed == device and procfs.is_alive(int(pid))
    ]


def marker_holders(path: str) -> tuple[list[int], bool]:
    """For a lock that is held while a file exists: the processes that have it open, or else build tools that
    run in its folder. The flag says whether we were allowed to read every process of the file's owner.
    """
    real_path, owner = os.path.realpath(path), os.stat(path).st_uid
    folder = os.path.dirname(real_path)
    openers, builders = [], []
    for pid in all_pids():
        with contextlib.suppress(OSError):
            if not procfs.is_witness(pid) and _descriptors_on(pid, real_path):
                openers.append(pid)
            elif _BUILD_TOOL.fullmatch(procfs.stat(pid).name) and os.readlink(f"/proc/{pid}/cwd") == folder:
                builders.append(pid)
    return openers or builders, os.geteuid() in (0, owner)


def marker_record(path: str) -> tuple[int, str]:
    """The pid and host that filelock writes into a soft lock. (0, "") if they are not there."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        return 0, ""
    lines = procfs.read(path, 1024).decode(errors="replace").split("\n")
    if len(lines) > 1 and re.fullmatch(r"[0-9]{1,9}", lines[0]):
        return int(lines[0]), lines[1].strip()
    return 0, ""
