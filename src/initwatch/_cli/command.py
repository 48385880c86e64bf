"""Runs the user's command as if initwatch were not in between: same terminal, signals and exit status.

The command stays in our process group, so it directly gets the signals that the terminal or a killpg() sends.
Passing those on as well would turn one Ctrl-C into two, but a signal sent to us alone must be passed on. To
tell the two apart we keep an idle child in the group, the bystander: if it got the signal too, then so did the
command. As it is our child, this also works for a signal that is sent to each process of the tree.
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
# The signals to pass on: all but those that cannot be caught, and those that this process can cause itself.
_PASSED = signal.valid_signals() - {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
}
_ANSWER_SEC = 2.0
# The bystander's program. It inherits our blocked signals, so those that it is sent stay pending. It reads a
# serial and a signal number, and answers whether that signal was pending, or became so within 20 ms. It drops
# a signal that nobody has asked about for a second or two, since that one was sent to it alone.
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
                if os.get_inheritable(descriptor):
                    found.append(descriptor)
    return found


def _next_signal() -> tuple[int, int]:
    """Waits for a signal. Returns its number and its sender's pid, which is 0 where the system does not say."""
    wanted = {*_PASSED, signal.SIGCHLD}
    if not hasattr(signal, "sigwaitinfo"):
        return signal.sigwait(wanted), 0
    info = signal.sigwaitinfo(wanted)
    return info.si_signo, info.si_pid


class _Bystander:
    def __init__(self, inherited: list[int]) -> None:
        self._serial = 0
        child_stdin, self._questions = os.pipe()
        self._answers, child_stdout = os.pipe()
        actions: list[tuple[int | str, ...]] = [
            (os.POSIX_SPAWN_DUP2, child_stdin, 0),
            (os.POSIX_SPAWN_DUP2, child_stdout, 1),
            *((os.POSIX_SPAWN_CLOSE, descriptor) for descriptor in inherited if descriptor > 1),
        ]
        python = os.path.realpath(sys.executable)
        environ = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
        try:
            os.posix_spawn(python, [python, "-sSc", _BYSTANDER], environ, file_actions=actions)
        finally:
            os.close(child_stdin)
            os.close(child_stdout)

    def got(self, number: int) -> bool:
        """Whether the bystander was sent this signal too. The serial lets us skip a late, earlier answer."""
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
    """Create it before any thread starts: it blocks signals, and every thread must inherit that mask."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = list(argv)
        self._inherited = _inherited_descriptors()
        # Fill any of descriptors 0 to 2 that is closed, or one of our sockets would take its number. These
        # close on exec, so the command still finds the stream closed.
        while (null := os.open(os.devnull, os.O_RDWR)) < 3:
            pass
        self._null = null
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Were it ignored, the exit status would be lost.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED, signal.SIGCHLD})
        self._bystander: _Bystander | None = None
        self.pid = 0
        self._sent_before_start: set[int] = set()  # The command cannot have got these, so they are passed on.

    def start(self, environ: Mapping[str, str]) -> None:
        def spawn(argv: list[str]) -> int:
            restored = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these for itself.
            return os.posix_spawnp(argv[0], argv, environ, setsigmask=self._mask, setsigdef=restored)

        self._sent_before_start = set(signal.sigpending())
        try:
            self.pid = spawn(self._argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            self.pid = spawn(["/bin/sh", "-c", 'exec "$@"', "sh", *self._argv])  # A script with no #! line.
        with contextlib.suppress(OSError):  # Without a bystander, every signal is passed on.
            self._bystander = _Bystander(self._inherited)  # After the command, which needs a pid more.
        # Drop our copies of what the command inherited. Otherwise a pipe that it closes would stay open, and
        # a lock that it releases would stay held. Only stderr is kept, for our own lines.
        for descriptor in self._inherited:
            if descriptor < 2:
                os.dup2(self._null, descriptor, inheritable=False)
            elif descriptor > 2:
                os.close(descriptor)

    def wait(
        self,
        on_ending_signal: Callable[[bool], None],
        after_ending_signal: Callable[[], None],
        on_child_end: Callable[[int], None],
    ) -> int:
        """Passes signals on until the command ends. Returns its status, or minus the signal that ended it.

        `on_ending_signal` is called for a signal that asks the job to end, with whether the command sent it.
        It must not block. `after_ending_signal` follows once that signal has been passed on.
        `on_child_end` is called with the pid of any other child that has ended.
        """
        told_to_stop = is_stopped = False
        while True:
            number, sender = _next_signal()
            is_ending = number in _ENDING and signal.getsignal(number) != signal.SIG_IGN  # nohup ignores one.
            if is_ending:
                on_ending_signal(sender == self.pid)
            if number != signal.SIGCHLD:
                self._pass_on(number)
                told_to_stop = number in _STOPPING or (told_to_stop and number != signal.SIGCONT)
            if is_ending:
                after_ending_signal()
            # Any child, because as a container's first process this one inherits the orphans.
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                has_ended = os.WIFEXITED(child[1]) or os.WIFSIGNALED(child[1])
                if child[0] == self.pid:
                    if has_ended:
                        return os.waitstatus_to_exitcode(child[1])
                    is_stopped = os.WIFSTOPPED(child[1])
                elif has_ended:
                    on_child_end(child[0])
            # After Ctrl-Z the shell waits for us to stop too. If only the command was stopped, we keep watching.
            if told_to_stop and is_stopped and signal.SIGCONT not in signal.sigpending():
                signal.raise_signal(signal.SIGSTOP)
                told_to_stop = False

    def _pass_on(self, number: int) -> None:
        went_to_all = self._bystander is not None and self._bystander.got(number)
        went_to_all &= number not in self._sent_before_start
        self._sent_before_start.discard(number)
        with contextlib.suppress(OSError):
            # SIGCONT is always passed on, since a second does no harm. So is every signal once the command has
            # left our group.
            if not went_to_all or number == signal.SIGCONT or os.getpgid(self.pid) != os.getpgrp():
                os.kill(self.pid, number)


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
