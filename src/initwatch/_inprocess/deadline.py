"""Decides when a silence, which is the time since the last checkpoint, has lasted too long.

It does no I/O and reads no clock: the caller passes the time in. Only the job's threads write the
checkpoint time. This class keeps its own note of what it has seen and reported, so there is no
compare-then-store that could erase a checkpoint.
"""

from __future__ import annotations

LAPSED = "lapsed"
RESUMED = "resumed"
NEVER = float("inf")


class Deadline:
    def __init__(self) -> None:
        self._stamp: float | None = None
        self._looked = -NEVER
        self._reported_at: float | None = None
        self.since = 0.0  # When the present silence began.
        self.due = NEVER  # When to look again at the latest.
        self.lapses = 0  # Periods reported in the present silence.
        self.last_silence = 0.0  # How long the silence lasted that RESUMED has just ended.

    def look(self, now: float, period: float, stamp: float) -> str | None:
        """Returns LAPSED once for each period of silence, RESUMED when such a silence ends, or None.

        `stamp` is the checkpoint time. Read the three arguments in this order, for the reason given in
        `SharedState.period`. A period of 0 never lapses.
        """
        event = None
        if stamp != self._stamp:
            # A thread can read the clock, lose the GIL, and store an old time over a newer one.
            # However old the value is, it was stored after the last look, so count from there at the earliest.
            since = max(stamp, self._looked)
            if self.lapses:
                event, self.last_silence = RESUMED, since - self.since
            self._stamp, self.since, self._reported_at, self.lapses = stamp, since, None, 0
        self._looked = now
        self.due = self._next(period)
        if event is None and now >= self.due:
            event, self._reported_at = LAPSED, now
            self.lapses += 1
            self.due = self._next(period)
        return event

    def _next(self, period: float) -> float:
        if not period:
            return NEVER
        return (self.since if self._reported_at is None else self._reported_at) + period
