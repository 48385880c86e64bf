"""Starts and reaps initwatch's own processes, which must inherit nothing of the job's."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import os
import sys

from .streams import is_standard, open_descriptors

if sys.platform == "linux":
    import fcntl
    import posix  # gevent replaces the spawn and the wait in `os`.

_KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "LANG", "LC_ALL", "LC_CTYPE", "PYTHONUTF8",
                   "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")  # fmt: skip
PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_MAIN = os.path.join(PACKAGE, "_witness", "__main__.py")
_SIGKILL = 9
_PIDFD_OPEN = 434  # On x86-64 and arm64 alike.


def can_start() -> bool:
    """In an embedded or frozen interpreter `sys.executable` is the host program: never run that."""
    name = os.path.basename(sys.executable or "").lower()
    return (
        sys.platform == "linux"
        and name.startswith("python")
        and not getattr(sys, "frozen", False)
        and os.path.isfile(_MAIN)
    )


def import_path() -> list[str]:
    """Where such a process finds its libraries: installed ones before the job's own folders."""
    folders = [
        os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and entry not in ("", ".")
    ]
    folders.sort(key=lambda folder: not folder.endswith(("site-packages", "dist-packages")))
    return folders


class LowDescriptorsFilled:
    """While stdin, stdout or stderr is closed, a new descriptor would take its number and the job's output."""

    def __enter__(self) -> None:
        self._plugs: list[int] = []
        while (descriptor := os.open(os.devnull, os.O_RDONLY)) < 3:
            self._plugs.append(descriptor)
        os.close(descriptor)

    def __exit__(self, *_: object) -> None:
        for descriptor in self._plugs:
            os.close(descriptor)


def spawn(main: str, descriptors: list[int], *, with_stderr: bool, **variables: str) -> int:
    """Runs the file `main` in a session of its own, with `descriptors` as 3 and up. Returns the pid.

    It has every signal blocked from its first instruction: what is sent to the job's whole tree, such as
    SIGUSR1 for a checkpoint, is not meant for it.
    """
    first_free, copies = 3 + len(descriptors), []
    try:
        for descriptor in descriptors:
            copies.append(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, first_free))
        silent = (0, 1) if with_stderr and is_standard(2) else (0, 1, 2)
        actions: list[tuple[int | str, ...]] = [
            *((os.POSIX_SPAWN_DUP2, copy, number) for number, copy in enumerate(copies, 3)),
            *((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in silent),
            # Without /proc it closes them itself, a moment later.
            *((os.POSIX_SPAWN_CLOSE, each) for each in open_descriptors() if each >= first_free),
        ]
        # -S: no sitecustomize and no .pth file, so no auto-arm hook either.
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


def _own_pidfd() -> int:
    """Opened here, so that the exit status can be read even if the rank dies on its next line."""
    try:
        if hasattr(os, "pidfd_open"):
            return os.pidfd_open(os.getpid())
        import ctypes

        if (descriptor := int(ctypes.CDLL(None).syscall(_PIDFD_OPEN, os.getpid(), 0))) >= 0:
            return descriptor
    except (OSError, ImportError, AttributeError):
        pass
    return os.open(os.devnull, os.O_RDONLY)


class Child:
    """The witness gets its socket as descriptor 3, the board as 4 and a pidfd of the rank as 5."""

    def __init__(self, socket_end: int, board: int) -> None:
        pidfd = _own_pidfd()
        try:
            self.pid = spawn(_MAIN, [socket_end, board, pidfd], with_stderr=True)
        finally:
            os.close(pidfd)
        self._reaped = False

    def gone(self) -> bool:
        """Reaps it if it has ended."""
        if not self._reaped:
            try:
                self._reaped = posix.waitpid(self.pid, os.WNOHANG)[0] != 0
            except ChildProcessError:
                self._reaped = True  # The job reaped it, or ignores SIGCHLD.
        return self._reaped

    def is_stopped(self) -> bool:
        try:
            return (
                not self.gone()
                and os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
            )
        except OSError:
            return False

    def end(self) -> None:
        """Ends the witness and its py-spy: its own process group, and only while it is our unreaped child."""
        if not self.gone():
            try:
                os.killpg(self.pid, _SIGKILL)
            except OSError:
                pass
