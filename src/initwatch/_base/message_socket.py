"""The socket pair to a witness or a relay: whole messages, and never an unbounded wait.

Both ends run one interpreter and trust each other, so `marshal` serves, and costs no import.
"""

from __future__ import annotations

import marshal
import os
import socket
import time

from . import native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_MOST_UNSENT = 1 << 20


def identity(descriptor: int) -> tuple[int, int] | None:
    """Tells our descriptor from one of the job's that took its number after a close-everything."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class MessageSocket:
    """Any thread may send. One thread receives and closes."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._socket = end
        self._identity = identity(end.fileno())
        self._unread = bytearray()
        self._unsent = bytearray()
        self._sending = native.RLock()
        self.ended = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def is_ours(self) -> bool:
        return self.fileno() >= 0 and identity(self.fileno()) == self._identity

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, kind: str, body: Any = None, *, patience: float = 0.0) -> None:
        """What does not fit now goes out during later calls. Past a bound, messages are dropped."""
        data = marshal.dumps((kind, body))
        with self._sending:
            if len(self._unsent) < _MOST_UNSENT:
                self._unsent += len(data).to_bytes(4, "big") + data
        give_up = time.monotonic() + patience
        while self._push() and (left := give_up - time.monotonic()) > 0:
            native.Poller([], self.fileno()).wait(left)

    def _push(self) -> bool:
        with self._sending:
            try:
                if self._unsent and self.is_ours():
                    del self._unsent[: self._socket.send(self._unsent, _NO_SIGPIPE)]
                    return bool(self._unsent)
            except BlockingIOError:
                return True
            except OSError:
                self._unsent.clear()
            return False

    def receive(self, timeout: float) -> list[tuple[str, Any]]:
        """The messages that have come, waiting up to `timeout` for a sign of one."""
        descriptor = self.fileno()
        blocked = self._push()
        if not self.ended and native.Poller([descriptor], descriptor if blocked else None).wait(timeout):
            try:
                while data := self.is_ours() and self._socket.recv(1 << 16):
                    self._unread += data
                self.ended = True
            except BlockingIOError:
                pass
            except OSError:
                self.ended = True
        messages = []
        while len(self._unread) >= (end := 4 + int.from_bytes(self._unread[:4], "big")):
            messages.append(marshal.loads(self._unread[4:end]))
            del self._unread[:end]
        return messages

    def hang_up(self) -> None:
        """Ends the line at both ends, although a forked child may hold a copy, and wakes the receiver."""
        try:
            if self.is_ours():
                self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass

    def close(self) -> None:
        with self._sending:
            self.drop()

    def drop(self) -> None:
        """Closes this process's copy, taking no lock: for a forked child."""
        self.ended = True
        if self.is_ours():
            self._socket.close()
        else:
            self._socket.detach()
