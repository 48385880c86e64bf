"""Notices that a process has ended, and reads its exit status."""

from __future__ import annotations

import os
import signal
import struct
import sys
import time
from contextlib import suppress

from ..._base.native import Selector
from ..._model.evidence import Exit
from . import procfs

if sys.platform == "linux":
    import fcntl

_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 8  # From Linux 6.15, a pidfd keeps the status after reaping.
_OOM_WINDOW_SEC = 10.0


class RankProcess:
    """A rank, as seen by the witness process.

    The rank's socket cannot show its death, because a child that the rank forked keeps the socket open.
    """

    def __init__(self, pid: int, descriptor: int) -> None:
        self._pid = pid
        # The rank passes /dev/null where the kernel has no pidfd.
        self.pidfd = None if os.path.samestat(os.fstat(descriptor), os.stat(os.devnull)) else descriptor
        # The host's count of OOM kills at the last two readings. A SIGKILL is put down to the OOM killer if the
        # count has risen since the older one.
        self._oom_kills = [procfs.oom_kills()] * 2
        self._counted_at = time.monotonic()
        self._told_to_end = False
        # Without a pidfd, this tells the rank from a later owner of its pid.
        self._started: float | None = None

    def has_ended(self) -> bool:
        if self._is_gone_from_proc() if self.pidfd is None else Selector([self.pidfd]).wait(0):
            return True
        if time.monotonic() - self._counted_at > _OOM_WINDOW_SEC:
            self._oom_kills, self._counted_at = [self._oom_kills[1], procfs.oom_kills()], time.monotonic()
        return False

    def _is_gone_from_proc(self) -> bool:
        with suppress(OSError):
            started = procfs.stat(self._pid).started
            self._started = self._started or started
            if started != self._started:
                return True
        return not procfs.is_alive(self._pid)

    @property
    def is_our_parent(self) -> bool:
        """A rank that is pid 1 or a subreaper adopts a witness that it starts."""
        return os.getppid() == self._pid

    def has_told_us_to_end(self) -> bool:
        """Whether the rank has signalled the witness to end. Ask only if it `is_our_parent`.

        A job that ends its children may then wait for them, so the witness must obey. A signal from any other
        process is meant for the job, and is ignored.
        """
        while info := signal.sigtimedwait((signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM), 0):
            self._told_to_end |= info.si_pid == self._pid
        return self._told_to_end

    def _wait_status(self) -> int | None:
        """From /proc before the launcher reaps the rank, or from the pidfd after. In between, neither has it."""
        for _ in range(3):
            if (status := _zombie_status(self._pid)) is not None:
                return status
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
        end = _exit_of_status(self._wait_status())
        end.oom = end.signal == "SIGKILL" and procfs.oom_kills() > self._oom_kills[0]
        return end


def _zombie_status(pid: int) -> int | None:
    """The wait status of a process that has ended. /proc shows it only until the parent reaps the process."""
    try:
        stat = procfs.stat(pid)
    except OSError:
        return None
    return stat.exit_code if stat.state in "ZX" else None


def exit_of_zombie(pid: int) -> Exit:
    """An empty Exit if the process is alive, or has been reaped."""
    return _exit_of_status(_zombie_status(pid))


def _exit_of_status(status: int | None) -> Exit:
    return Exit() if status is None else exit_of(os.waitstatus_to_exitcode(status))


def exit_of(code: int) -> Exit:
    """`code` is an exit status, or a negated signal number, as in `Popen.returncode`."""
    if code >= 0:
        return Exit(status=code)
    return Exit(signal=next((known.name for known in signal.Signals if known == -code), f"signal {-code}"))
