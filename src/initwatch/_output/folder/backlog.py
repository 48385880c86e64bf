"""Lines of events.jsonl that wait to be written. The folder may stay full or hung, so their size is bounded."""

from __future__ import annotations

from collections import deque

from ..._base import native

_MOST_BYTES = 8 << 20


class Backlog:
    """Drops its oldest lines when it is full. Any thread may use it."""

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

    def oldest(self, most_bytes: int = _MOST_BYTES) -> list[bytes]:
        """The oldest lines, up to about `most_bytes` in all. They stay queued until `remove`."""
        found = []
        with self._lock:
            for line in self._lines:
                found.append(line)
                if (most_bytes := most_bytes - len(line)) <= 0:
                    break
        return found

    def remove(self, lines: list[bytes]) -> None:
        with self._lock:
            for line in lines:
                if self._lines and self._lines[0] is line:  # `add` may have dropped it meanwhile.
                    self._size -= len(self._lines.popleft())
