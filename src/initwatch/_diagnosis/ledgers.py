"""Compares the ledgers of ranks that wait only for each other, to find the one that left the common sequence.

Counting who stands where is not enough. A rank that skips a broadcast goes on with those that have received it,
and leaves the root alone behind. So each rule here asks what the ranks have issued, and only then how many agree.
"""

from __future__ import annotations

from collections import defaultdict

from .._base import rank_sets
from .._model.evidence import NEW_GROUPS, NOT_A_MEMBER, GroupRecord, Operation
from .graph import Collective, Graph, Node
from .model import Diagnosis, Group, ProcessState, blame, by_rank, ranks_of


def issued_as(state: ProcessState, group: str, number: int) -> Operation | None:
    ledger = state.snapshot.ledger
    return None if ledger is None else ledger.operation(group, number)


def root_of(state: ProcessState) -> str:
    """The recorder leaves a broadcast's root out, but the frame of a rank that is still in the call has it."""
    return state.thread.facts.get("root", "")


def _place_outsiders(parties: dict[object, list[ProcessState]], number: int) -> None:
    """A rank does not know the members of a group that it is not in. It agrees with any list that leaves it out."""
    lists = [each for each in parties if isinstance(each, Operation) and each.size not in ("", NOT_A_MEMBER)]
    lists.sort(key=lambda each: -len(parties[each]))
    for state in parties.pop(outside := Operation(number, "new_group", NOT_A_MEMBER), []):
        fitting = (
            each
            for each in lists
            if not any(state.rank in run for run in rank_sets.from_text(each.size) or ())
        )
        parties[next(fitting, outside)].append(state)


def _parties(graph: Graph, collective: Collective) -> list[list[ProcessState]]:
    """Its members by what each has issued under its number, the largest party first."""
    by_operation: dict[object, list[ProcessState]] = defaultdict(list)
    for state in graph.members(collective):
        if operation := issued_as(state, collective.group, collective.number):
            by_operation[operation].append(state)
    if collective.group == NEW_GROUPS:
        _place_outsiders(by_operation, collective.number)
    if len(by_operation) == 1 and all(map(root_of, graph.inside[collective])):
        by_operation.clear()
        for state in graph.inside[collective]:
            by_operation[root_of(state)].append(state)
    return sorted(by_operation.values(), key=lambda party: (-len(party), party[0].rank))


def _mismatched(graph: Graph, collective: Collective) -> Diagnosis | None:
    parties = _parties(graph, collective)
    if len(parties) < 2:
        return None
    # On a tie nobody is named, nor if the ranks out of sight could make one.
    is_clear = len(parties[0]) - len(parties[1]) > len(graph.job.unobserved)
    odd = [state for party in parties[1:] for state in party] if is_clear else []
    subjects = by_rank({*graph.inside[collective], *odd})
    return Diagnosis(
        "mismatched", subjects, ranks_of(odd), parties=parties, awaited=graph.inside[collective][0].wait
    )


def _is_alike(record: GroupRecord, other: GroupRecord) -> bool:
    """The same group, or one that does the same job for other ranks, as each tensor-parallel group does."""
    if record.name == other.name and record.members == other.members:
        return True
    ours, theirs = (rank_sets.from_text(each.members) or () for each in (record, other))
    is_same_size = 0 < sum(map(len, ours)) == sum(map(len, theirs))
    return is_same_size and record.title == other.title and not any(theirs[0][0] in run for run in ours)


def _has_got_past(state: ProcessState, record: GroupRecord, number: int) -> bool:
    ledger = state.snapshot.ledger
    return ledger is not None and any(
        each.issued == number and ledger.has_finished(each.name, number) and _is_alike(record, each)
        for each in ledger.groups
    )


def _skipped(graph: Graph, collective: Collective, cycle: list[Collective]) -> Diagnosis | None:
    """Ranks that finished this collective before they came to the next show that it belongs there."""
    waiters = graph.inside[collective]
    ledger = waiters[0].snapshot.ledger
    if ledger is None or (record := ledger.group(collective.group)) is None:
        return None
    absent = [node for node in graph.edges[collective] if isinstance(node, ProcessState)]
    later = (state for other in cycle if other != collective for state in graph.inside[other])
    past = [
        state for state in later if state not in absent and _has_got_past(state, record, collective.number)
    ]
    if not past or len(waiters) + len(past) <= len(absent) + len(graph.job.unobserved):
        return None
    is_direct = not set(past).isdisjoint(graph.members(collective))
    return Diagnosis(
        "skipped", absent, ranks_of(absent), inferred=not is_direct, related=past, awaited=waiters[0].wait
    )


def out_of_sequence(graph: Graph, nodes: set[Node]) -> Diagnosis | None:
    """For a set that waits only for itself."""
    cycle = [node for node in nodes if isinstance(node, Collective) and node.group]
    cycle.sort(
        key=lambda each: (each.group != NEW_GROUPS, each.number, each.group, graph.inside[each][0].rank)
    )
    if found := next(filter(None, (_mismatched(graph, each) for each in cycle)), None):
        return found
    skips = list(filter(None, (_skipped(graph, each, cycle) for each in cycle)))
    return skips[0] if len({tuple(each.culprits) for each in skips}) == 1 else None


def absent(graph: Graph, group: Group) -> Diagnosis | None:
    """For ranks that wait in a way that leads nowhere, such as for their GPU, while the ledger shows them missing.

    They may also be in a collective that no ledger has, with good reason. So they must be the fewer.
    """
    callers = [node for state in group for node in graph.callers(state)]
    collectives = {node for node in callers if isinstance(node, Collective) and node.group}
    missed = [state for state in group if not collectives.isdisjoint(graph.callers(state))]
    waiters = [state for each in sorted(collectives, key=str) for state in graph.inside[each]]
    # With nothing unfinished in its ledger, a rank's GPU has only its own work to do.
    is_own_gpu = all(state.wait.kind == "gpu" and state.snapshot.ledger is not None for state in missed)
    if not missed or graph.job.unobserved or len(group) >= len(waiters) + is_own_gpu:
        return None
    found = blame("absent", missed, inferred=True)
    found.awaited = waiters[0].wait
    return found
