"""Decides of which silent ranks the log would have shown a wait, had they been in it.

A paste may hold one host of many, begin late, or have lines that no prefix gives to a rank. So silence counts
only for a rank whose output the log has, and only while nothing shows that lines are missing.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from .facts import Ending, Remark, UnknownLine, Waited, of_type
from .roster import Roster

_LEAST_WAITERS = 3


def _host_sizes(roster: Roster) -> list[int]:
    """How many ranks each host may have, if all have as many, in a row."""
    by_host = defaultdict(list)
    for rank in roster.facts:
        by_host[roster.snapshot(rank).host].append(rank)
    spans = [(min(ranks), max(ranks)) for ranks in by_host.values()]
    sizes = (size for size in range(1, roster.size + 1) if roster.size % size == 0)
    return [size for size in sizes if all(first // size == last // size for first, last in spans)]


def _gaps(roster: Roster, waiters: int) -> list[int]:
    """The ranks with no line at all, although the log has the output of their hosts."""
    files = {rank: facts[-1].line.file for rank, facts in roster.facts.items()}
    ranks_in = Counter(files.values())
    shared = [rank for rank, file in files.items() if ranks_in[file] > 1]
    absent = [
        rank for rank in range(roster.size) if rank not in roster.facts and rank not in roster.log.ranks
    ]
    if roster.is_size_known and all(roster.snapshot(rank).host for rank in roster.facts):
        hosts = {size: {rank // size for rank in shared} for size in _host_sizes(roster)}
        return [rank for rank in absent if hosts and all(rank // size in hosts[size] for size in hosts)]
    # With no hosts to go by, the log must run to the job's end, and lack only a few single ranks among the rest.
    inside = [rank for rank in absent if shared and min(shared) < rank < max(shared)]
    are_single = all(rank - 1 in files and rank + 1 in files for rank in inside)
    has_end = any(roster.having(Ending)) or any(isinstance(each, Ending | Remark) for each in roster.unranked)
    return inside if has_end and are_single and _LEAST_WAITERS * len(inside) <= waiters else []


def _lacks_lines(roster: Roster, quiet: list[int]) -> bool:
    """Whether a quiet rank may have logged a wait after all.

    A rank that has exited with an error has logged one. So the waits of no known rank must be just theirs.
    """
    ends = (roster.snapshot(rank) for rank in quiet)
    failed = [each for each in ends if each.exit and not (each.ended_by or each.failure)]
    return len(roster.log.unranked) != len(failed)


def _uncounted(roster: Roster) -> int | None:
    """How many ranks have not joined, if an error counts them. Those that have may be silent too."""
    waits = of_type([*roster.unranked, *(fact for facts in roster.facts.values() for fact in facts)], Waited)
    return min((each.size - each.joined for each in waits if each.size), default=None)


def _not_joined(roster: Roster, count: int) -> list[int]:
    """All that logged no wait, or else all that logged nothing, if those are as many as the error has counted."""
    waiting = {rank for rank, each in roster.log.ranks.items() if each.wait}
    candidates = (
        [rank for rank in range(roster.size) if rank not in shown] for shown in (waiting, roster.facts)
    )
    return next((ranks for ranks in candidates if len(ranks) == count), [])


def _give_to_the_rest(roster: Roster, quiet: list[int]) -> None:
    """Where as many waits have no rank as ranks have no wait, and all are alike, they are those ranks'."""
    waits = roster.log.unranked
    if (
        waits
        and len(waits) == len(quiet)
        and len({(each.wait, each.awaits, each.store) for each in waits}) == 1
    ):
        for rank in quiet:
            logged = roster.logged(rank)
            logged.wait, logged.outcome, logged.awaits = waits[0].wait, waits[0].outcome, waits[0].awaits
            logged.lines, roster.snapshot(rank).liveness = [], "alive"
        roster.log.remarks += waits[0].lines
        roster.log.unranked, quiet[:] = [], []


def take_absences(roster: Roster, *, is_whole: bool) -> None:
    """`is_whole`: no lines were folded away or forgotten, and the job was not interrupted."""
    waits = roster.waits
    awaited_groups = {each.wait.group for each in waits if each.wait}
    quiet = []
    for rank in [*roster.facts] if waits else ():
        snapshot, logged = roster.snapshot(rank), roster.logged(rank)
        if logged.wait or logged.absence or snapshot.threads or rank in roster.may_be_waiting:
            continue
        if snapshot.ledger and any(snapshot.ledger.group(group) for group in awaited_groups):
            logged.absence = "counted"
        else:
            quiet.append(rank)
    _give_to_the_rest(roster, quiet)
    if not (waits and is_whole) or _lacks_lines(roster, quiet):
        return
    silent = [rank for rank in quiet if roster.snapshot(rank).liveness != "dead"]
    unclear = {
        rank for rank, lines in roster.having(UnknownLine) if any(each.is_about_a_group for each in lines)
    }
    silent = [rank for rank in silent if rank not in unclear]
    if all(each.outcome == "lost_peer" for each in waits):
        silent = []  # They miss a rank that has gone, and nothing says that these have.
    silent += [rank for rank in _gaps(roster, len(waits)) if rank not in roster.may_be_waiting]
    if (uncounted := _uncounted(roster)) is not None:
        silent = _not_joined(roster, uncounted)
    for rank in silent:
        logged = roster.logged(rank)
        logged.absence = "silent"
        logged.lines = logged.lines or [each.line for each in roster.facts.get(rank, [])[-1:]]
