"""How fast the monitor reads. Past that, senders wait in their own sockets, and nothing is lost. Pure."""

from __future__ import annotations

_MESSAGES_A_SECOND, _MORE_FOR_EACH_RANK = 500, 50  # At the shortest period a witness sends 30.
_BYTES_AS_ONE_MESSAGE = 1 << 16


class TokenBucket:
    def __init__(self, now: float) -> None:
        self._left, self._renewed = float(_MESSAGES_A_SECOND), now

    @property
    def is_left(self) -> bool:
        return self._left > 0

    def renew(self, now: float, ranks: int) -> None:
        """No more than one second's worth is saved up."""
        rate = _MESSAGES_A_SECOND + _MORE_FOR_EACH_RANK * ranks
        self._left, self._renewed = min(self._left + rate * (now - self._renewed), rate), now

    def spend(self, size: int) -> None:
        self._left -= 1 + size // _BYTES_AS_ONE_MESSAGE
