"""The processes under a command that are not ranks, and which of them belong to which world. Pure."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Container, Iterable, Sequence

from msgspec import structs

from .._diagnosis.resolver import waits_for_requests
from .._diagnosis.waits.from_engines import role_of
from .._diagnosis.waits.resolve import wait_of
from .._model.claims import IDLE_KINDS
from .._model.evidence import Snapshot

_LONGEST_SEARCH_SEC = 12.0
_FORGET_SEC = 90.0  # A witness's list is dropped when it has not been renewed for this long.
_NOT_ARMED = "it has not joined the group yet, so its rank is inferred from {}"
Key = tuple[str, int]  # A host and a pid.


class ProcessTable:
    def __init__(self) -> None:
        # By witness, when it was last heard and what it then listed.
        self._lists: dict[str, tuple[float, Sequence[Snapshot]]] = {}
        # When each raised, and when it was heard.
        self._failed: deque[tuple[float, float, Snapshot]] = deque(maxlen=32)
        # By witness, up to when it has searched for ranks that cannot arm. "" is one that is yet to be heard.
        self._searched_at: dict[str, float] = {}

    def expect_a_witness(self, now: float) -> None:
        if not self._searched_at:
            self._searched_at[""] = now

    def unsearched_sec(self, now: float) -> float:
        """For how long a rank that cannot arm may have run unnoticed. A witness that lags more is not waited for."""
        return min(now - min(self._searched_at.values(), default=now), _LONGEST_SEARCH_SEC)

    def take(
        self, session: str, snapshots: Sequence[Snapshot], now: float, searched_sec: float = 0.0
    ) -> None:
        self._searched_at.pop("", None)
        self._searched_at[session] = now - searched_sec
        self._lists[session] = now, [each for each in snapshots if each.role]

    def take_failed(self, snapshots: Sequence[Snapshot], now: float) -> None:
        for each in snapshots:
            if each.role and each.failure:
                self._failed.append((now - (each.ending_sec or 0.0), now, each))

    def first_to_raise(self, began: float, now: float) -> Snapshot | None:
        """Of those that raised lately, in a world that began at `began`."""
        recent = (each for each in self._failed if each[0] > max(began, now - _FORGET_SEC))
        if (first := min(recent, key=lambda each: each[0], default=None)) is None:
            return None
        raised_at, heard_at, snapshot = first
        return structs.replace(
            snapshot, ending_sec=now - raised_at, armed_sec=heard_at - snapshot.elapsed_sec - began
        )

    def of_world(
        self, own: Collection[Snapshot], foreign: Iterable[Snapshot], began: float, now: float
    ) -> list[Snapshot]:
        """All but the ranks, what lies below them, and what leads only to the ranks of other worlds.

        `own` are the world's ranks and `foreign` the others. `began` is when the world began.
        """
        self._lists = {key: heard for key, heard in self._lists.items() if now - heard[0] < _FORGET_SEC}
        self._searched_at = {
            key: at for key, at in self._searched_at.items() if not key or key in self._lists
        }
        if not self._lists:
            return []
        foreign = list(foreign)
        ranks = {(each.host, each.pid) for each in (*own, *foreign)}
        above_foreign = ancestors_of(foreign)
        left_out = ranks | (above_foreign - ancestors_of(own) if foreign else set())
        return [
            structs.replace(
                each,
                armed_sec=heard_at - each.elapsed_sec - began,
                is_shared=(each.host, each.pid) in above_foreign,
            )
            for heard_at, snapshots in self._lists.values()
            for each in snapshots
            if left_out.isdisjoint((each.host, pid) for pid in (each.pid, *each.ancestors))
        ]


def ancestors_of(ranks: Iterable[Snapshot]) -> set[Key]:
    return {(each.host, pid) for each in ranks for pid in each.ancestors}


def _program(process: Snapshot) -> str:
    """The script or module that the process runs, if its stack shows that."""
    frames = (frame for thread in process.threads for frame in thread.frames)
    return next((frame.file for frame in frames if frame.function == "<module>"), "")


def _may_become_a_rank(process: Snapshot, programs_of_ranks: Container[str]) -> bool:
    if not process.threads or not (main := process.threads[0]).frames:
        return False
    role, wait = role_of(main.frames), wait_of(main)
    if wait.kind in IDLE_KINDS or waits_for_requests(wait, process, main):
        return False
    return role.is_rank if role else _program(process) in programs_of_ranks


def _named_in_commands(workers: list[Snapshot], missing: list[int]) -> list[int] | None:
    """The workers' ranks, if one number in their commands gives just the missing ones, as `--rank 2` does."""
    numbers = (map(int, re.findall(r"\d{1,9}", each.role)) for each in workers)
    return next((list(column) for column in zip(*numbers, strict=False) if sorted(column) == missing), None)


def adopt_workers(roster: list[Snapshot], others: list[Snapshot]) -> list[Snapshot]:
    """Puts workers that have no rank yet in the places of the ranks that are missing. Returns the other processes.

    That is done only if they are siblings of the known ranks, run the same program, and are exactly as many as
    are missing. Unless their commands say otherwise, a parent starts its workers in the order of their ranks.
    """
    missing = [each.rank for each in roster if each.liveness == "unseen"] if others else []
    if not missing:
        return others
    parents = {(each.host, each.ancestors[:1]) for each in roster if each.ancestors}
    siblings = [each for each in others if (each.host, each.ancestors[:1]) in parents]
    programs = {_program(each) for each in roster if each.threads} if siblings else set()
    workers = sorted(
        (each for each in siblings if _may_become_a_rank(each, programs)), key=lambda each: each.pid
    )
    if len(workers) != len(missing) or len({each.host for each in workers}) > 1:
        return others
    named = _named_in_commands(workers, missing)
    is_guess = named is None and len(workers) > 1
    for rank, worker in zip(named or missing, workers, strict=True):
        lacks = (*worker.missing, _NOT_ARMED.format("its command" if named else "the order of starting"))
        roster[rank] = structs.replace(
            worker, rank=rank, role="", automatic=True, missing=lacks, rank_is_guessed=is_guess
        )
    adopted = {(each.host, each.pid) for each in workers}
    return [each for each in others if (each.host, each.pid) not in adopted]
