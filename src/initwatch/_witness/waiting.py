"""The witness's one wait: for the rank's line, the rank's death, a finished look, or the monitor."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from .._base.message_socket import MessageSocket
from .._base.native import Poller, socket_pair

if TYPE_CHECKING:
    from .._probes.exits import Parent
    from .monitor_client import MonitorClient

BOARD_TICK_SEC = 0.2  # Writing the board wakes nobody, so it is read this often.
_EVENTS, _DESCRIPTOR, _IN, _OUT = 15, 14, 1, 2  # ZeroMQ's numbers, so as not to import it without a monitor.


class Waiting:
    def __init__(self) -> None:
        self._alarm, self._bell = socket_pair()
        self._alarm.setblocking(False)
        self._bell.setblocking(False)

    def wake(self) -> None:
        """From any thread."""
        try:
            self._bell.send(b"!")
        except OSError:
            pass

    @staticmethod
    def _events(courier: MonitorClient) -> int:
        return int(courier.uplink.socket.getsockopt(_EVENTS))

    def can_send(self, courier: MonitorClient) -> bool:
        return bool(self._events(courier) & _OUT)

    def wait(
        self,
        timeout: float,
        line: MessageSocket | None,
        parent: Parent | None,
        courier: MonitorClient | None,
        unless: Callable[[], bool] = lambda: False,
    ) -> None:
        """`unless` is asked at each tick of the board, and ends the wait when it is true."""
        descriptors = [self._alarm.fileno()]
        if line is not None and not line.ended:
            descriptors.append(line.fileno())
        if parent is not None and parent.pidfd is not None:
            descriptors.append(parent.pidfd)
        if courier is not None:
            # Its descriptor signals only changes, so what is already there must be asked for first.
            events = self._events(courier)
            if events & _IN or (events & _OUT and courier.due() <= monotonic()):
                timeout = min(timeout, 0.001)
            descriptors.append(int(courier.uplink.socket.getsockopt(_DESCRIPTOR)))
        poller, until = Poller(descriptors), monotonic() + timeout
        # Kept to the bone: this is all that an idle rank's witness does, five times a second.
        while not (ready := poller.wait(min(timeout, BOARD_TICK_SEC))) and not unless():
            if (timeout := until - monotonic()) <= 0:
                return
        if self._alarm.fileno() in ready:
            self._alarm.recv(4096)

    def close(self) -> None:
        self._alarm.close()
        self._bell.close()
