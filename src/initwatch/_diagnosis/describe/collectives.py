"""Words for what the ledgers of collectives show."""

from __future__ import annotations

from itertools import chain, islice

from ..._base import rank_sets
from ..._base.formatting import rank_list
from ..._model.claims import Wait
from ..._model.evidence import NEW_GROUPS, NOT_A_MEMBER, Operation
from ..ledgers import issued_as, root_of, step_at
from ..model import Diagnosis, Group, JobState, ProcessState, ranks_of
from .phrases import Words, by_wait, in_wait, line_of, members_of, names, says, who

_FIND_THE_BRANCH = "find the branch that only these ranks took"
_MOST_PARTIES = 4


def _members(text: str) -> str:
    runs = rank_sets.from_text(text)
    return f"ranks {members_of(runs)}" if runs else "all ranks"


def _group_name(group: str, states: Group) -> str:
    """`group tp`, or by its members if the job gave it no name."""
    records = (state.snapshot.ledger.group(group) for state in states if state.snapshot.ledger)
    record = next(filter(None, records), None)
    if record is None or record.title == "default_pg":
        return "the default group" if record else f"group {group.partition(':')[2]}"
    members = _members(record.members)
    return f"group {record.title}" if record.title else f"group {group.partition(':')[2]} ({members})"


def _number(wait: Wait, states: Group) -> str:
    if wait.group == NEW_GROUPS:
        return f"call {wait.number} of new_group"
    return f"number {wait.number} of {_group_name(wait.group, states)}"


def numbered(state: ProcessState) -> str:
    """`all_reduce, number 3 of group tp`, for a rank whose wait is in its ledger."""
    wait = state.wait
    operation = issued_as(state, wait.group, wait.number)
    name = "" if operation is None or wait.group == NEW_GROUPS else f"{operation.name}, "
    return name + _number(wait, [state])


def _issued(state: ProcessState, wait: Wait, all_issued: list[Operation]) -> str:
    """With just as much detail as tells it from the others."""
    operation = issued_as(state, wait.group, wait.number) or all_issued[0]
    if wait.group == NEW_GROUPS:
        members = _members(operation.size)
        return "a group that it is not in" if operation.size == NOT_A_MEMBER else f"a group of {members}"
    if len(set(all_issued)) == 1:
        return f"{operation.name} from root {root_of(state)}"
    shares_its_name = sum(other.name == operation.name for other in all_issued) > 1
    return f"{operation.name} of {operation.size}" if shares_its_name and operation.size else operation.name


def mismatched(found: Diagnosis, job: JobState) -> Words:
    wait, parties = found.awaited, found.parties[:_MOST_PARTIES]
    operations = list(filter(None, (issued_as(party[0], wait.group, wait.number) for party in parties)))
    most, *odd = (_issued(party[0], wait, operations) for party in parties)
    place, verb = _number(wait, parties[0]), "made" if wait.group == NEW_GROUPS else "issued"
    if found.culprits:
        summary = f"{rank_list(found.culprits)} {verb} {' or '.join(odd)} as {place}, the others {most}"
    else:
        summary = f"the ranks disagree: {names(parties[0])} {verb} {most} as {place}, but {names(parties[1])} {odd[0]}"
    told = "; ".join(f"{what} on {names(party)}" for what, party in zip((most, *odd), parties, strict=True))
    evidence = [
        f"{place} is {told}",
        *(
            f"{names(party[:1])} is in {line_of(party[0])}"
            for party in parties[:0:-1]
            if party[0].thread.frames
        ),
    ]
    if wait.group == NEW_GROUPS:
        return Words(
            summary, evidence, "call new_group on every rank, members or not, with the same ranks in order"
        )
    if len({operation.name for operation in operations}) == 1:
        return Words(summary, evidence, "find why the arguments differ, as with a last batch that is shorter")
    return Words(summary, evidence, f"{_FIND_THE_BRANCH}, or check that all ranks have as many batches")


def _awaited(found: Diagnosis) -> str:
    waiter = next((state for state in found.waiting if state.wait == found.awaited), None)
    return (
        numbered(waiter) if waiter and waiter.wait.group else f"the {found.awaited.call} that others wait in"
    )


def skipped(found: Diagnosis, job: JobState) -> Words:
    first = found.subjects[0]
    summary = f"{who(found.subjects, 'has', 'have')} gone on without issuing {_awaited(found)}"
    now = numbered(first) if first.wait.group else in_wait(first.wait)
    evidence = [
        f"it is in {now}, in {line_of(first)}",
        f"{says(ranks_of(found.related), 'has', 'have')} finished that collective before this one",
    ]
    return Words(
        summary, evidence, f"{_FIND_THE_BRANCH}: every member must issue every collective, in one order"
    )


def _step(state: ProcessState, position: int) -> str:
    step, ledger = step_at(state, position), state.snapshot.ledger
    assert step is not None and ledger is not None
    size = f" of {step.operation.size}" if step.operation.size else ""
    if not step.shape[0] or step.title:
        return f"{step.operation.name}{size} on {f'group {step.title}' if step.shape[0] else 'all ranks'}"
    lists = (
        [*islice(chain(*rank_sets.from_text(record.members) or ()), step.shape[0] + 1)]
        for record in ledger.groups
    )
    own = (
        members for members in lists if members[1:] and (len(members), members[1] - members[0]) == step.shape
    )
    return f"{step.operation.name}{size} on a group like {rank_list(next(own, [state.rank]))}"


def other_step(found: Diagnosis, job: JobState) -> Words:
    most, odd = (_step(party[0], found.position) for party in found.parties[:2])
    summary = f"{names(found.subjects)} issued {odd} where the others issued {most}"
    evidence = [
        f"the ranks' collectives are alike up to their number {found.position}, counted over all groups",
        f"{names(found.subjects[:1])} is now in {line_of(found.subjects[0])}",
    ]
    return Words(
        summary, evidence, f"{_FIND_THE_BRANCH}: every member must issue every collective, in one order"
    )


def absent(found: Diagnosis, job: JobState) -> Words:
    first = found.subjects[0]
    summary = (
        f"{who(found.subjects, 'waits', 'wait')} {in_wait(first.wait)}, and has not come to {_awaited(found)}"
    )
    evidence = [
        f"it is in {line_of(first)}",
        "; ".join(by_wait(found.subjects)) if found.subjects[1:] else "",
    ]
    if first.wait.kind == "gpu":
        step = f"suspect a kernel that does not end, or the GPU: `nvidia-smi` and `dmesg` on {first.snapshot.host}"
        return Words(summary, evidence, step)
    return Words(summary, evidence, "find the branch that only this rank took")


def awaited_of(culprit: ProcessState, waiters: Group) -> str:
    """Which collective the others wait in, if the ledgers say so."""
    ledger = culprit.snapshot.ledger
    waiter = min(
        (state for state in waiters[:64] if state.wait.group),
        key=lambda state: state.wait.number,
        default=None,
    )
    if waiter is None or ledger is None or ledger.issued(waiter.wait.group) >= waiter.wait.number:
        return ""
    members = waiter.wait.members
    is_member = isinstance(members, str) or any(culprit.rank in run for run in members)
    return f"rank {culprit.rank} has not issued {numbered(waiter)}" if is_member else ""


def missing_ledgers(states: Group) -> list[str]:
    errors = dict.fromkeys(error for state in states for error in state.snapshot.ledger_errors)
    return [f"missing: {error}" for error in errors][:2]
