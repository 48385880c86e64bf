"""Sends a rank's snapshots to the monitor.

Each snapshot has a serial number, and the monitor answers it with a receipt. Snapshots go out as a
heartbeat, and sooner when something changes. Most may be lost without harm, since the next replaces them.
Two things must arrive, and are sent until there is a receipt: the rank's outcome, and its finished phases.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

import zmq

from .._base.settings import DEFAULT_PERIOD, look_interval
from .._channel import messages
from .._channel.keys import derive
from .._channel.messages import Goodbye, Receipt, Sighting
from .._channel.sockets import SharedContext, Uplink
from .._model.evidence import Snapshot, Span

_RESEND_SEC = 0.25
_MOST_SPANS = 768
_HOST_CONTEXT = SharedContext()


class MonitorClient:
    def __init__(
        self, address: str, token: str, session: str, period: float, now: float, *, shared: bool = False
    ) -> None:
        """`shared` is for a witness process. Inside a rank, a fork would leave the context without its threads."""
        self._period = period or DEFAULT_PERIOD
        self.heartbeat = look_interval(self._period)
        self.address, self._session = address, session
        self.report_dir = ""
        timeout, context = max(6 * self.heartbeat, 3.0), _HOST_CONTEXT if shared else None
        self._uplink = Uplink(address, derive(token), timeout=timeout, context=context)
        self.started = now
        self.heard: float | None = None  # When the latest receipt came.
        self.receipt = Receipt()
        self.spans: list[Span] = []  # Finished phases without a receipt.
        self._spans_sent: tuple[int, tuple[Span, ...]] = (0, ())  # The last serial, and the spans in it.
        self._serial = 0
        self._sent_at = -float("inf")
        self._awaited: int | None = 1  # A receipt for this serial, or a later one, must still come.
        self._send_now = True
        self._changed = False  # There is a change to send, at the pace that the monitor allows.

    @property
    def delivered(self) -> bool:
        return self._awaited is None

    def is_heard(self, now: float) -> bool:
        """Whether the monitor has answered lately, and is not closing."""
        is_recent = self.heard is not None and now - self.heard < 3 * self.heartbeat + 1
        return is_recent and not self.receipt.closing

    def add_spans(self, spans: list[Span]) -> None:
        """Of more than fit in a snapshot, the longest are kept."""
        self.spans += spans
        if len(self.spans) > _MOST_SPANS:
            self.spans = sorted(self.spans, key=lambda span: span.start - (span.end or 0.0))[:_MOST_SPANS]

    def must_deliver(self) -> None:
        """Has a snapshot sent now, and again until there is a receipt."""
        self._awaited, self._send_now = self._serial + 1, True

    def note_change(self, *, urgent: bool) -> None:
        self._changed = True
        self._send_now |= urgent

    def due(self) -> float:
        """When the next snapshot should be sent."""
        if self._send_now:
            return 0.0
        wait = self.heartbeat
        if self._awaited is not None:
            wait = min(wait, max(_RESEND_SEC, self.receipt.pace))
        if self._changed:
            wait = min(wait, self.receipt.pace)
        return self._sent_at + wait

    def fileno(self) -> int:
        return int(self._uplink.socket.getsockopt(zmq.FD))

    def _events(self) -> int:
        return int(self._uplink.socket.getsockopt(zmq.EVENTS))

    def has_work(self) -> bool:
        """Whether a receipt is waiting, or a snapshot is due and can be sent."""
        events = self._events()
        return bool(events & zmq.POLLIN or (events & zmq.POLLOUT and self.due() <= monotonic()))

    def send_if_due(self, now: float, build: Callable[[], Snapshot]) -> None:
        """Builds the snapshot only if it can be sent."""
        if now < self.due() or not self._events() & zmq.POLLOUT:
            return
        snapshot, spans = build(), tuple(self.spans)
        snapshot.spans = (*spans, *snapshot.spans)
        message = Sighting(snapshot, self._serial + 1)
        if len(data := messages.encode(message)) > messages.LARGEST - 1024:
            snapshot.threads = tuple(sorted(snapshot.threads, key=lambda thread: not thread.lead)[:8])
            snapshot.missing += ("most threads are left out: their stacks exceed the message limit",)
            data = messages.encode(message)
        if self._uplink.send(data):
            self._serial += 1
            self._sent_at, self._send_now, self._changed = now, False, False
            self._spans_sent = self._serial, spans

    def collect(self, now: float) -> list[Receipt]:
        """Takes in the receipts that have come, and returns them."""
        receipts = [message for message in self._uplink.receive() if isinstance(message, Receipt)]
        for receipt in receipts:
            self.heard, self.receipt = now, receipt
            if receipt.over or receipt.closing:
                self._uplink.send(Goodbye(self._session))
            self.report_dir = receipt.report_dir or self.report_dir
            self.heartbeat = look_interval(min(self._period, receipt.period or self._period))
            if self._awaited is not None and receipt.serial >= self._awaited:
                self._awaited = None
            if receipt.serial == self._spans_sent[0]:
                arrived = set(self._spans_sent[1])
                self.spans = [span for span in self.spans if span not in arrived]
        return receipts

    def close(self) -> None:
        self._uplink.close(linger=0.1 if self.receipt.over or self.receipt.closing else 0.0)
