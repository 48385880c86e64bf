"""Words for findings about several ranks: a group that cannot form, a cycle, or a divergence."""

from __future__ import annotations

from collections import defaultdict

from ..._base.formatting import rank_list
from ..cycles import assumes_the_world
from ..model import Diagnosis, Group, JobState, Mismatch, ProcessState, ranks_of
from ..rendezvous import address_of, is_connected
from .collectives import numbered
from .phrases import Words, by_wait, differences, in_wait, name_of, names, says, who

_FIND_THE_BRANCH = (
    "find the branch that sent them different ways, such as a cache that only some ranks found warm"
)


def _differences(group: Group) -> list[str]:
    return differences([state.snapshot for state in group])


def _wrong_rank(found: Mismatch, job: JobState) -> tuple[str, str]:
    ranks = found.culprits
    if found.setting == "rank argument":
        claim = found.values[ranks[0]]
        sharing = rank_list(rank for rank, value in found.values.items() if value == claim)
        return (
            f"{says(ranks, 'joins', 'join')} as rank {claim}, which is taken",
            f"{sharing} all pass rank={claim} to torch",
        )
    second = next(snapshot for snapshot in job.surplus if snapshot.rank == ranks[0])
    if found.setting == "rank outside":
        summary = (
            f"{says(ranks, 'is', 'are')} outside the world of {len(job.ranks) + len(job.unobserved)} ranks"
        )
        return summary, f"pid {second.pid} claims rank {second.rank}"
    first = job.ranks[second.rank].snapshot
    both = (
        f"pid {first.pid} on {first.host} and pid {second.pid} on {second.host} both claim rank {first.rank}"
    )
    return f"{says(ranks, 'is', 'are')} claimed twice", both


def mismatch(found: Diagnosis, job: JobState) -> Words:
    wrong, settings = found.mismatch, _differences(list(job.ranks.values()))
    assert wrong is not None
    if not wrong.right:
        summary, fact = _wrong_rank(wrong, job)
        gaps = [state.rank for state in found.subjects if state.liveness == "unseen"]
        step = "give each process a rank of its own, from 0 to the world size less one, and restart"
        return Words(summary, [fact, f"nobody claims {rank_list(gaps)}" if gaps else "", *settings], step)
    parties = defaultdict(list)
    for rank, value in wrong.values.items():
        parties[value].append(rank)
    told = "; ".join(f"{value} on {rank_list(ranks)}" for value, ranks in list(parties.items())[:5])
    what, odd = wrong.setting, wrong.values[wrong.culprits[0]]
    summary = (
        f"{says(wrong.culprits, 'has', 'have')} {what} {odd}, not {wrong.right}, so the group cannot form"
    )
    return Words(summary, [f"{what} is {told}", *settings], f"give every rank the same {what}, and restart")


def no_store(found: Diagnosis, job: JobState) -> Words:
    forming, (host, port) = found.subjects, address_of(found.subjects[0])
    cut_off = [state for state in forming if not is_connected(state)]
    listener = next((state.snapshot for state in forming if f"*:{port}" in state.snapshot.endpoints), None)
    if listener is None and len(cut_off) == len(forming):
        summary = (
            f"{who(cut_off, 'finds', 'find')} nobody listening at {host}:{port}, so the group cannot form"
        )
        step = "start rank 0 or the launcher's store there, or correct MASTER_ADDR and MASTER_PORT"
    else:
        summary = f"{who(cut_off, 'has', 'have')} no connection to the store at {host}:{port}"
        step = f"check that {host} names the host of rank 0 from everywhere, and that port {port} is open"
    evidence = [f"no connection to port {port} is established from {names(cut_off)}"]
    if listener is not None:
        evidence.append(f"rank {listener.rank} listens on port {port} on {listener.host}")
    return Words(summary, evidence + _differences(forming), step)


def rank_cycle(found: Diagnosis, job: JobState) -> Words:
    evidence = ["a cycle: " + "; ".join(by_wait(found.subjects, most=6))]
    step = "have the ranks take locks, send and enter collectives in one order; this will not clear by itself"
    return Words(who(found.subjects, "waits for itself", "wait for each other"), evidence, step)


def _parties(found: Diagnosis) -> list[str]:
    return [f"{rank_list(ranks_of(party))} {_in(party[0])}" for party in found.parties[:6]]


def _in(state: ProcessState) -> str:
    return f"in {numbered(state)} ({state.wait.where})" if state.wait.group else in_wait(state.wait)


def _call(state: ProcessState) -> str:
    return f"{numbered(state)}," if state.wait.group else name_of(state.wait)


def diverged(found: Diagnosis, job: JobState) -> Words:
    told, most = _parties(found), found.parties[0][0]
    if found.culprits:
        odd = [party for party in found.parties if party[0].rank in found.culprits]
        names = " or ".join(_call(party[0]) for party in odd[:3])
        summary = f"{says(found.culprits, 'is', 'are')} in {names} while the others are in {_call(most).rstrip(',')}"
    else:
        summary = f"the ranks are in different collectives: {told[0]}, but {told[1]}"
    evidence = ["; ".join(told), *_differences(found.subjects)]
    if assumes_the_world(found.subjects):
        evidence.append("stacks do not show process groups: this holds if the calls are on the same one")
    return Words(summary, evidence, _FIND_THE_BRANCH)


def odd_one_out(found: Diagnosis, job: JobState) -> Words:
    most, odd = found.parties
    others = f"{who(most, 'waits', 'wait')} in {name_of(most[0].wait)}"
    summary = f"{who(odd, 'is', 'are')} alone {in_wait(odd[0].wait)}, while {others}"
    evidence = ["; ".join(_parties(found)), "the members of these collectives could not be seen"]
    return Words(summary, evidence, _FIND_THE_BRANCH)


def in_step(found: Diagnosis, job: JobState) -> Words:
    summary = "the ranks are passing through collectives, or have only just entered one"
    return Words(summary, ["; ".join(by_wait(found.subjects))], "wait")


def may_loop(found: Diagnosis, job: JobState) -> Words:
    summary = (
        f"the ranks are passing through one wait in a loop, or are stuck in it: {by_wait(found.subjects)[0]}"
    )
    fact = "nobody is missing, and their loop changes nothing that can be seen from here"
    return Words(
        summary,
        [fact],
        "look at the job's own output; with initwatch.checkpoint() in that loop, it would show",
    )
