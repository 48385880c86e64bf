"""Tells one long native call from a loop of short ones, which has the same stack at every look.

A thread has returned to Python if its whole stack has changed, or its mark, or the values in its innermost frames.
The main thread's mark is exact: see `_inprocess.main_thread`. Another thread can return unnoticed, in a loop that
changes none of its local variables.
"""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING

from .process import Process
from .system import attributes

if TYPE_CHECKING:
    from .._base.raw_stacks import RawThread
    from .system.limit import Limiter

_MOST_READ = 16  # Threads whose frames' values are read in one look.


class Returns:
    def __init__(self, process: Process, limit: Limiter) -> None:
        self._process, self._limit = process, limit
        # By thread:
        self._last: dict[int, tuple[RawThread, int]] = {}  # With a hash of its frames' values, or 0.
        self._since: dict[int, float] = {}  # The first look at which it was in its present call.
        self._returned_at: dict[int, float] = {}

    def _values(self, stacks: list[RawThread]) -> dict[int, int]:
        """A thread that has not run needs no second reading."""
        ran = self._process.meter.ran
        unread = [raw for raw in stacks if raw["tid"] in ran or not self._last.get(raw["tid"], (raw, 0))[1]]
        places = {raw["tid"]: raw["values_at"] for raw in unread[:_MOST_READ] if raw["values_at"]}
        with contextlib.suppress(OSError):
            if places and self._process.tasks:
                return self._limit(
                    "values", functools.partial(attributes.hash_values, self._process.pid, places)
                )
        return {}

    def follow(self, stacks: list[RawThread], now: float) -> None:
        stacks = [raw for raw in stacks if raw["tid"]]
        values, before, self._last = self._values(stacks), self._last, {}
        for raw in stacks:
            earlier, old_values = before.get(tid := raw["tid"], (raw, 0))
            self._last[tid] = raw, values.get(tid, old_values)
            pairs = ((earlier["mark"], raw["mark"]), (old_values, values.get(tid, 0)))
            if raw["frames"] != earlier["frames"] or any(old and new and old != new for old, new in pairs):
                self._returned_at[tid] = self._since[tid] = now
        self._since = {tid: self._since.get(tid, now) for tid in self._last}
        self._returned_at = {tid: time for tid, time in self._returned_at.items() if tid in self._last}

    def note(self, tid: int, now: float) -> None:
        """The thread has moved on within its native call."""
        self._returned_at[tid] = now

    def call_began(self, tid: int, now: float) -> float:
        return self._since.get(tid, now)

    def has_just_returned(self, tid: int, now: float) -> bool:
        return self._returned_at.get(tid) == now

    def ages(self, now: float) -> dict[int, float]:
        return {tid: now - time for tid, time in self._returned_at.items()}
