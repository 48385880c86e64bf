"""Limits how fast the relay reads. Past the limit, senders wait in their own sockets, so nothing is lost.

A message costs one token, and a large one more. The caller passes the time in.
"""

from __future__ import annotations

_MESSAGES_A_SECOND, _MORE_FOR_EACH_RANK = 500, 50  # At the shortest period a witness sends 30.
_BYTES_AS_ONE_MESSAGE = 1 << 16


class TokenBucket:
    def __init__(self, now: float) -> None:
        self._tokens, self._refilled_at = float(_MESSAGES_A_SECOND), now

    @property
    def has_tokens(self) -> bool:
        return self._tokens > 0

    def refill(self, now: float, ranks: int) -> None:
        """No more than one second's worth is saved up."""
        rate = _MESSAGES_A_SECOND + _MORE_FOR_EACH_RANK * ranks
        self._tokens, self._refilled_at = min(self._tokens + rate * (now - self._refilled_at), rate), now

    def spend(self, size: int) -> None:
        self._tokens -= 1 + size // _BYTES_AS_ONE_MESSAGE
