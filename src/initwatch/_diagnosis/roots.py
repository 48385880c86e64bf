"""Follows the wait-for graph to its roots, and gives one diagnosis for each.

A root is a process that waits for no other in the job, or a set that waits only for itself. Whoever is on the
way to a root is waiting, and is never blamed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from itertools import groupby

from .._model.claims import LOCK_KINDS, PEER_KINDS, Basis
from .._model.report import CAUSES
from . import cycles, rendezvous, suspects
from .causes import own_cause, thread_cycle
from .graph import Collective, Graph
from .model import Diagnosis, Group, JobState, ProcessState, Reason, blame

_SEVERITY = {cause: order for order, cause in enumerate(CAUSES)}
_WAITING = PEER_KINDS | LOCK_KINDS
_MOST_OF_A_CAUSE = 12  # Findings. The last of them holds all that remain.


def _advances(diagnosis: Diagnosis) -> bool:
    return CAUSES[diagnosis.cause] == "progressing"


def _ends(graph: Graph, candidates: Group) -> list[Diagnosis]:
    """The processes that wait for no other, grouped by their own causes."""
    # When a collective of all ranks has just completed, every rank has just advanced.
    in_step = any(
        progress.kind == "collective" and progress.age < state.stall_after
        for state in graph.job.ranks.values()
        for progress in state.snapshot.progress
    )
    groups: dict[tuple[Reason, Hashable], list[ProcessState]] = defaultdict(list)
    found = []
    for state in candidates:
        key = own_cause(state, graph.job.coverage)
        if in_step and key[0] in ("stuck", "went_on"):
            groups["slow", None].append(state)
        elif waiter := _lock_waiter(graph, state, key[0]):
            found.append(cycles.holds_lock(state, waiter))
        else:
            groups[key].append(state)
    return found + [
        blame(reason, group, inferred=_rests_on_source(reason, group[0]))
        for (reason, _), group in groups.items()
    ]


def _rests_on_source(reason: Reason, state: ProcessState) -> bool:
    """For the reasons that can. A join is seen in a frame, but who has a thread lock only in the source."""
    if reason == "thread_cycle":
        return any(wait.locks for _, wait in thread_cycle(state))
    return reason == "lock_unexamined" and state.wait.basis <= Basis.SOURCE


def _lock_waiter(graph: Graph, state: ProcessState, reason: Reason) -> ProcessState | None:
    """Who waits for a lock that this process holds, if that is the most specific thing known of it."""
    if reason == "outside_holder":  # Another of its own threads may be the holder.
        return state if state in graph.holders(state) else None
    if reason not in ("stuck", "went_on", "elsewhere") and not (
        state.quote and state.quote.cause == "straggler"
    ):
        return None
    callers = (node for node in graph.callers(state) if isinstance(node, ProcessState))
    return next(
        (caller for caller in callers if caller.wait.kind in LOCK_KINDS and (caller.lock or caller.quote)),
        None,
    )


def _is_unexplained(diagnosis: Diagnosis) -> bool:
    """Nothing shows why these processes do not advance. MPI_Init holds the GIL too, so that alone does not."""
    if diagnosis.reason == "gil_held":
        return any(map(suspects.lacks_source, diagnosis.subjects))
    return diagnosis.cause == "straggler" and diagnosis.reason in ("stuck", "elsewhere", "quoted")


def _without_presumed_waiters(graph: Graph, found: list[Diagnosis]) -> tuple[list[Diagnosis], Group]:
    doubtful = [each for each in found if _is_unexplained(each)]
    kept = [each for each in found if not _is_unexplained(each)]
    stuck = [state for each in doubtful for state in each.subjects]
    advancing = [each for each in kept if _advances(each)]
    working = [
        state
        for each in advancing
        if each.reason in ("slow", "busy", "unmeasured")
        for state in each.subjects
    ]
    guilty = set(
        suspects.guilty(
            stuck, graph, other_faults=len(advancing) < len(kept), working=working if advancing else None
        )
    )
    for each in doubtful:
        if group := [state for state in each.subjects if state in guilty]:
            kept.append(
                blame(
                    each.reason,
                    group,
                    inferred=each.reason in ("stuck", "elsewhere") and not _is_seen_behind(graph, group[0]),
                )
            )
    return kept, [state for state in stuck if state not in guilty]


def _is_seen_behind(graph: Graph, state: ProcessState) -> bool:
    """Whether more than names and source text shows that the job waits for this process."""
    if callers := graph.callers(state):
        waiters = (graph.inside[node] if isinstance(node, Collective) else [node] for node in callers)
        # In a log, a lock's holder is only guessed from the stacks.
        return any(
            each.wait.basis > Basis.SOURCE and (each.lock or each.wait.kind not in LOCK_KINDS)
            for group in waiters
            for each in group
        )
    return (
        len(graph.job.ranks) == 1
        or bool(state.snapshot.phase)
        or any(each.is_done for each in graph.job.ranks.values())
    )


def _clear_waiters_of_unseen_holders(job: JobState, found: list[Diagnosis]) -> None:
    """Where a lock's holder cannot be seen, another rank may be it. Those who wait for the lock are then innocent."""
    free = (
        state.wait.kind not in _WAITING or state.snapshot.liveness == "stopped" for state in job.processes
    )
    could_be_a_rank = bool(job.unobserved) or any(free)
    unobserved = {(snapshot.host, snapshot.pid) for snapshot in job.unobserved}
    for each in found:
        first = each.subjects[0] if each.reason == "outside_holder" else None
        holders = (
            {(first.snapshot.host, holder.pid) for holder in first.lock.holders}
            if first and first.lock
            else set()
        )
        if holders & unobserved or (could_be_a_rank and each.reason in ("lock_unexamined", "no_holder")):
            each.culprits = []


