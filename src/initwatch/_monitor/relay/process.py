"""Starts and ends a relay process."""

from __future__ import annotations

import os

from ..._base import child
from ..._base.descriptors import socket_pair
from ..._base.message_socket import MessageSocket
from ..._base.threads import wait_until
from .protocol import FromRelay, ToRelay

_REAP_SEC = 1.0


class RelayProcess:
    """`task` is its first message. `port` becomes its descriptor 4."""

    def __init__(self, task: ToRelay, port: int | None = None) -> None:
        ours, theirs = socket_pair()
        self.socket: MessageSocket[ToRelay, FromRelay] = MessageSocket(ours)
        descriptors = [theirs.fileno(), theirs.fileno() if port is None else port]
        try:
            path = os.pathsep.join(child.import_path())
            self._group = child.spawn(
                child.python_command(child.RELAY_MAIN), descriptors, INITWATCH_LIBRARIES=path
            )
        except BaseException:
            self.socket.close()
            raise
        finally:
            theirs.close()
        self.socket.send(task)
        # That process forks and exits at once. The relay is its child, in the same process group.
        wait_until(lambda: child.reap(self._group), _REAP_SEC)

    def end(self) -> None:
        self.socket.receive(0)
        if not self.socket.ended:  # The relay still holds its end, so the group's id has not been reused.
            child.kill_group(self._group)
        self.socket.close()
        # If this is a container's first process, it has adopted the orphaned relay and must reap it.
        wait_until(lambda: child.reap(-self._group), _REAP_SEC)
