"""The monitor's hold on its relay: starts it, talks to it, and replaces it when it dies or falls silent."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from time import monotonic

from .._base import child, native
from .._base.message_socket import MessageSocket
from .._base.safe_log import SafeLog
from .._base.threads import OwnThread, wait_for_end
from .port import Port
from .process import RelayProcess

if sys.platform != "win32":
    import resource

Reply = tuple[list[bytes], bytes]  # The peers, and the message for each of them.

_LATE_SEC = 1.0  # It sends twice a second.
_STUCK_SEC, _SLOW_START_SEC = 10.0, 120.0
_FIRST_START_SEC, _SEND_SEC, _CLOSE_SEC = 10.0, 5.0, 1.0
_MOST_FAILED_STARTS = 6
_SPARE_DESCRIPTORS = 48


class Unavailable(OSError):
    """No relay can run. Its text says why."""


def check_descriptors(world_size: int) -> None:
    """Each rank's connection costs the relay one. A relay process raises its own limit; a thread may not."""
    if sys.platform == "win32":
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit, flag = (hard, "-Hn") if child.can_start() else (soft, "-n")
    needed = world_size + world_size // 16 + _SPARE_DESCRIPTORS
    if limit != resource.RLIM_INFINITY and needed > limit:
        raise ValueError(
            f"a monitor for world_size={world_size} needs {needed} file descriptors and may open {limit}: "
            f"raise `ulimit {flag}`, or run it apart with `initwatch monitor`"
        )


@contextlib.contextmanager
def closing_on_error(relay: Relay | None) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if relay is not None:
            relay.close()
        raise


class _RelayThread:
    def __init__(self, port: Port, token: str) -> None:
        try:
            server = import_module(".server", __package__)
        except ImportError as error:
            raise Unavailable(str(error)) from None
        with child.LowDescriptorsFilled():
            ours, theirs = native.socket_pair()
        self.line, far, copy = MessageSocket(ours), MessageSocket(theirs), port.copy()

        def run() -> None:
            try:
                server.serve(far, copy, token)
            finally:
                far.close()

        self._thread = OwnThread("relay", run)
        try:
            self._thread.start()
        except RuntimeError:
            self.line.close()
            far.close()
            os.close(copy)
            raise Unavailable("no thread can start") from None

    def end(self) -> None:
        self.line.hang_up()
        wait_for_end(self._thread, _SEND_SEC)
        self.line.close()


class Relay:
    """For one thread at a time. Raises OSError if the port cannot be had, or no relay can start."""

    def __init__(self, listen: str | None, token: str, voice: SafeLog) -> None:
        self.port = Port(listen)
        self.is_full = False  # It has no descriptor for another connection.
        self.lost_for_good = ""  # Why, once no further relay will be tried.
        self._token, self._voice = token, voice
        self._as_process = child.can_start()
        self._running: RelayProcess | _RelayThread | None = None
        self._has_spoken = False
        self._silent_sec = 0.0  # Of time in which this process ran.
        self._fault = ""
        self._failed_starts = 0
        self._start_at = 0.0
        self._ranks = 0
        self._early: list[tuple[bytes, bytes]] = []
        with closing_on_error(self):
            self._await_first_start()

    def _await_first_start(self) -> None:
        give_up = monotonic() + _FIRST_START_SEC
        while not self._has_spoken and monotonic() < give_up:
            self._early += self._receive(0.1)
            if self._failed_starts:
                raise Unavailable(self._fault)

    @property
    def is_late(self) -> bool:
        """So the ranks' silence is no fault of theirs."""
        return not self._has_spoken or self._silent_sec > _LATE_SEC

    def _start(self) -> None:
        self._has_spoken, self._silent_sec, self._ranks, self._fault = False, 0.0, 0, ""
        if self._as_process:
            try:
                self._running = RelayProcess("serve", (self._token, os.getpid()), self.port.fileno())
                return
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EACCES, errno.ENOEXEC, errno.EPERM):
                    raise  # What has run out would be lacking for libzmq too, and it would abort.
                self._as_process = False
        self._running = _RelayThread(self.port, self._token)

    def _lose(self, why: str) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.end()
        self._fault = self._fault or why
        if self._has_spoken:
            self._voice.fault("the monitor lost its relay, and starts another", self._fault)
        self._failed_starts = 0 if self._has_spoken else self._failed_starts + 1
        self._has_spoken = self.is_full = False
        self._start_at = monotonic() + 0.1 * 2**self._failed_starts
        if not self.port.is_ours():
            self.lost_for_good = "this program has closed the monitor's descriptors"
        elif self._failed_starts >= _MOST_FAILED_STARTS:
            self.lost_for_good = self._fault

    def receive(self, timeout: float) -> list[tuple[bytes, bytes]]:
        """Each message with its peer, after waiting up to `timeout` for one."""
        early, self._early = self._early, []
        return early or self._receive(timeout)

    def _receive(self, timeout: float) -> list[tuple[bytes, bytes]]:
        began, received = monotonic(), []
        if self._running is None and not self.lost_for_good and began >= self._start_at:
            try:
                self._start()
            except OSError as error:
                self._lose(f"no relay can start: {error.strerror or error}")
                return []
        if self._running is None:
            native.sleep(timeout)
            return []
        line = self._running.line
        if self.is_full:
            native.Poller([line.fileno(), self.port.fileno()]).wait(timeout)
            self.port.turn_away()
            native.sleep(0.002)  # In case this process has no descriptor either.
        messages = line.receive(0 if self.is_full else timeout)
        self._silent_sec = 0.0 if messages else self._silent_sec + min(monotonic() - began, 2 * timeout)
        for kind, body in messages:
            if kind == "batch":
                self._has_spoken, self.is_full = True, body[1]
                received += body[0]
            elif kind == "fault":
                self._fault = body
            elif kind == "cannot_import":  # This process may find its libraries in a way of its own.
                self._running.end()
                self._running, self._as_process = None, False
                return []
        if line.ended:
            self._lose("its process ended")
        elif self._silent_sec > (_STUCK_SEC if self._has_spoken else _SLOW_START_SEC):
            self._lose("it did not answer")
        return received

    def send(self, replies: list[Reply], ranks: int) -> None:
        """`ranks` sets how fast the relay reads. Replies are dropped while there is no relay."""
        if self._running is not None and self._has_spoken and (replies or ranks != self._ranks):
            self._ranks = ranks
            self._running.line.send("replies", (ranks, replies), patience=0 if self.is_late else _SEND_SEC)

    def close(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.line.send("close")
            give_up = monotonic() + _CLOSE_SEC
            while self._has_spoken and not running.line.ended and (left := give_up - monotonic()) > 0:
                running.line.receive(left)
            running.end()
        self.port.close()
