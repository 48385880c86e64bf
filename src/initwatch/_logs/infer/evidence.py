"""Turns the facts of all processes into evidence on each rank, the strongest kind first."""

from __future__ import annotations

from collections import defaultdict

from ..._model.evidence import Snapshot
from ..._model.logged import NETWORK_SETTING, LogEvidence, LogLine
from ..identify.dumps import ProcessDump, facts_in
from ..parse.facts import (
    Communicator,
    Ending,
    Fact,
    Identity,
    LoggedError,
    Network,
    Remark,
    StepLine,
    TimedOut,
    UnknownLine,
    Waited,
    of_type,
)
from ..parse.formats import MOST_RANKS
from . import communicators, errors, ledgers, shared_communicators, silence, steps
from .roster import LoggedRoster


def _world_size(dumps: list[ProcessDump]) -> int:
    sizes = [waited.size for waited in facts_in(dumps, Waited)]
    sizes += [comm.size for comm in facts_in(dumps, Communicator)]
    sizes += [identity.world_size for identity in facts_in(dumps, Identity)]
    return max((size for size in sizes if size <= MOST_RANKS), default=0)


def _roster(dumps: list[ProcessDump], snapshots: dict[int, Snapshot], log: LogEvidence) -> LoggedRoster:
    by_rank: dict[int, list[Fact]] = defaultdict(list)
    for dump in dumps:
        if dump.rank is not None and dump.facts:
            by_rank[dump.rank] += dump.facts
    for facts in by_rank.values():
        facts.sort(key=lambda fact: fact.line.number)
    unranked = [
        fact for dump in dumps for fact in dump.facts if dump.rank is None or isinstance(fact, Remark)
    ]
    waits = [waited for waited in facts_in(dumps, Waited) if not waited.in_subgroup]
    named = [rank for waited in waits for rank in waited.awaits if rank < MOST_RANKS]
    said, seen = _world_size(dumps), 1 + max([-1, *by_rank, *snapshots, *named])
    return LoggedRoster(snapshots, dict(by_rank), unranked, max(said, seen), said >= seen, log)


def _take_identities(roster: LoggedRoster, dumps: list[ProcessDump]) -> None:
    for dump in dumps:
        if dump.rank in roster.snapshots and dump.facts:
            snapshot = roster.snapshots[dump.rank]
            snapshot.host = snapshot.host or dump.origin_value("place")
            snapshot.pid = snapshot.pid or dump.pid


def _take_progress(roster: LoggedRoster) -> None:
    """For a log with no timeouts and no stacks to compare."""
    remarks = of_type(roster.unranked, Remark)
    marks = [own[-1].line for _, own in roster.having(StepLine)]
    is_serving = any(remark.is_serving and not any(map(remark.line.is_before, marks)) for remark in remarks)
    matching = shared_communicators.match(roster)
    if communicators.take_waits(roster, matching):
        return
    if not is_serving and not steps.take_steps(roster):
        communicators.take_last_collectives(roster, matching)
    complaints = [remark.line for remark in remarks if not remark.is_serving]
    if is_serving:
        complaints = [line for line in complaints if any(remark.line.is_before(line) for remark in remarks)]
    has_open_step = any(snapshot.phase for snapshot in roster.snapshots.values())
    has_errors = any(roster.having(Ending)) or bool(roster.log.remarks)
    roster.log.shows_no_hang = not (complaints or has_open_step or has_errors)


def has_signs_of_a_job(dumps: list[ProcessDump]) -> bool:
    """Whether the log shows a job with ranks. An exception alone does not, since any program may log one."""
    has_facts = not all(isinstance(fact, LoggedError | UnknownLine) for fact in facts_in(dumps, Fact))
    return has_facts or any(dump.stops for dump in dumps)


def take_facts(
    dumps: list[ProcessDump],
    snapshots: dict[int, Snapshot],
    log: LogEvidence,
    end_times: dict[str, int],
    *,
    is_whole: bool,
) -> int:
    """Adds to `snapshots`, which have the stacks, and to `log`. Returns how many ranks there are, at least."""
    has_dumps = sum(bool(snapshot.threads) for snapshot in snapshots.values()) > 1
    roster = _roster(dumps, snapshots, log)
    roster.end_times = end_times
    for rank in roster.facts:
        roster.logged(rank)
    _take_identities(roster, dumps)
    for rank, networks in roster.having(Network):
        has_formed = any(comm.is_complete for comm in of_type(roster.facts[rank], Communicator))
        if networks[-1].name and not has_formed:
            roster.snapshot(rank).settings = {NETWORK_SETTING: networks[-1].name.strip()}
            log.ranks[rank].setting_line = networks[-1].line
    ledgers.take_watchdogs(roster)
    ledgers.take_flight_recorders(roster)
    errors.take_waits(roster)
    known: set[object] = {timeout.key for _, timeouts in roster.having(TimedOut) for timeout in timeouts}
    errors.take_unranked_waits(roster, [dump for dump in dumps if dump.rank is None], known)
    if not (roster.waits or has_dumps):
        _take_progress(roster)
    errors.take_endings(roster, has_dumps and not roster.waits)
    errors.take_exceptions(roster)
    # A rank in native code prints nothing on Ctrl-C. A traceback with no header shows that the log begins late.
    is_whole &= all(trace.has_header and not trace.is_interrupt for dump in dumps for trace, _ in dump.stops)
    silence.take_absences(roster, is_whole=is_whole)
    remarks: list[LogLine] = [
        remark.line for remark in of_type(roster.unranked, Remark) if not remark.is_serving
    ]
    log.remarks = [*log.remarks[:2], *remarks[-1:]]
    return roster.size
