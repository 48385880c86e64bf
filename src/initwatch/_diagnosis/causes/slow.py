"""A process that advances, or may. None of these is a stall."""

from __future__ import annotations

from collections.abc import Callable

from ..._base.formatting import seconds
from ..model import Diagnosis, JobState, ProcessState, Rule
from ..phrases import Words, activity, by_wait, in_phase, lately, line_of, shared_place, who


def _only_shows(kind: str) -> Callable[[ProcessState], bool]:
    def applies(state: ProcessState) -> bool:
        has_recent_checkpoint = state.snapshot.quiet_sec < state.stall_after and state.has_checkpoint
        if state.progress is None or has_recent_checkpoint:
            return False
        return kind == ("unmeasured" if state.progress.is_unawaited else state.progress.kind)

    return applies


UNMEASURED = Rule("unmeasured", "progress", _only_shows("unmeasured"))


def say_unmeasured(found: Diagnosis, job: JobState) -> Words:
    first = found.subjects[0]
    assert first.progress is not None
    at = f" at {shared_place(found.subjects)}" if first.wait.where else ""
    why = first.progress.target
    if first.progress.is_unawaited:
        why = f"its child, {why}, is busy, but it is not seen to wait for that"
    summary = f"{who(found.subjects, 'may', 'may')} be slow or stuck{at}: {why}"
    step = "read its stack below" + (
        "" if job.is_hooked else "; with initwatch.checkpoint() there, progress would show"
    )
    return Words(summary, [f"it is in {line_of(first)}; whether that advances cannot be seen"], step)


BUSY = Rule("busy", "progress", _only_shows("cpu"))


def say_busy(found: Diagnosis, job: JobState) -> Words:
    group, first = found.subjects, found.subjects[0]
    assert first.progress is not None
    how = ", holding the GIL" if first.snapshot.liveness == "frozen" else ""
    summary = (
        f"{who(group, 'is', 'are')} computing ({shared_place(group)}); an endless loop would look the same"
    )
    step = "wait" if job.is_hooked else "wait, and call initwatch.checkpoint() in that loop to be sure"
    if any(state.is_stuck for state in found.waiting):
        step = (
            "others have waited a whole period for it: read its stack below, and check that the loop can end"
        )
    return Words(summary, [f"it is {activity(first.progress)}{how}, in {line_of(first)}"], step)


def _sign_of_life(state: ProcessState) -> str:
    snapshot, where = state.snapshot, in_phase(state.snapshot)
    has_lapsed = snapshot.quiet_sec >= state.stall_after
    if snapshot.paused:
        return f"inside initwatch.pause(){where}"
    if state.progress is not None and (state.progress.kind not in ("cpu", "unmeasured") or has_lapsed):
        return lately(state.progress)
    if snapshot.liveness == "unreachable":
        return f"out of reach for {seconds(snapshot.silent_sec)}, less than its period"
    if has_lapsed:
        return f"not yet watched for a whole period{where}"
    if state.has_checkpoint and not (snapshot.automatic or snapshot.role):
        return f"within the period{where}, with a checkpoint {seconds(snapshot.quiet_sec)} ago"
    if snapshot.role or snapshot.automatic:
        return f"within the period{where}, with no progress seen yet"
    return f"within the period{where}, armed {seconds(snapshot.elapsed_sec)} ago with no progress seen yet"


SLOW = Rule("slow", "progress", lambda state: not state.is_stuck)


def say_slow(found: Diagnosis, job: JobState) -> Words:
    # A rank that moves bytes comes first, since a file and a rate say the most.
    group = found.subjects[:64]
    shown = sorted(group, key=lambda state: not state.progress or state.progress.kind in ("moved", "cpu"))[:3]
    evidence = [f"{who([state], 'is', 'are')} {_sign_of_life(state)}" for state in shown]
    summary = f"{who(found.subjects, 'is', 'are')} slow: {_sign_of_life(shown[0])}"
    return Words(summary, evidence, "wait; if this is too slow, look at what it is doing")


def say_in_step(found: Diagnosis, job: JobState) -> Words:
    summary = "the ranks are passing through collectives, or have only just entered one"
    return Words(summary, ["; ".join(by_wait(found.subjects))], "wait")


def say_may_loop(found: Diagnosis, job: JobState) -> Words:
    summary = (
        f"the ranks are passing through one wait in a loop, or are stuck in it: {by_wait(found.subjects)[0]}"
    )
    fact = "nobody is missing, and their loop changes nothing that can be seen from here"
    return Words(
        summary,
        [fact],
        "look at the job's own output; with initwatch.checkpoint() in that loop, it would show",
    )
