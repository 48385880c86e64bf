"""Turns the facts of all processes into evidence on each rank, the strongest kind first."""

from __future__ import annotations

from collections import defaultdict

from .._model.evidence import Snapshot
from .._model.logged import NETWORK_SETTING, LogEvidence, LogLine
from . import communicators, errors, ledgers, shared_communicators, silence, steps
from .dumps import ProcessDump
from .facts import (
    Communicator,
    Ending,
    Fact,
    Identity,
    Mark,
    Network,
    Raised,
    Remark,
    TimedOut,
    UnknownLine,
    Waited,
    of_type,
)
from .formats import MOST_RANKS
from .prefixes import LAUNCHER_NUMBERS
from .roster import Roster

_FEW_RANKS = 16


def _world_size(facts: list[Fact]) -> int:
    sizes = [each.size for each in facts if isinstance(each, Waited | Communicator)]
    sizes += [each.world_size for each in of_type(facts, Identity)]
    return max((size for size in sizes if size <= MOST_RANKS), default=0)


def drop_needless_unknown_lines(dumps: list[ProcessDump]) -> None:
    """That a process has logged something matters only beside a timeout, and under the same kind of prefix."""
    waiters = [dump for dump in dumps if any(isinstance(fact, Waited | TimedOut) for fact in dump.facts)]
    kinds = {kind for dump in waiters for kind, _ in dump.origin}
    numbers = (int(value) for dump in waiters for kind, value in dump.origin if kind in LAUNCHER_NUMBERS)
    most = (
        2 * max(numbers, default=0) + 1
    )  # A number far above those is no rank: "404: not found" looks like one.
    for dump in dumps:
        kind, value = dump.origin[-1]
        if kind not in kinds or (kind in ("task", "local") and int(value) > max(most, _FEW_RANKS)):
            dump.facts = [fact for fact in dump.facts if not isinstance(fact, UnknownLine)]


def _roster(dumps: list[ProcessDump], snapshots: dict[int, Snapshot], log: LogEvidence) -> Roster:
    by_rank: dict[int, list[Fact]] = defaultdict(list)
    for dump in dumps:
        if dump.rank is not None and dump.facts:
            by_rank[dump.rank] += dump.facts
    for facts in by_rank.values():
        facts.sort(key=lambda fact: fact.line.number)
    everything = [fact for dump in dumps for fact in dump.facts]
    unranked = [
        fact for dump in dumps for fact in dump.facts if dump.rank is None or isinstance(fact, Remark)
    ]
    waits = of_type(everything, Waited)
    named = [rank for each in waits if not each.in_subgroup for rank in each.awaits if rank < MOST_RANKS]
    said, seen = _world_size(everything), 1 + max([-1, *by_rank, *snapshots, *named])
    return Roster(snapshots, dict(by_rank), unranked, max(said, seen), said >= seen, log)


def _take_identities(roster: Roster, dumps: list[ProcessDump]) -> None:
    for dump in dumps:
        if dump.rank in roster.snapshots and dump.facts:
            snapshot = roster.snapshots[dump.rank]
            snapshot.host, snapshot.pid = (
                snapshot.host or dump.origin_value("place"),
                snapshot.pid or dump.pid,
            )


def _take_progress(roster: Roster) -> None:
    """For a log with no timeouts and no stacks to compare."""
    remarks = of_type(roster.unranked, Remark)
    marks = [own[-1].line for _, own in roster.having(Mark)]
    is_serving = any(each.is_serving and not any(map(each.line.is_before, marks)) for each in remarks)
    matching = shared_communicators.match(roster)
    if communicators.take_waits(roster, matching):
        return
    if not is_serving and not steps.take_steps(roster):
        communicators.take_last_collectives(roster, matching)
    complaints = [each.line for each in remarks if not each.is_serving]
    if is_serving:
        complaints = [line for line in complaints if any(each.line.is_before(line) for each in remarks)]
    has_open_step = any(each.phase for each in roster.snapshots.values())
    has_errors = any(roster.having(Ending)) or bool(roster.log.remarks)
    roster.log.shows_no_hang = not (complaints or has_open_step or has_errors)


def has_signs_of_a_job(dumps: list[ProcessDump]) -> bool:
    """An exception alone is none: any program may log one."""
    return any(
        dump.stops or not all(isinstance(fact, Raised | UnknownLine) for fact in dump.facts) for dump in dumps
    )


def take_facts(
    dumps: list[ProcessDump],
    snapshots: dict[int, Snapshot],
    log: LogEvidence,
    end_times: dict[str, int],
    *,
    is_whole: bool,
) -> int:
    """Adds to `snapshots`, which have the stacks, and to `log`. Returns how many ranks there are, at least."""
    has_dumps = sum(bool(each.threads) for each in snapshots.values()) > 1
    roster = _roster(dumps, snapshots, log)
    roster.end_times = end_times
    for rank in roster.facts:
        roster.logged(rank)
    _take_identities(roster, dumps)
    for rank, networks in roster.having(Network):
        has_formed = any(each.is_complete for each in of_type(roster.facts[rank], Communicator))
        if networks[-1].name and not has_formed:
            roster.snapshot(rank).settings = {NETWORK_SETTING: networks[-1].name.strip()}
            log.ranks[rank].setting_line = networks[-1].line
    ledgers.take_watchdogs(roster)
    ledgers.take_flight_recorders(roster)
    errors.take_waits(roster)
    known: set[object] = {each.key for _, timeouts in roster.having(TimedOut) for each in timeouts}
    errors.take_unranked_waits(roster, [dump for dump in dumps if dump.rank is None], known)
    if not (roster.waits or has_dumps):
        _take_progress(roster)
    errors.take_endings(roster, has_dumps and not roster.waits)
    errors.take_exceptions(roster)
    # A rank in native code prints nothing on Ctrl-C. A traceback with no header shows that the log begins late.
    is_whole &= all(trace.headed and not trace.is_interrupt for dump in dumps for trace, _ in dump.stops)
    silence.take_absences(roster, is_whole=is_whole)
    remarks: list[LogLine] = [each.line for each in of_type(roster.unranked, Remark) if not each.is_serving]
    log.remarks = [*log.remarks[:2], *remarks[-1:]]
    return roster.size
