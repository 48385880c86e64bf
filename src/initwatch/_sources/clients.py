"""What a server's TCP connections show of its requests. Pure.

A saturated server is at the same line at every look, like a stuck one. But its clients get answers.
"""

from __future__ import annotations

from collections.abc import Mapping

from .system.sockets import Socket


def _port(connection: Socket) -> str:
    return connection.local.rpartition(":")[2]


class Clients:
    def __init__(self) -> None:
        self.accepted: dict[str, Socket] = {}  # By `socket:[inode]`.
        self.listens = False
        self._from_startup: set[str] = set()
        self._answered_ports: set[str] = set()  # Since the look before.

    def look(self, sockets: Mapping[str, Socket]) -> None:
        before, ports = self.accepted, {_port(each) for each in sockets.values() if each.listening}
        self.listens = bool(ports)
        self.accepted = {
            name: each for name, each in sockets.items() if _port(each) in ports and not each.listening
        }
        self._answered_ports = {
            _port(each)
            for name, each in before.items()
            if name not in self.accepted or self.accepted[name].sent > each.sent
        }

    def longest_wait_while_answering(self) -> float | None:
        """How long the oldest request has waited, on the ports that have just given an answer. None if none has.

        Other ports may be a library's, such as gloo's, where the last word is often the peer's.
        """
        answering = (
            each
            for each in self.accepted.values()
            if _port(each) in self._answered_ports and not each.is_tied
        )
        return (
            max((each.unanswered_sec or 0.0 for each in answering), default=0.0)
            if self._answered_ports
            else None
        )

    def note_startup(self) -> None:
        """The present connections may be a library's, since the process has not been seen to serve before."""
        self._from_startup = set(self.accepted)

    def longest_wait_under(self, limit_sec: float) -> float | None:
        waits = (
            each.unanswered_sec for name, each in self.accepted.items() if name not in self._from_startup
        )
        return max((wait for wait in waits if wait is not None and wait <= limit_sec), default=None)
