"""What the kernel says about a lock. Only Linux is asked, and a missing answer is never an error."""

from __future__ import annotations

import sys
from contextlib import suppress

if sys.platform == "linux":
    from .._probes import locks, mounts


def file_system(real_path: str) -> str:
    """The type of the path's file system, or "". Found by the path's text alone, since the mount may be hung."""
    if sys.platform == "linux":
        with suppress(OSError):
            return mounts.lookup(mounts.table(), real_path)
    return ""


def may_be_local(real_path: str) -> bool:
    if sys.platform == "linux":
        kind = file_system(real_path)
        return not kind or mounts.is_local(kind)
    return True


def kernel_holders(path: str) -> list[int]:
    if sys.platform == "linux":
        with suppress(OSError):
            return locks.kernel_holders(path)
    return []


def lists_holders() -> bool:
    if sys.platform == "linux":
        return locks.are_listed()
    return False


def boot_id() -> str:
    """Identifies the running kernel, or "". A host name does not: containers have their own, and clones share
    one.
    """
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()
    return ""


def aliases(pid: int) -> list[int]:
    """The process's pid in each pid namespace, since a holder in a container writes its inner pid in its note."""
    with suppress(OSError, ValueError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"NSpid:"):
                return [int(word) for word in line.split()[1:]]
    return [pid]


def may_be_running(pid: int) -> bool:
    try:
        import psutil

        return psutil.pid_exists(pid)
    except (ImportError, OSError, OverflowError):
        return True
