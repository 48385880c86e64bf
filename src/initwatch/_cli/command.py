"""Runs the user's command as if initwatch were not in between: same terminal, signals and exit status.

The command stays in this process group, so it gets first-hand what the terminal or a killpg() sends.
Passing those on too would turn one Ctrl-C into two. A bystander process in the group tells them apart:
a signal that it got as well went to everybody. It is a child of this process, so that the same holds
for a signal sent to each process of the tree.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import select
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# All but those that cannot be caught, and those that this process can bring on itself.
_PASSED = signal.valid_signals() - {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
}
_ANSWER_SEC = 2.0
# It has the signals blocked, is asked whether one is pending, and drops those that nobody asks about.
# Its command line holds nothing that `pkill -f initwatch` would match.
_BYSTANDER = """import os, select, time, _signal as s
wait = getattr(s, "sigtimedwait", lambda numbers, _: s.sigwait(numbers))
def take(number): return number in s.sigpending() and bool(wait([number], 0))
stale = set()
while True:
    if select.select([0], [], [], 1)[0]:
        serial, number = os.read(0, 2) or os._exit(0)
        stale.discard(number)
        os.write(1, bytes([serial, take(number) or time.sleep(0.02) or take(number)]))
    else:
        stale = {number for number in s.sigpending() if not (number in stale and take(number))}"""


def _inherited_descriptors() -> list[int]:
    found = []
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                found += [descriptor] * os.get_inheritable(descriptor)
    return found


def _next_signal() -> tuple[int, int]:
    """Its number, and its sender where the system tells that."""
    wanted = {*_PASSED, signal.SIGCHLD}
    if not hasattr(signal, "sigwaitinfo"):
        return signal.sigwait(wanted), 0
    info = signal.sigwaitinfo(wanted)
    return info.si_signo, info.si_pid


class _Bystander:
    def __init__(self, inherited: list[int]) -> None:
        self._serial = 0
        ear, self._questions = os.pipe()
        self._answers, mouth = os.pipe()
        actions: list[tuple[int | str, ...]] = [
            (os.POSIX_SPAWN_DUP2, ear, 0),
            (os.POSIX_SPAWN_DUP2, mouth, 1),
            *((os.POSIX_SPAWN_CLOSE, each) for each in inherited if each > 1),
        ]
        python = os.path.realpath(sys.executable)
        environ = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
        try:
            os.posix_spawn(python, [python, "-sSc", _BYSTANDER], environ, file_actions=actions)
        finally:
            os.close(ear)
            os.close(mouth)

    def got(self, number: int) -> bool:
        self._serial = (self._serial + 1) % 256
        with contextlib.suppress(OSError):
            os.write(self._questions, bytes([self._serial, number]))
            while select.select([self._answers], [], [], _ANSWER_SEC)[0] and (
                answer := os.read(self._answers, 2)
            ):
                if answer[0] == self._serial:
                    return bool(answer[1])
        return False


class Command:
    """Make it before any thread starts: threads must inherit its signal mask."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = list(argv)
        self._inherited = _inherited_descriptors()
        while (null := os.open(os.devnull, os.O_RDWR)) < 3:
            pass  # A closed stream's number must not go to a socket. The command still finds it closed.
        self._null = null
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Were it ignored, the exit status would be lost.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED, signal.SIGCHLD})
        self._bystander: _Bystander | None = None
        self._pid = 0
        self._early: set[int] = set()  # Signals from before the command was there to get them.

    def start(self, environ: Mapping[str, str]) -> None:
        def spawn(argv: list[str]) -> int:
            restored = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these for itself.
            return os.posix_spawnp(argv[0], argv, environ, setsigmask=self._mask, setsigdef=restored)

        self._early = set(signal.sigpending())
        try:
            self._pid = spawn(self._argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            self._pid = spawn(["/bin/sh", "-c", 'exec "$@"', "sh", *self._argv])  # A script with no #! line.
        with contextlib.suppress(OSError):  # Every signal is then passed on.
            self._bystander = _Bystander(self._inherited)  # Second, so that the command is the first child.
        # When the command closes a pipe or lets go of a lock, that must not stay open here.
        for descriptor in self._inherited:
            if descriptor < 2:
                os.dup2(self._null, descriptor, inheritable=False)
            elif descriptor > 2:
                os.close(descriptor)

    def wait(self, told_to_end: Callable[[bool], None]) -> int:
        """Passes signals on until the command ends. Returns its status, or minus the signal that ended it.

        `told_to_end` is given whether the signal came from the command itself.
        """
        told_to_stop = is_stopped = False
        while True:
            number, sender = _next_signal()
            if number in _ENDING and signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                told_to_end(sender == self._pid)
            if number != signal.SIGCHLD:
                self._pass_on(number)
                told_to_stop = number in _STOPPING or (told_to_stop and number != signal.SIGCONT)
            # Any child, because as a container's first process this one inherits the orphans.
            while (news := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                if news[0] == self._pid:
                    if os.WIFEXITED(news[1]) or os.WIFSIGNALED(news[1]):
                        return os.waitstatus_to_exitcode(news[1])
                    is_stopped = os.WIFSTOPPED(news[1])
            # The shell waits for this process to stop. A command that was stopped alone stays watched.
            if told_to_stop and is_stopped and signal.SIGCONT not in signal.sigpending():
                signal.raise_signal(signal.SIGSTOP)
                told_to_stop = False

    def _pass_on(self, number: int) -> None:
        went_to_all = (
            self._bystander is not None and self._bystander.got(number) and number not in self._early
        )
        self._early.discard(number)
        with contextlib.suppress(OSError):
            # One SIGCONT too many does no harm, and one too few would.
            if not went_to_all or number == signal.SIGCONT or os.getpgid(self._pid) != os.getpgrp():
                os.kill(self._pid, number)


def end_as(status: int) -> int:
    """Ends this process by the signal that ended the command. Otherwise returns the exit status."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The command's core is the one to keep.
    with contextlib.suppress(OSError, ValueError):
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    return 128 - status
