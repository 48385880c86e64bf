"""Runs the stages of the diagnosis."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from msgspec import structs

from .._model.claims import PEER_KINDS
from .._model.evidence import LIVE, Coverage, Snapshot
from .._model.report import CAUSES, Finding, Quote, State
from .._waits.places import positions
from . import endings
from .describe import describe
from .graph import Graph
from .model import Diagnosis, JobState, ProcessState
from .roots import find_roots
from .summary import summarise
from .suspects import lacks_source


def state_of(findings: Sequence[Finding]) -> State:
    return CAUSES[findings[0].cause] if findings else "progressing"


def diagnose(
    snapshots: Sequence[Snapshot],
    world_size: int | None,
    *,
    coverage: Coverage = LIVE,
    unobserved: Collection[int] = (),
    quotes: Mapping[int, Quote] | None = None,
    alone: bool = False,
    impatience: float | None = None,
) -> list[Finding]:
    """The root causes, the gravest first.

    `unobserved`: ranks whose snapshots are to be passed over, since nobody looked at them or not wholly.
    `alone`: this is one rank's own view of its job.
    `impatience`: take this many seconds without progress for a stall, and mark the findings as provisional.
    """
    job, passed_over = JobState({}, [], [], [], world_size, coverage, alone), set(unobserved)
    for snapshot in sorted(snapshots, key=lambda each: each.rank):
        stall_after = snapshot.period or math.inf
        if impatience is not None and not snapshot.paused:
            stall_after = min(stall_after, impatience)
        state = summarise(snapshot, coverage, stall_after, (quotes or {}).get(snapshot.rank))
        if snapshot.role:
            job.others.append(state)
        elif snapshot.rank in passed_over:
            job.unobserved.append(snapshot)
        elif snapshot.rank in job.ranks or (world_size is not None and snapshot.rank >= world_size):
            job.surplus.append(snapshot)
        else:
            job.ranks[snapshot.rank] = state
    _share_waits(job.processes)
    if failures := endings.first_to_go(job):
        return [describe(each, job) for each in _with_survivors(failures, job)]
    return [structs.replace(describe(each, job), provisional=impatience is not None) for each in _stalls(job)]


def _stalls(job: JobState) -> list[Diagnosis]:
    job.unobserved += [job.ranks.pop(rank).snapshot for rank in _too_little_seen(job)]
    return find_roots(job)


def _share_waits(states: Sequence[ProcessState]) -> None:
    """A process whose source could not be read is in the same wait as another with the same stack."""
    if unread := [
        state
        for state in states
        if state.snapshot.liveness in ("alive", "frozen") and not state.quote and lacks_source(state)
    ]:
        waits = {
            state.thread.frames: state.wait
            for state in states
            if state.wait.kind in PEER_KINDS and state.thread.frames
        }
        by_stack = {positions(frames): wait for frames, wait in waits.items()}
        for state in unread if by_stack else ():
            state.wait = by_stack.get(positions(state.thread.frames), state.wait)


def _too_little_seen(job: JobState) -> list[int]:
    """Ranks that may be waiting like the rest, for all that is known of them."""
    states = job.ranks.values()
    # When a hook has seen the whole group form, a rank that was never heard from runs all the same.
    has_formed = any(
        state.snapshot.automatic
        and (
            "MPI_Init" in state.snapshot.passed
            or (state.rank == 0 and "init_process_group" in state.snapshot.passed)
        )
        for state in states
    )
    unheard = [state.rank for state in states if has_formed and state.snapshot.liveness == "unseen"]
    # With no stack, holding the GIL sets a rank apart only if no rank holds it in a wait for others.
    ordinary = {"alive", *(state.snapshot.liveness for state in states if state.wait.kind == "mpi_init")} - {
        "stopped"
    }
    blank = [
        state.rank
        for state in states
        if state.wait.kind == "unknown" and not state.thread.frames and not state.quote
        and state.snapshot.liveness in ordinary and state.is_stuck and not state.is_done
    ]  # fmt: skip
    found = unheard + (blank if len(states) > 1 or not job.coverage.progress else [])
    return sorted(set(found).difference(snapshot.rank for snapshot in job.surplus))


def _with_survivors(failures: list[Diagnosis], job: JobState) -> list[Diagnosis]:
    living = {
        rank: state
        for rank, state in job.ranks.items()
        if state.snapshot.ending_sec is None and not endings.has_gone_wrong(state.snapshot)
    }
    survivors = structs.replace(job, ranks=living, surplus=[], unobserved=[], world_size=None)
    failures[0].waiting = [node for node in Graph(survivors).edges if isinstance(node, ProcessState)]
    if failures[0].culprits and endings.points_at_another_rank(job.ranks[failures[0].culprits[0]].snapshot):
        # This rank may have timed out waiting for another, so also look for stalls among the survivors.
        return failures + [
            each for each in _stalls(survivors) if each.culprits and CAUSES[each.cause] == "stalled"
        ]
    return failures
