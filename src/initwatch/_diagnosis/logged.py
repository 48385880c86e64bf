"""Weighs what only a log shows: ranks that have ended, and ranks that are missing from a wait.

A rank that times out is a victim, and stands in the graph as if it were still waiting. A rank that is absent
is an end of the graph. But a log shows the two sides unequally: one rank that has issued a collective too many
looks the same as all others failing to come. So those who are absent are blamed only if they are not the many.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from .._model.claims import PEER_KINDS, Basis, Wait
from .._model.logged import NETWORK_SETTING, LoggedRank
from .graph import Graph
from .model import Diagnosis, Group, JobState, Mismatch, ProcessState, blame, ranks_of

_MOST_DEATHS = 20
_BACKWARD = re.compile(r"(?:^|/)torch/autograd/(graph|__init__)\.py$")
_LOOPBACK = re.compile(r"localhost|127\.|::1")
_NOTHING = LoggedRank()


def told(state: ProcessState) -> LoggedRank:
    return state.logged or _NOTHING


def all_waits(job: JobState) -> list[LoggedRank]:
    """Those of ranks, and those of processes with no known rank."""
    ranked = [state.logged for state in job.ranks.values() if state.logged and state.logged.wait]
    return ranked + (job.log.unranked if job.log else [])


def _may_have_timed_out(state: ProcessState) -> bool:
    """An uncaught timeout gives status 1, and NCCL's watchdog aborts."""
    end = state.snapshot.exit
    return end is not None and (end.status == 1 or end.signal == "SIGABRT")


def failures(job: JobState) -> list[Diagnosis]:
    """The ranks that raised or died, and not because of a wait for others or at their launcher's hand."""
    own = [state for state in job.ranks.values() if not told(state).outcome]
    raised = defaultdict(list)
    for state in own:
        if failure := state.snapshot.failure:
            raised[failure.message.partition(":")[0]].append(state)
    ended = [
        each for each in own if each.snapshot.exit and not (each.snapshot.ended_by or each.snapshot.failure)
    ]
    died = [state for state in ended if not _may_have_timed_out(state)]
    if len(died) == len(job.ranks) > 1:  # Only something outside the job ends all of its ranks at once.
        return []
    found = [blame("died", [state]) for state in died[:_MOST_DEATHS]]
    # With no exit in the log, the exception may have been caught.
    found += [blame("raised", group, inferred=not group[0].snapshot.exit) for group in raised.values()]
    outcomes = {each.outcome for each in all_waits(job)}
    if not found and len(ended) == 1 and outcomes == {"lost_peer"}:
        found = [blame("died", ended, inferred=True)]
    if found:
        blamed = {state for each in found for state in each.subjects}
        found[0].related = [each for each in job.ranks.values() if each.snapshot.exit and each not in blamed]
    return found[:_MOST_DEATHS]


def unexplained(job: JobState) -> list[int]:
    """Ranks of which the log has lines, but none that says where they were."""
    return [
        state.rank
        for state in job.ranks.values()
        if not (
            state.thread.frames or state.thread.call or state.quote or told(state).wait or told(state).absence
        )
    ]


def presume_backward_waits(job: JobState) -> None:
    """DDP waits inside `backward()`, but so does a rank that computes there. At one instant, most ranks would not."""
    ranks = job.ranks.values()
    open_waits = [state for state in ranks if state.wait.kind not in PEER_KINDS and not state.quote]
    inside = [
        each for each in open_waits if each.thread.frames and _BACKWARD.search(each.thread.frames[-1].file)
    ]
    elsewhere = len(open_waits) - len(inside)
    if 2 * len(inside) > len(ranks) or 0 < 2 * elsewhere <= len(ranks):
        for state in inside:
            state.wait = Wait("peers", Basis.NAME, "backward", state.wait.where)


def cut_off_from_store(job: JobState) -> Diagnosis | None:
    """Ranks that could not connect to a store that was there. If most could not, the fault may be its host's."""
    cut_off = [state for state in job.ranks.values() if told(state).store]
    if not cut_off or job.log is None or not job.log.has_store:
        return None
    size = len(job.ranks) + len(job.unobserved)
    dial_themselves = all(_LOOPBACK.match(told(state).store) for state in cut_off)
    return blame("cut_off", cut_off) if dial_themselves or 2 * len(cut_off) <= size else None


def odd_network(job: JobState) -> Diagnosis | None:
    """NCCL's ranks must all use one network. A host whose InfiniBand is down falls back to sockets alone."""
    snapshots = [*(state.snapshot for state in job.ranks.values()), *job.unobserved]
    values = {
        each.rank: each.settings[NETWORK_SETTING] for each in snapshots if NETWORK_SETTING in each.settings
    }
    counts = Counter(values.values()).most_common()
    if len(counts) < 2:
        return None
    right, most = counts[0]
    odd = [rank for rank, value in values.items() if value != right]
    is_clear = most > len(odd) + len(snapshots) - len(values)
    subjects = [job.ranks[rank] for rank in odd if rank in job.ranks]
    return Diagnosis(
        "mismatch", subjects, odd if is_clear else [], mismatch=Mismatch("NCCL network", odd, values, right)
    )


def _is_to_blame(group: Group, graph: Graph) -> bool:
    if told(group[0]).absence == "named":
        return True
    waiters = graph.waiting_for(group).difference(group)
    return len(group) <= len(waiters) + (len(graph.job.log.unranked) if graph.job.log else 0)


def weigh_absences(graph: Graph, found: list[Diagnosis]) -> list[Diagnosis]:
    """Keeps those of the absent ranks that somebody waits for, unless they are the many."""
    absent = [state for each in found if each.reason == "not_come" for state in each.subjects]
    if not absent:
        return found
    kept = [each for each in found if each.reason != "not_come"]
    has_unranked = bool(graph.job.log and graph.job.log.unranked)
    awaited = [each for each in absent if graph.callers(each) or has_unranked]
    # Where an error names the missing ranks, the silence of others adds nothing: they may have come and gone.
    awaited = [each for each in absent if told(each).absence == "named"] or awaited
    if awaited and _is_to_blame(awaited, graph):
        is_inferred = any(told(state).absence not in ("named", "counted") for state in awaited)
        return [*kept, Diagnosis("not_come", awaited, ranks_of(awaited), is_inferred)]
    return kept or [Diagnosis("unknown", [], [], related=awaited)]
