"""Gets a rank's news to the monitor: sends it again until there is a receipt."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import structs

from .._base.settings import DEFAULT_PERIOD, look_interval
from .._channel import messages
from .._channel.keys import derive
from .._channel.messages import Goodbye, Receipt, Sighting
from .._channel.sockets import Uplink
from .._model.evidence import Snapshot, Span

_RESEND_SEC = 0.25
_MOST_SPANS = 768


class MonitorClient:
    def __init__(self, address: str, token: str, session: str, period: float, now: float) -> None:
        self._period = period or DEFAULT_PERIOD
        self.heartbeat = look_interval(self._period)
        self.address, self._session = address, session
        self.report_dir = ""
        self.uplink = Uplink(address, derive(token), patience=max(6 * self.heartbeat, 3.0))
        self.started = now
        self.heard: float | None = None
        self.receipt = Receipt()
        self.spans: list[Span] = []  # Finished phases without a receipt.
        self._spans_sent: tuple[int, tuple[Span, ...]] = (0, ())
        self._serial = 0
        self._sent_at = -float("inf")
        self._owed: int | None = 1  # The first serial that carries news which must arrive.
        self._unsent = True  # That news has not gone out yet.
        self._minor_news = False

    @property
    def delivered(self) -> bool:
        return self._owed is None

    def is_heard(self, now: float) -> bool:
        return (
            self.heard is not None and now - self.heard < 3 * self.heartbeat + 1 and not self.receipt.closing
        )

    def carry(self, spans: list[Span]) -> None:
        self.spans += spans
        if len(self.spans) > _MOST_SPANS:
            self.spans = sorted(self.spans, key=lambda span: span.start - (span.end or 0.0))[:_MOST_SPANS]

    def must_deliver(self) -> None:
        self._owed, self._unsent = self._serial + 1, True

    def has_news(self, *, urgent: bool) -> None:
        self._minor_news = True
        self._unsent |= urgent

    def due(self) -> float:
        if self._unsent:
            return 0.0
        wait = self.heartbeat
        if self._owed is not None:
            wait = min(wait, max(_RESEND_SEC, self.receipt.pace))
        if self._minor_news:
            wait = min(wait, self.receipt.pace)
        return self._sent_at + wait

    def send(self, now: float, snapshot: Callable[[], Snapshot]) -> None:
        """Call it when the uplink can take a message."""
        seen, spans = snapshot(), tuple(self.spans)
        seen.spans = (*spans, *seen.spans)
        data = messages.encode(Sighting(seen, self._serial + 1))
        if len(data) > messages.LARGEST - 1024:
            threads = tuple(sorted(seen.threads, key=lambda thread: not thread.lead)[:8])
            missing = (*seen.missing, "most threads are left out: their stacks exceed the message limit")
            data = messages.encode(
                Sighting(structs.replace(seen, threads=threads, missing=missing), self._serial + 1)
            )
        if self.uplink.send(data):
            self._serial += 1
            self._sent_at, self._unsent, self._minor_news = now, False, False
            self._spans_sent = self._serial, spans

    def collect(self, now: float) -> list[Receipt]:
        receipts = [each for each in self.uplink.receive() if isinstance(each, Receipt)]
        for receipt in receipts:
            self.heard, self.receipt = now, receipt
            if receipt.over or receipt.closing:
                self.uplink.send(Goodbye(self._session))
            self.report_dir = receipt.report_dir or self.report_dir
            self.heartbeat = look_interval(min(self._period, receipt.period or self._period))
            if self._owed is not None and receipt.serial >= self._owed:
                self._owed = None
            if receipt.serial == self._spans_sent[0]:
                arrived = set(self._spans_sent[1])
                self.spans = [span for span in self.spans if span not in arrived]
        return receipts

    def close(self) -> None:
        self.uplink.close(linger=0.1 if self.receipt.over or self.receipt.closing else 0.0)
