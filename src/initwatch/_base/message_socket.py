"""One end of the socket pair to a witness or a relay. It carries whole messages, and no wait is unbounded.

A message is a tuple that begins with a tag. `_inprocess.protocol` and `_monitor.relay.protocol` list them, and
`MessageSocket[Sent, Received]` lets mypy check both ends. On the socket, a message is its length in four
bytes and then its `marshal` form. That is safe because both ends run the same interpreter and trust each
other, and `marshal` costs no import.
"""

from __future__ import annotations

import marshal
import socket
import time

from . import native
from .descriptors import OwnSocket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Generic, TypeVar

    Sent = TypeVar("Sent", bound=tuple[Any, ...])
    Received = TypeVar("Received")
else:  # The base class `Generic[Sent, Received]` must evaluate to something without `typing`.
    Sent = Received = None
    Generic = {(Sent, Received): object}

_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_MOST_UNSENT = 1 << 20


class MessageSocket(OwnSocket, Generic[Sent, Received]):
    """Any thread may send. One thread receives and closes."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        self._unread = bytearray()
        self._unsent = bytearray()  # Under `_sending`.
        self._sending = native.RLock()
        self.ended = False  # Nothing more will arrive.

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Sent, *, timeout: float = 0.0) -> None:
        """What does not fit within `timeout` goes out during later calls. Past 1 MB, messages are dropped."""
        data = marshal.dumps(message)
        with self._sending:
            if len(self._unsent) < _MOST_UNSENT:
                self._unsent += len(data).to_bytes(4, "big") + data
        give_up = time.monotonic() + timeout
        while self._push() and (left := give_up - time.monotonic()) > 0:
            native.Selector([], self.fileno()).wait(left)

    def _push(self) -> bool:
        """Sends what fits. Returns whether more is waiting for room."""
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

    def receive(self, timeout: float) -> list[Received]:
        """The whole messages that have arrived, after waiting up to `timeout` for any bytes."""
        descriptor = self.fileno()
        blocked = self._push()
        if not self.ended and native.Selector([descriptor], descriptor if blocked else None).wait(timeout):
            try:
                while data := self.is_ours() and self._socket.recv(1 << 16):
                    self._unread += data
                self.ended = True
            except OSError as error:
                self.ended |= not isinstance(error, BlockingIOError)
        messages = []
        while len(self._unread) >= (end := 4 + int.from_bytes(self._unread[:4], "big")):
            messages.append(marshal.loads(self._unread[4:end]))
            del self._unread[:end]
        return messages

    def close(self) -> None:
        with self._sending:
            self.ended = True
            self.drop()
