"""The witness's one wait: for a message from the rank or the monitor, the rank's death, or a new sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from .._base.native import Lock, Selector, socket_pair

if TYPE_CHECKING:
    from .monitor_client import MonitorClient

STATE_TICK_SEC = 0.2  # Writing the shared state wakes nobody, so the witness reads it this often.


class InputWait:
    def __init__(self) -> None:
        self._wake_reader, self._wake_writer = socket_pair()
        self._closing = Lock()  # Or `wake` could write to another rank's socket, which has taken the number.
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)

    def wake(self) -> None:
        """Ends the present wait, or the next. Any thread may call it."""
        with self._closing, suppress(OSError):
            self._wake_writer.send(b"!")

    def wait(
        self,
        timeout: float,
        client: MonitorClient | None = None,
        descriptors: Sequence[int] = (),
        until: Callable[[], bool] | None = None,
    ) -> None:
        """Returns early if `client` has work or a descriptor is readable. `until`, if given, is asked at each tick."""
        watched = [self._wake_reader.fileno(), *descriptors]
        if client is not None:
            # ZeroMQ's descriptor signals only changes, so first ask what is already waiting.
            if client.has_work():
                timeout = min(timeout, 0.001)
            watched.append(client.fileno())
        selector, give_up = Selector(watched), monotonic() + timeout
        # This loop is all that an idle witness does, five times a second. Keep it cheap.
        while not (ready := selector.wait(min(timeout, STATE_TICK_SEC) if until else timeout)):
            if until is None or until():
                return
            if (timeout := give_up - monotonic()) <= 0:
                return
        if self._wake_reader.fileno() in ready:
            self._wake_reader.recv(4096)

    def close(self) -> None:
        self._wake_reader.close()
        with self._closing:
            self._wake_writer.close()
