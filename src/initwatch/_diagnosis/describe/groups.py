"""Words for findings about several ranks: a group that cannot form, a cycle, or no culprit at all."""

from __future__ import annotations

from collections import defaultdict

from ..._base.formatting import rank_list, seconds
from ..._model.claims import PEER_KINDS
from ..._waits.places import positions
from ..model import Diagnosis, Group, JobState, Mismatch, ranks_of
from ..rendezvous import address_of, is_connected
from .phrases import (
    LOOK_AGAIN,
    Words,
    by_wait,
    differences,
    hosts_of,
    in_wait,
    name_of,
    says,
    unobserved,
    who,
)

_FIND_THE_BRANCH = (
    "find the branch that sent them different ways, such as a cache that only some ranks found warm"
)
_NOTHING_ELSE = "no rank is missing, stopped, or seen waiting for a lock, a file or a socket"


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
    wrong, settings = found.mismatch, _differences(job.processes)
    assert wrong is not None
    if not wrong.right:
        summary, fact = _wrong_rank(wrong, job)
        gaps = [state.rank for state in found.subjects if state.snapshot.liveness == "unseen"]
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
    evidence = [f"no connection to port {port} is established from {rank_list(ranks_of(cut_off))}"]
    if listener is not None:
        evidence.append(f"rank {listener.rank} listens on port {port} on {listener.host}")
    return Words(summary, evidence + _differences(forming), step)


def rank_cycle(found: Diagnosis, job: JobState) -> Words:
    evidence = ["a cycle: " + "; ".join(by_wait(found.subjects, most=6))]
    step = "have the ranks take locks, send and enter collectives in one order; this will not clear by itself"
    return Words(who(found.subjects, "waits for itself", "wait for each other"), evidence, step)


def _parties(found: Diagnosis) -> list[str]:
    return [f"{rank_list(ranks_of(party))} {in_wait(party[0].wait)}" for party in found.parties[:6]]


def diverged(found: Diagnosis, job: JobState) -> Words:
    told, most = _parties(found), found.parties[0][0]
    if found.culprits:
        odd = [party for party in found.parties if party[0].rank in found.culprits]
        names = " or ".join(name_of(party[0].wait) for party in odd[:3])
        summary = (
            f"{says(found.culprits, 'is', 'are')} in {names} while the others are in {name_of(most.wait)}"
        )
    else:
        summary = f"the ranks are in different collectives: {told[0]}, but {told[1]}"
    evidence = ["; ".join(told), *_differences(found.subjects)]
    if any(state.wait.members == "default" and state.wait.kind == "collective" for state in found.subjects):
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


def _advice(group: Group, job: JobState) -> str:
    """The fabric is a suspect only if all wait for each other at one place, and something lies between them."""
    if any(state.wait.kind not in PEER_KINDS for state in group):
        return "read the stacks below: initwatch does not know what these lines wait for"
    if len(set(map(positions, {state.thread.frames for state in group}))) > 1:
        return "compare the stacks below: the ranks wait at different places, so they may be out of step"
    if any(state.snapshot.gpu for state in group):
        return "suspect the fabric or the driver: compare the hosts, and run again with NCCL_DEBUG=INFO"
    step = "check that every rank passes the same group, and has made the same calls before this one"
    if len({state.snapshot.host for state in group}) > 1:
        return f"{step}; then suspect the network between the hosts"
    return (
        step
        if job.coverage.kernel
        else f"check that no rank is missing from the log, and {step.removeprefix('check ')}"
    )


def _ruled_out(group: Group, job: JobState) -> list[str]:
    snapshots = [state.snapshot for state in job.processes]
    idle = seconds(min(min(state.idle, state.snapshot.quiet_sec) for state in group))
    limit = ", as far as could be seen" if any(snapshot.missing for snapshot in snapshots) else ""
    lines = [f"ruled out: {_NOTHING_ELSE}{limit}; no progress for {idle}"]
    if any(snapshot.settings for snapshot in snapshots):
        lines += differences(snapshots) or [
            f"the group's settings and library versions agree ({hosts_of(snapshots)})"
        ]
    return lines


def unknown(found: Diagnosis, job: JobState) -> Words:
    group = sorted({*found.subjects, *found.waiting}, key=lambda state: state.rank)
    if not group:
        summary = f"{says([each.rank for each in job.unobserved], 'has', 'have')} not finished initialization"
        return Words(summary, [unobserved(job)[0]], unobserved(job)[1])
    if job.alone:
        step = (
            "read the other ranks' reports: the one that is not here is the culprit. A Monitor compares them"
        )
        summary = f"{who(group, 'waits', 'wait')} {in_wait(group[0].wait)} for other ranks"
        return Words(summary, ["one rank alone cannot see which rank is missing"], step)
    places = by_wait(group, most=2)
    summary = f"no culprit can be named: {'; '.join(places)}"
    if job.unobserved:
        gap, step = unobserved(job)
        return Words(f"{summary}; {gap}", ["no rank that was looked at is seen to hold the others up"], step)
    if job.coverage.kernel:
        return Words(summary, _ruled_out(group, job), _advice(group, job))
    if len(group) == 1:
        step = "dump the other ranks too, with `py-spy dump --nonblocking --pid PID`, and give all dumps"
        return Words(
            summary, [f"the log has the stacks of one rank, which is {in_wait(group[0].wait)}"], step
        )
    if all(state.wait.kind in PEER_KINDS for state in group):
        fact = "every rank in the log waits for other ranks; stacks do not show whether the job has more"
        return Words(summary, [fact], _advice(group, job))
    fact = (
        "stacks do not show whether these wait for other ranks: a native call, such as mpi4py's, has no frame"
    )
    return Words(summary, [fact], f"read the source at these lines, or run {LOOK_AGAIN}")
