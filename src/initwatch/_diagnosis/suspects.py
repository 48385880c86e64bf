"""Decides about processes that are stuck for no reason that can be seen.

Such a process is the culprit, or else it waits for the culprit in a way that initwatch does not know. So it
is blamed only on a further sign: others are seen to wait for it or to be ahead of it, or it plainly sleeps.
The rest are presumed to be waiting.
"""

from __future__ import annotations

import math
from collections import defaultdict

from .._model.claims import Kinds
from .._model.evidence import Coverage
from .._waits.from_source import running_line
from .._waits.places import positions
from .graph import Graph
from .model import Group, JobState, ProcessState

# Any of these may be how the job waits for other ranks.
_UNRECOGNISED: Kinds = frozenset({"unknown", "polling", "process", "pipe", "event_loop", "accept"})


def lacks_source(state: ProcessState) -> bool:
    """A native wait among ranks shows only in the source, so without that it cannot be ruled out."""
    return state.wait.kind == "unknown" and not running_line(state.thread)


def _majority_in_one_wait(suspects: Group, job: JobState) -> set[ProcessState]:
    """When most ranks stand at the same place, an unrecognised wait there does not make them guilty.

    With ranks out of sight, half of those in sight may be part of such a majority.
    """
    least = (len(job.ranks) + 1) // 2 if job.unobserved else len(job.ranks) // 2 + 1
    parties = defaultdict(set)
    for state in suspects if len(suspects) >= least else ():
        is_only_idling = state.wait.kind == "polling" and state.thread.loop == "endless"
        if state.wait.kind in _UNRECOGNISED and not is_only_idling:
            parties[positions(state.thread.frames)].add(state)
    return next((party for party in parties.values() if len(party) >= least), set())


def _may_lead_on(state: ProcessState, coverage: Coverage) -> bool:
    """Its wait may well be for another process of the job. In a log, no source is the rule and says nothing."""
    return state.wait.kind == "process" or (coverage.kernel and lacks_source(state))


def _since_progress(state: ProcessState) -> float:
    checkpoint = state.snapshot.quiet_sec if state.has_checkpoint else math.inf
    return (
        0.0 if state.snapshot.paused else min(checkpoint, state.progress.age if state.progress else math.inf)
    )


def _left_behind(suspects: Group, working: Group) -> Group:
    """Beside ranks that are still within their period."""
    # Ranks that fell quiet at about one time are in step, though some have lapsed and some not yet.
    latest = min(map(_since_progress, working), default=math.inf)
    # A rank that has set itself a much shorter period than theirs has said that it should not take this long.
    longest = min((state.stall_after for state in working), default=0.0)
    return [
        state
        for state in suspects
        if (state.wait.kind == "sleep" and state.idle - latest >= 0.75 * state.stall_after)
        or 2 * state.stall_after < longest
    ]


def _odd_among_themselves(suspects: Group) -> Group:
    """Those in a phase that another has finished, or else those in one long sleep, unless that is all of them."""
    finished = {
        name for state in suspects for name in state.snapshot.passed if name not in state.snapshot.phase
    }
    behind = [
        state
        for state in suspects
        if finished.intersection(state.snapshot.phase).difference(state.snapshot.passed)
    ]
    sleepers = [state for state in suspects if state.wait.kind == "sleep"]
    return next((odd for odd in (behind, sleepers) if 0 < len(odd) < len(suspects)), [])


def guilty(suspects: Group, graph: Graph, *, other_faults: bool, working: Group | None) -> Group:
    """`working`: the ranks that advance, or None if there are none and none is still to arrive."""
    job = graph.job
    if (
        len(job.processes) == 1
        and suspects
        and (suspects[0].quote or (job.coverage.progress and not job.unobserved))
    ):
        return suspects
    is_anyone_ahead = any(state.is_done for state in job.ranks.values())
    if graph.edges or is_anyone_ahead:
        excused = _majority_in_one_wait(suspects, job)
        awaited = [
            state
            for state in suspects
            if state not in excused
            and (is_anyone_ahead or graph.callers(state) or state.wait.kind == "sleep")
        ]
        likely = [state for state in awaited if not _may_lead_on(state, job.coverage)]
        return likely if likely or other_faults or working is not None else awaited
    if other_faults or not job.coverage.progress:
        return []
    if working is not None:
        return _left_behind(suspects, working)
    # With ranks out of sight, those in sight may all be at fault.
    return _odd_among_themselves(suspects) or [
        state for state in suspects if job.unobserved and state.wait.kind == "sleep"
    ]
