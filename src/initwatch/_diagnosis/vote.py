"""The one vote. Where nothing else says which ranks are right, the many are, and the few are at fault.

A tie names nobody. Ranks that were not observed could all stand on the other side, so they count for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from .model import ProcessState


def outvotes(these: int, those: int, unseen: int = 0) -> bool:
    return these > those + unseen


def is_most(part: int, whole: int) -> bool:
    return outvotes(part, whole - part)


def is_at_least_half(part: int, whole: int) -> bool:
    return not outvotes(whole - part, part)


def largest_first(parties: Iterable[list[ProcessState]]) -> list[list[ProcessState]]:
    """Parties of one size are in the order of their first ranks."""
    return sorted(parties, key=lambda party: (-len(party), party[0].rank))


def commonest(values: Iterable[str]) -> tuple[str, int]:
    """The value with the most votes, the earliest on a tie, and its count."""
    return next(iter(Counter(values).most_common(1)), ("", 0))