def _only_awaited_workers(graph: Graph, found: list[Diagnosis]) -> list[Diagnosis]:
    """In a job that is stalled, a rank that advances is a cause only if somebody waits for it."""
    kept = [each for each in found if not _advances(each)]
    for each in filter(_advances, found) if kept else ():
        if awaited := [state for state in each.subjects if graph.callers(state)]:
            kept.append(blame(each.reason, awaited))
    return kept or found


def _bounded(found: list[Diagnosis]) -> list[Diagnosis]:
    """The gravest first, and not too many of one cause: each costs a walk over all who wait for it."""
    kept = []
    found = sorted(found, key=lambda each: (_SEVERITY[each.cause], each.culprits[:1]))
    for _, of_one_cause in groupby(found, key=lambda each: each.cause):
        alike = list(of_one_cause)
        kept += alike[:_MOST_OF_A_CAUSE]
        kept[-1].more = alike[_MOST_OF_A_CAUSE:]
    return kept


def _add_waiters(graph: Graph, diagnosis: Diagnosis, presumed: Group) -> None:
    parts = (diagnosis, *diagnosis.more)
    culprits = {rank for each in parts for rank in each.culprits}
    nodes = [state for each in parts for state in each.subjects]
    nodes += [graph.job.ranks[rank] for rank in culprits if rank in graph.job.ranks]
    waiting = graph.waiting_for(nodes).union(presumed)
    if (
        not graph.job.coverage.progress
    ):  # A stack alone shows a wait, but never that a rank has stopped working.
        waiting = {state for state in waiting if state.wait.kind in _WAITING}
    found = (state for state in waiting if state.rank not in culprits and not state.snapshot.role)
    diagnosis.waiting = sorted(
        (state for state in found if state.snapshot.liveness != "unseen"), key=lambda state: state.rank
    )


def _closed_sets(graph: Graph, relevant: set[Collective | ProcessState]) -> tuple[list[Diagnosis], Group]:
    """Their diagnoses, and the processes in those sets that are not stuck yet."""
    found, unexplained, advancing = [], [], []
    for nodes in graph.closed_sets():
        group = cycles.processes_in(graph, nodes) if not nodes.isdisjoint(relevant) else []
        if not all(state.is_stuck for state in group):
            advancing += group
        elif group and (named := cycles.name_closed_set(graph, nodes)):
            found.append(named)
        else:
            unexplained += group
    if unexplained:
        found.append(cycles.odd_one_out(graph.job, unexplained) or Diagnosis("unknown", unexplained, []))
    return found, advancing


def find_roots(job: JobState) -> list[Diagnosis]:
    """The gravest first."""
    mismatch = rendezvous.mismatch(job)
    at_fault = set(mismatch.subjects if mismatch else ())
    graph = Graph(job, at_fault)
    relevant = graph.holding_up_startup()
    found, advancing = _closed_sets(graph, relevant)
    found += [mismatch] if mismatch else []
    found += _ends(
        graph,
        [
            state
            for state in job.processes
            if state in relevant and state not in graph.edges and state not in at_fault
        ],
    )
    _clear_waiters_of_unseen_holders(job, found)
    found, presumed = _without_presumed_waiters(graph, found)
    found = _bounded(_only_awaited_workers(graph, found))
    if not found and advancing and not presumed:
        found = [Diagnosis("in_step", advancing, [])]
    elif not found and (presumed or job.unobserved):
        found = [Diagnosis("unknown", presumed, [])]
    for diagnosis in found:
        _add_waiters(graph, diagnosis, presumed if diagnosis is found[0] else ())
    return found
