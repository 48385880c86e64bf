"""The ranks of a log while their evidence is put together."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Struct

from ..._model.evidence import Snapshot
from ..._model.logged import LogEvidence, LoggedRank
from ..parse.facts import Fact, FactT, of_type


class LoggedRoster(Struct):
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

    def having(self, kind: type[FactT]) -> Iterator[tuple[int, list[FactT]]]:
        """The ranks that have facts of this kind, with those."""
        return ((rank, found) for rank, facts in self.facts.items() if (found := of_type(facts, kind)))

    @property
    def waits(self) -> list[LoggedRank]:
        return [logged for logged in (*self.log.ranks.values(), *self.log.unranked) if logged.wait]
