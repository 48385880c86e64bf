"""Writes to the job's standard streams without harm.

Nobody may be reading a pipe, so the job is always left room for its own output. And once the job has
closed a standard stream, its number goes to the next file that the job opens.
"""

from __future__ import annotations

import os
import stat
import sys
import time

from . import native
from .message_socket import identity

if sys.platform == "linux":
    import fcntl

_FIONREAD, _SETPIPE_SZ, _GETPIPE_SZ = 0x541B, 1031, 1032
_RESERVE = 16384
_PLENTY = 1 << 30
_STDERR_PATIENCE_SEC = 2.0
_AT_IMPORT = {descriptor: identity(descriptor) for descriptor in (1, 2)}


def open_descriptors() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        return []


def is_standard(descriptor: int) -> bool:
    """Whether 1 or 2 is still an output stream, redirected or not, and no file that took its number.

    A redirection, by dup2(), can be inherited, and nothing that Python opens can. What native code opens
    can too. That is taken for data if it may also be read and no other descriptor leads to it.
    """
    try:
        if not os.get_inheritable(descriptor):
            return False
        target = identity(descriptor)
        if target == _AT_IMPORT[descriptor] or sys.platform != "linux" or os.isatty(descriptor):
            return True
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY or any(
            identity(other) == target for other in open_descriptors() if other != descriptor
        )
    except OSError:
        return False


def room(descriptor: int, wanted: int = 0) -> int:
    """How many bytes can be written now. An empty pipe too small for `wanted` is enlarged."""
    if sys.platform != "linux":
        return _PLENTY
    try:
        if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            return _PLENTY if native.Poller([], descriptor).wait(0) else 0
        unread = int.from_bytes(fcntl.ioctl(descriptor, _FIONREAD, bytes(4)), sys.byteorder)
        size = fcntl.fcntl(descriptor, _GETPIPE_SZ)
        reserve = min(_RESERVE, size // 2)
        if not unread and wanted + reserve > size:
            try:
                size = fcntl.fcntl(descriptor, _SETPIPE_SZ, wanted + _RESERVE)
            except OSError:
                pass
        return max(size - unread - reserve, 0)
    except OSError:
        return _PLENTY  # Closed, so the write will fail at once.


def write_stderr(text: str, patience: float = _STDERR_PATIENCE_SEC) -> bool:
    """Straight to the descriptor, under no lock. False if it could not all be written.

    `patience` is how long to wait for room. A thread of the job's own gives 0.
    """
    data = f"{text}\n".encode(errors="backslashreplace")
    give_up = time.monotonic() + patience
    try:
        while data and is_standard(2):
            if (free := room(2)) >= min(len(data), 2048):
                data = data[os.write(2, data[:free]) :]
                give_up = time.monotonic() + patience
            elif time.monotonic() >= give_up:
                break
            else:
                native.sleep(0.01)
    except OSError:
        pass  # There is nowhere else to say so.
    return not data
