"""The ranks of a log while their evidence is put together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

from msgspec import Struct

from .._model.evidence import Snapshot
from .._model.logged import LogEvidence, LoggedRank
from .facts import Fact, of_type

_F = TypeVar("_F", bound=Fact)


class Roster(Struct):
    snapshots: dict[int, Snapshot]
    facts: dict[int, list[Fact]]  # By rank, in the order of their lines.
    unranked: list[Fact]
    size: int  # At least so many ranks there are.
    is_size_known: bool
    log: LogEvidence
    end_times: dict[str, int] = {}  # By file, the time of day at its end.
    may_be_waiting: set[int] = set()  # Ranks whose wait, if they are in one, the log would not show.

    def snapshot(self, rank: int) -> Snapshot:
        return self.snapshots.get(rank) or self.snapshots.setdefault(rank, Snapshot(rank))

    def logged(self, rank: int) -> LoggedRank:
        """Also adds the rank to the roster."""
        self.snapshot(rank)
        return self.log.ranks.get(rank) or self.log.ranks.setdefault(rank, LoggedRank())

    def having(self, kind: type[_F]) -> Iterator[tuple[int, list[_F]]]:
        """The ranks that have facts of this kind, with those."""
        return ((rank, found) for rank, facts in self.facts.items() if (found := of_type(facts, kind)))

    @property
    def waits(self) -> list[LoggedRank]:
        return [each for each in (*self.log.ranks.values(), *self.log.unranked) if each.wait]
