"""Weighs what only a log shows: ranks that have ended, and ranks that are missing from a wait.

A rank that times out is a victim, and stands in the graph as if it were still waiting. A rank that is absent
is an end of the graph. But a log shows the two sides unequally: one rank that has issued a collective too many
looks the same as all others failing to come. So those who are absent are blamed only if they are not the many.
"""

from __future__ import annotations

import re
from collections import defaultdict

from .._model.logged import NETWORK_SETTING, LoggedRank
from . import ledgers, vote
from .graph import UNSPECIFIED, Collective, Graph
from .model import Diagnosis, Group, JobState, Mismatch, ProcessState, blame, ranks_of

_MOST_DEATHS = 20
_LOOPBACK = re.compile(r"localhost|127\.|::1")
_NOTHING = LoggedRank()


def logged_of(state: ProcessState) -> LoggedRank:
    return state.logged or _NOTHING


def all_waits(job: JobState) -> list[LoggedRank]:
    """Those of ranks, and those of processes with no known rank."""
    ranked = [state.logged for state in job.ranks.values() if state.logged and state.logged.wait]
    return ranked + (job.log.unranked if job.log else [])


def failures(job: JobState) -> list[Diagnosis]:
    """The ranks that raised or died, and not because of a wait for others or at their launcher's hand."""
    own = [state for state in job.ranks.values() if not logged_of(state).outcome]
    raised = defaultdict(list)
    for state in own:
        if failure := state.snapshot.failure:
            raised[failure.message.partition(":")[0]].append(state)
    ended = [
        state
        for state in own
        if state.snapshot.exit and not (state.snapshot.ended_by or state.snapshot.failure)
    ]
    died = [state for state in ended if state.snapshot.exit and not state.snapshot.exit.may_be_a_timeout]
    # Only something outside the job ends all ranks at once. torchrun may see that of one, and signal the rest too.
    signals = {state.snapshot.exit and state.snapshot.exit.signal for state in job.ranks.values()}
    if died and len(job.ranks) > 1 and (len(died) == len(job.ranks) or signals == {"SIGTERM"}):
        return []
    found = [blame("died", [state]) for state in died[:_MOST_DEATHS]]
    # With no exit in the log, the exception may have been caught.
    found += [blame("raised", group, inferred=not group[0].snapshot.exit) for group in raised.values()]
    outcomes = {logged.outcome for logged in all_waits(job)}
    if not found and len(ended) == 1 and outcomes == {"lost_peer"}:
        found = [blame("died", ended, inferred=True)]
    if found:
        blamed = {state for diagnosis in found for state in diagnosis.subjects}
        found[0].related = [
            state for state in job.ranks.values() if state.snapshot.exit and state not in blamed
        ]
    return found[:_MOST_DEATHS]


def unexplained(job: JobState) -> list[int]:
    """Ranks of which the log has lines, but none that says where they were."""
    return [
        state.rank
        for state in job.ranks.values()
        if not (
            state.thread.frames
            or state.thread.call
            or state.quote
            or logged_of(state).wait
            or logged_of(state).absence
        )
    ]


def cut_off_from_store(job: JobState) -> Diagnosis | None:
    """Ranks that could not connect to a store that was there. If most could not, the fault may be its host's."""
    cut_off = [state for state in job.ranks.values() if logged_of(state).store]
    if not cut_off or job.log is None or not job.log.has_store:
        return None
    size = len(job.ranks) + len(job.unobserved)
    dial_themselves = all(_LOOPBACK.match(logged_of(state).store) for state in cut_off)
    return blame("cut_off", cut_off) if dial_themselves or not vote.is_most(len(cut_off), size) else None


def _odd_network(job: JobState) -> Diagnosis | None:
    """NCCL's ranks must all use one network. A host whose InfiniBand is down falls back to sockets alone."""
    snapshots = [*(state.snapshot for state in job.ranks.values()), *job.unobserved]
    values = {
        snapshot.rank: snapshot.settings[NETWORK_SETTING]
        for snapshot in snapshots
        if NETWORK_SETTING in snapshot.settings
    }
    right, most = vote.commonest(values.values())
    odd = [rank for rank, value in values.items() if value != right]
    if not odd or not vote.outvotes(most, len(odd), len(snapshots) - len(values)):
        return None
    subjects = [job.ranks[rank] for rank in odd if rank in job.ranks]
    return Diagnosis("mismatch", subjects, odd, mismatch=Mismatch("NCCL network", odd, values, right))


def _are_few(group: Group, graph: Graph) -> bool:
    """Half will do, unless they are only silent and the wait's members are not known: that may be a whole group."""
    waiters = len(graph.waiting_for(group).difference(group)) + (
        len(graph.job.log.unranked) if graph.job.log else 0
    )
    is_vague = all(
        logged_of(state).absence == "silent" and graph.callers(state) in ([], [UNSPECIFIED])
        for state in group
    )
    is_a_tie = len(group) == waiters
    return (waiters == 1 or not is_vague) if is_a_tie else vote.outvotes(waiters, len(group))


def _to_blame(absent: Group, graph: Graph) -> tuple[Group, Group]:
    """Those that are blamed, and those that are not although somebody waits for them."""
    has_unranked = bool(graph.job.log and graph.job.log.unranked)
    named = [state for state in absent if logged_of(state).absence == "named"]
    rest = [
        state
        for state in absent
        if logged_of(state).absence != "named" and (has_unranked or graph.callers(state))
    ]
    # The store's error names only the first that is missing. Beside any other name, silence adds nothing.
    if named and not any(logged.wait and logged.wait.kind == "rendezvous" for logged in all_waits(graph.job)):
        return named, []
    return ([*named, *rest], []) if _are_few([*named, *rest], graph) else (named, rest)


def weigh_absences(graph: Graph, found: list[Diagnosis]) -> list[Diagnosis]:
    """Keeps those of the absent ranks that somebody waits for, unless they are the many."""
    absent = [state for diagnosis in found if diagnosis.reason == "not_come" for state in diagnosis.subjects]
    if not absent:
        return found
    kept = [diagnosis for diagnosis in found if diagnosis.reason != "not_come"]
    missed = dict.fromkeys(
        node for state in absent for node in graph.callers(state) if isinstance(node, Collective)
    )
    # A collective that its members disagree on explains the hang, and the absent may only be cut from the log.
    if mismatches := [
        *filter(None, (ledgers.mismatched(graph, collective) for collective in missed if collective.group))
    ]:
        absent = [state for state in absent if state.snapshot.ended_by]
    blamed, spared = _to_blame(absent, graph)
    is_inferred = any(logged_of(state).absence not in ("named", "counted") for state in blamed)
    kept += [*mismatches, *([Diagnosis("not_come", blamed, ranks_of(blamed), is_inferred)] if blamed else [])]
    return kept or [Diagnosis("unknown", [], [], related=spared)]


def conclude(job: JobState, found: list[Diagnosis]) -> list[Diagnosis]:
    """A log with any sign of a hang gets a finding, if only one that names nobody."""
    if any(diagnosis.culprits for diagnosis in found):
        return [diagnosis for diagnosis in found if diagnosis.reason != "unknown"]
    if mismatch := _odd_network(job):
        return [mismatch]
    return (
        [] if job.log and job.log.shows_no_hang and not job.ranks else found or [Diagnosis("unknown", [], [])]
    )
