"""Sees a process end, first-hand, and reads how it ended."""

from __future__ import annotations

import os
import signal
import struct
import sys
import time

from .._model.evidence import Exit
from . import procfs

if sys.platform == "linux":
    import fcntl

_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 8  # Linux 6.15: the status outlives the reaping.
_OOM_WINDOW_SEC = 10.0


class Parent:
    """The rank, as its witness process sees it. End-of-file proves nothing: a forked child holds the socket."""

    def __init__(self, pid: int, descriptor: int) -> None:
        self._pid = pid
        # The rank passes /dev/null where the kernel has no pidfd.
        self.pidfd = None if os.path.samestat(os.fstat(descriptor), os.stat(os.devnull)) else descriptor
        self._oom_kills = [procfs.oom_kills()] * 2
        self._counted_at = time.monotonic()
        self._told_to_end = False

    def has_ended(self) -> bool:
        if os.getppid() != self._pid:
            return True
        if time.monotonic() - self._counted_at > _OOM_WINDOW_SEC:
            self._oom_kills, self._counted_at = [self._oom_kills[1], procfs.oom_kills()], time.monotonic()
        return False

    def has_told_us_to_end(self) -> bool:
        """A job that ends its children may then wait for them. Anybody else's signal is meant for the job."""
        while info := signal.sigtimedwait((signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM), 0):
            self._told_to_end |= info.si_pid == self._pid
        return self._told_to_end

    def _wait_status(self) -> int | None:
        for _ in range(3):
            try:
                seen = procfs.stat(self._pid)
                if seen.state in "ZX":  # Until the launcher reaps it.
                    return seen.exit_code
            except OSError:
                pass
            try:
                info = fcntl.ioctl(self.pidfd or -1, _PIDFD_GET_INFO, struct.pack("Q56x", _INFO_EXIT))
            except (OSError, ValueError):
                return None
            known, status = struct.unpack("Q52xi", info)
            if known & _INFO_EXIT:
                return int(status)
            time.sleep(0.002)
        return None

    def exit(self) -> Exit:
        status = self._wait_status()
        if status is None:
            return Exit()
        end = exit_of(os.waitstatus_to_exitcode(status))
        end.oom = end.signal == "SIGKILL" and procfs.oom_kills() > self._oom_kills[0]
        return end


def exit_of(code: int) -> Exit:
    """From a status, or minus a signal, as in `Popen.returncode`."""
    if code >= 0:
        return Exit(status=code)
    return Exit(signal=next((known.name for known in signal.Signals if known == -code), f"signal {-code}"))
