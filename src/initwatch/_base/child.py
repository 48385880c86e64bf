"""Starts and reaps initwatch's own processes, the witness and the relay.

They must inherit nothing from the job: a descriptor could keep a file lock alive, a variable such as
LD_PRELOAD or RANK would change what they are, and the job's signals are not meant for them.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import os
import sys
from contextlib import suppress

from .descriptors import open_descriptors
from .streams import is_standard

if sys.platform == "linux":
    import fcntl
    import posix  # gevent replaces the spawn and the wait in `os`.

PROCESS_NAME = "initwatch"  # In /proc/PID/comm. Tells these processes from the job's own.
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
WITNESS_MAIN = os.path.join(_PACKAGE, "_witness", "__main__.py")
RELAY_MAIN = os.path.join(_PACKAGE, "_relay", "__main__.py")
_KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "LANG", "LC_ALL", "LC_CTYPE", "PYTHONUTF8",
                   "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")  # fmt: skip
_PIDFD_OPEN = 434  # The system call's number, on x86-64 and arm64 alike.


def can_start() -> bool:
    """In an embedded or frozen interpreter `sys.executable` is the host program, which must never be run."""
    name = os.path.basename(sys.executable or "").lower()
    is_python = name.startswith("python") and not getattr(sys, "frozen", False)
    return sys.platform == "linux" and is_python and os.path.isfile(WITNESS_MAIN)


def import_path() -> list[str]:
    """What a new process puts after the standard library in its `sys.path`.

    Installed packages come before the job's own folders, so that a `zmq.py` of the job's shadows nothing.
    """
    folders = [
        os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and entry not in ("", ".")
    ]
    folders.sort(key=lambda folder: not folder.endswith(("site-packages", "dist-packages")))
    return [os.path.dirname(_PACKAGE), *folders]


def spawn(main: str, descriptors: list[int], *, with_stderr: bool, **variables: str) -> int:
    """Runs the file `main` in a session of its own, with `descriptors` as 3 and up. Returns the pid.

    The process has every signal blocked from its first instruction, because a signal that is sent to the
    job's whole tree, such as SIGUSR1 for a checkpoint, would otherwise end it.
    """
    first_free, copies = 3 + len(descriptors), []
    try:
        for descriptor in descriptors:
            copies.append(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, first_free))
        silenced = (0, 1) if with_stderr and is_standard(2) else (0, 1, 2)
        actions: list[tuple[int | str, ...]] = [
            *((os.POSIX_SPAWN_DUP2, copy, number) for number, copy in enumerate(copies, 3)),
            *((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in silenced),
            *((os.POSIX_SPAWN_CLOSE, number) for number in open_descriptors() if number >= first_free),
        ]
        # -S skips sitecustomize and .pth files, and with them the hook that arms automatically.
        start = functools.partial(
            posix.posix_spawn,
            sys.executable,
            [sys.executable, "-S", "-s", main],
            {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ} | variables,
            file_actions=actions,
            setsigmask=_signal.valid_signals(),
        )
        try:
            return start(setsid=True)
        except NotImplementedError:  # Conda's Pythons are built for an old C library.
            return start(setpgroup=0)
    finally:
        for descriptor in copies:
            os.close(descriptor)


def finish_start(first_unused: int) -> None:
    """Called in the new process. It was given no descriptor from `first_unused` up."""
    # Without /proc, `spawn` could not list the job's descriptors to close them.
    os.closerange(first_unused, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
    os.chdir("/")  # So as not to keep the job's file system busy.
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(PROCESS_NAME)


def reap(pid: int) -> bool:
    """Whether that child has ended, or with a negative `pid`, one in that process group. Does not wait."""
    try:
        return posix.waitpid(pid, os.WNOHANG)[0] != 0
    except ChildProcessError:
        return True  # The job reaped it, or ignores SIGCHLD.


def kill_group(leader: int) -> None:
    """Ends a process that `spawn` started, with its children. The caller must know that it still exists."""
    with suppress(OSError):
        os.killpg(leader, _signal.SIGKILL)


def _own_pidfd() -> int:
    """A pidfd of this process, or /dev/null where the kernel has none."""
    with suppress(OSError, ImportError, AttributeError):
        if hasattr(os, "pidfd_open"):
            return os.pidfd_open(os.getpid())
        import ctypes

        if (descriptor := int(ctypes.CDLL(None).syscall(_PIDFD_OPEN, os.getpid(), 0))) >= 0:
            return descriptor
    return os.open(os.devnull, os.O_RDONLY)


class WitnessProcess:
    """It gets its socket as descriptor 3, the shared state as 4 and a pidfd of the rank as 5."""

    def __init__(self, socket_end: int, shared_file: int) -> None:
        # The rank opens the pidfd, so that its exit status can be read even if it dies on its next line.
        pidfd = _own_pidfd()
        try:
            self._pid = spawn(WITNESS_MAIN, [socket_end, shared_file, pidfd], with_stderr=True)
        finally:
            os.close(pidfd)
        self._reaped = False

    def has_ended(self) -> bool:
        """Reaps it if so."""
        self._reaped = self._reaped or reap(self._pid)
        return self._reaped

    def is_stopped(self) -> bool:
        options = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        try:
            return not self.has_ended() and os.waitid(os.P_PID, self._pid, options) is not None
        except OSError:
            return False

    def kill(self) -> None:
        """Ends the witness and its py-spy. Once it is reaped, its pid may be another process's."""
        if not self.has_ended():
            kill_group(self._pid)
