"""Events that wait to be written, for as long as a folder may be full or hung, in bounded memory."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable
from typing import Any

from .._base import native

Event = dict[str, Any]  # One line of events.jsonl.

_MOST_BYTES = 8 << 20


def as_lines(events: Iterable[Event]) -> list[bytes]:
    return [json.dumps(event).encode() + b"\n" for event in events]


class Backlog:
    """When it is full the oldest lines go. For any thread."""

    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        self._size = 0
        self._lock = native.Lock()

    def add(self, lines: list[bytes]) -> None:
        with self._lock:
            self._lines += lines
            self._size += sum(map(len, lines))
            while self._size > _MOST_BYTES and len(self._lines) > 1:
                self._size -= len(self._lines.popleft())

    def oldest(self, about: int = _MOST_BYTES) -> list[bytes]:
        """Lines of about that many bytes in all. They stay until `remove`."""
        found = []
        with self._lock:
            for line in self._lines:
                found.append(line)
                if (about := about - len(line)) <= 0:
                    break
        return found

    def remove(self, lines: list[bytes]) -> None:
        with self._lock:
            for line in lines:
                if self._lines and self._lines[0] is line:
                    self._size -= len(self._lines.popleft())
