"""Words for the causes that lie in one process."""

from __future__ import annotations

import re

from ..._base.formatting import rank_list, seconds
from ..._model.claims import LOCK_KINDS, PEER_KINDS
from ..._model.report import INFERRED
from ..causes import thread_cycle
from ..model import Diagnosis, Group, JobState, ProcessState, ranks_of
from . import threads
from .failures import ended
from .phrases import (
    LOOK_AGAIN,
    Words,
    activity,
    hosts_of,
    in_phase,
    lately,
    line_of,
    name_of,
    names,
    place_of,
    who,
)

_PROMPTS = re.compile(r"(?<![\w.])(input|breakpoint|getpass)\(|\.(getpass|set_trace)\(")


def _is_at_a_prompt(state: ProcessState) -> bool:
    if state.wait.kind == "pipe" and state.wait.target.startswith(("/dev/pts/", "/dev/tty")):
        return True
    # Under a launcher, the terminal is behind a pipe.
    frames = state.thread.frames
    is_reading = state.thread.blocked in ("pipe_read", "poll", "socket")
    return is_reading and any(frame.function == "cmdloop" or _PROMPTS.search(frame.code) for frame in frames)


def _shared_place(group: Group) -> str:
    """Where they are, without putting one rank at another's line."""
    where = place_of(group[0])
    is_shared = all(state.wait.where == group[0].wait.where for state in group)
    return where if is_shared or not where else f"{where} for {names(group[:1])}"


def never_started(found: Diagnosis, job: JobState) -> Words:
    group, ranks = found.subjects, rank_list(found.culprits)
    if job.coverage.arrivals:
        evidence = [
            f"nothing has been heard from {ranks}, and no rank has arrived for {seconds(group[0].still_sec)}"
        ]
        if job.is_hooked:
            step = "read the launcher's output; if it runs on another host, give `initwatch run` --listen and --connect"
            return Words(f"{who(group, 'has', 'have')} never started under this command", evidence, step)
        step = "check that it has initwatch and the monitor's variables; if it runs, `initwatch attach PID` reads it"
        return Words(f"{who(group, 'has', 'have')} never started, or never armed", evidence, step)
    evidence = [
        f"no Python process under the given pids on {hosts_of(state.snapshot for state in job.processes)} is {ranks}"
    ]
    if any(state.wait.kind in ("collective", "message") for state in job.processes):
        evidence.append("the others are past forming their group, so it has run at some time")
    step = "read the launcher's output; if it runs on another host, attach there too"
    return Words(f"{who(group, 'has', 'have')} no process: never started, or gone already", evidence, step)


def arriving(found: Diagnosis, job: JobState) -> Words:
    evidence = [f"ranks are still arriving, the latest {seconds(found.subjects[0].still_sec)} ago"]
    evidence = ["it has only just been missed"] if not job.owed.every_rank else evidence
    done = "started" if job.is_hooked else "armed"
    return Words(f"{who(found.subjects, 'has', 'have')} not {done} yet", evidence, "wait")


def unreachable(found: Diagnosis, job: JobState) -> Words:
    group, hosts = found.subjects, hosts_of(state.snapshot for state in found.subjects)
    fact = f"nothing has come from the witness on {hosts} for {seconds(group[0].still_sec)}; the rank may well be alive"
    step = f"check {hosts}: the machine, its container, and its network to the monitor"
    return Words(f"{who(group, 'is', 'are')} unreachable", [fact], step)


def stopped(found: Diagnosis, job: JobState) -> Words:
    group, snapshot = found.subjects, found.subjects[0].snapshot
    fact = f"pid {snapshot.pid} was stopped by a signal, a debugger or the terminal, in {line_of(group[0])}"
    step = f"resume it with `kill -CONT {snapshot.pid}` on {snapshot.host}, or detach the debugger"
    return Words(f"{who(group, 'is', 'are')} stopped", [fact], step)


def gil_held(found: Diagnosis, job: JobState) -> Words:
    first = found.subjects[0]
    where = place_of(first) or "no stack"
    summary = f"{who(found.subjects, 'is', 'are')} stuck in native code that holds the GIL ({where})"
    step = f"see the native frames with `py-spy dump --native --pid {first.snapshot.pid}`, which pauses it briefly"
    evidence = [
        f"no Python thread can run, and nothing advances, in {line_of(first)}",
        *threads.evidence(first),
    ]
    return Words(summary, evidence, "read its native frames below" if first.thread.native else step)


def blocked_io(found: Diagnosis, job: JobState) -> Words:
    group, first = found.subjects, found.subjects[0]
    target = first.wait.target or "a path that could not be read"
    if first.wait.kind == "full_pipe":
        summary = f"{who(group, 'is', 'are')} blocked writing to a full pipe, {target}"
        step = "have the other end of the pipe read it: often a launcher or parent that does not drain the output"
    else:
        summary = f"{who(group, 'is', 'are')} blocked on the file system, at {target}"
        step = f"check that mount and its server from {first.snapshot.host}; `ls` there may hang too"
    return Words(summary, [f"{name_of(first.wait)} on {target} does not return, in {line_of(first)}"], step)


def network(found: Diagnosis, job: JobState) -> Words:
    group, first = found.subjects, found.subjects[0]
    peer = first.wait.target or ("the name server" if first.wait.kind == "name_lookup" else "an unknown peer")
    step = f"check {peer} and the route or proxy to it from {first.snapshot.host}; give the call a timeout"
    if first.wait.kind == "connect":
        fact = f"no answer to the connection comes from {peer}, in {line_of(first)}"
        return Words(f"{who(group, 'cannot', 'cannot')} connect to {peer}", [fact], step)
    if first.returned_sec < first.stall_after:
        fact = f"its calls to {peer} return, but its loop seems only to poll, in {line_of(first)}"
        return Words(f"{who(group, 'keeps', 'keep')} asking {peer}, and gets no further", [fact], step)
    fact = f"no byte goes to or comes from {peer}, in {line_of(first)}"
    return Words(f"{who(group, 'waits', 'wait')} on a silent connection to {peer}", [fact], step)


def thread_deadlock(found: Diagnosis, job: JobState) -> Words:
    told = []
    for thread, wait in thread_cycle(found.subjects[0]):
        holds = f"holds {thread.holds[0]} and " if thread.holds else ""
        awaited = ", ".join(wait.locks) or ("a mutex of " if wait.kind == "mutex" else "") + "the next thread"
        told.append(f'"{thread.name}" {holds}waits for {awaited} ({wait.where})')
    step = "take the locks in one order everywhere; this will not clear by itself"
    return Words(f"the threads of {who(found.subjects, 'are', 'are')} deadlocked", ["; ".join(told)], step)


def stuck(found: Diagnosis, job: JobState) -> Words:
    first = found.subjects[0]
    snapshot, wait = first.snapshot, first.wait
    verbs = {"polling": "polls in a loop", "sleep": "sleeps", "unknown": "sits", "idle": "sits"}
    doing = verbs.get(wait.kind, f"is in {name_of(wait)},")
    evidence = [f"it {doing} in {line_of(first)}" if first.thread.frames else "its stack could not be read"]
    if snapshot.role and not first.thread.frames:
        step = f"find what it waits for, as with `cat /proc/{snapshot.pid}/stack` or a debugger"
        return Words(
            f"{who(found.subjects, 'is', 'are')} stuck",
            [f"it {doing.rstrip(',')}, and shows no Python stack"],
            step,
        )
    is_exiting = any(
        thread.frames and thread.frames[-1].function == "_shutdown"
        for thread in snapshot.threads
        if thread.lead
    )
    if is_exiting and not first.thread.lead and any(state.liveness == "dead" for state in job.ranks.values()):
        summary = f'{names(found.subjects)} cannot exit: its thread "{first.thread.name}" does not end ({wait.where})'
        return Words(summary, evidence, "stop that thread when the work is done, or make it a daemon")
    if _is_at_a_prompt(first):
        summary = f"{who(found.subjects, 'is', 'are')} stuck at a prompt that nobody sees ({place_of(first)})"
        step = "it reads from the terminal or stdin: give the answer as an option, or take the prompt or breakpoint out"
        return Words(summary, evidence, step)
    if snapshot.rereading:
        evidence.append(f"it reads {snapshot.rereading} over and over, which is no progress")
    for child in snapshot.children[:2] if wait.kind in ("child", "pipe") else ():
        evidence.append(f"its child, pid {child.pid} {child.command}, is {child.state} and makes no progress")
    at, after = f" at {place_of(first)}" if wait.where else "", threads.lost_feeder(first, found.waiting)
    summary = f"{who(found.subjects, 'is', 'are')} stuck{at}{in_phase(snapshot)}{after}"
    step = "read its stack below, and find what that line waits for"
    step = "fix that error, and pass such errors on to whoever waits" if after else step
    return Words(summary, evidence + threads.evidence(first), step)


def elsewhere(found: Diagnosis, job: JobState) -> Words:
    """A straggler of which only a stack is known."""
    first = found.subjects[0]
    waiters = [state for state in found.waiting if state.wait.kind in LOCK_KINDS] or found.waiting
    summary = f"{who(found.subjects, 'is', 'are')} at {place_of(first)}{in_phase(first.snapshot)}"
    if waiters:
        wait = waiters[0].wait
        what = f"in {name_of(wait)}" if wait.kind in PEER_KINDS else "for a lock that it seems to hold"
        summary += f", while {who(waiters, 'waits', 'wait')} {what}"
    doing = f"is in {name_of(first.wait)}," if name_of(first.wait) else "is"
    evidence = [
        f"it {doing} in {line_of(first)}",
        "stacks do not show why, nor whether it is stuck or only slow",
    ]
    return Words(summary, evidence, f"read its stack below; {LOOK_AGAIN} tells stuck from slow")


def went_on(found: Diagnosis, job: JobState) -> Words:
    first, snapshot = found.subjects[0], found.subjects[0].snapshot
    if snapshot.liveness == "dead":
        fact = "it said ready and exited" if snapshot.stage == "ready" else f"it {ended(snapshot.exit)}"
        fact += f", after a signal from {snapshot.ended_by}" if snapshot.ended_by else ""
    else:
        fact = f"it said ready, and is now in {line_of(first)}"
    them = "them" if found.culprits[1:] else "it"
    summary = f"{who(found.subjects, 'went', 'went')} on without the ranks that wait for {them}"
    return Words(summary, [fact], "find why it skipped the call in which the others wait")


def late(found: Diagnosis, job: JobState) -> Words:
    """It was at work, or not yet seen to be stuck, when those that waited for it timed out."""
    first = found.subjects[0]
    if first.liveness == "unseen":
        return never_started(found, job)
    at = f", at {_shared_place(found.subjects)}" if first.wait.where else ""
    doing = f"was still {activity(first.progress)}," if first.progress else "was"
    step = "find what it was doing for so long; if that is sound, raise the group's timeout"
    return Words(
        f"{who(found.subjects, 'was', 'were')} absent{at}", [f"it {doing} in {line_of(first)}"], step
    )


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


def slow(found: Diagnosis, job: JobState) -> Words:
    # A rank that moves bytes comes first, since a file and a rate say the most.
    group = found.subjects[:64]
    shown = sorted(group, key=lambda state: not state.progress or state.progress.kind in ("moved", "cpu"))[:3]
    evidence = [f"{who([state], 'is', 'are')} {_sign_of_life(state)}" for state in shown]
    summary = f"{who(found.subjects, 'is', 'are')} slow: {_sign_of_life(shown[0])}"
    return Words(summary, evidence, "wait; if this is too slow, look at what it is doing")


def unmeasured(found: Diagnosis, job: JobState) -> Words:
    first = found.subjects[0]
    assert first.progress is not None
    at = f" at {_shared_place(found.subjects)}" if first.wait.where else ""
    why = first.progress.target
    if first.progress.is_unawaited:
        why = f"its child, {why}, is busy, but it is not seen to wait for that"
    summary = f"{who(found.subjects, 'may', 'may')} be slow or stuck{at}: {why}"
    step = "read its stack below" + (
        "" if job.is_hooked else "; with initwatch.checkpoint() there, progress would show"
    )
    return Words(summary, [f"it is in {line_of(first)}; whether that advances cannot be seen"], step)


def faulty(found: Diagnosis, job: JobState) -> Words:
    first = found.subjects[0]
    fault = first.snapshot.faults[0]
    summary = f"{who(found.subjects, 'is', 'are')} stuck, and {fault.summary}"
    return Words(summary, [f"{fault.summary}; it is in {line_of(first)}"], fault.next_step)


def busy(found: Diagnosis, job: JobState) -> Words:
    group, first = found.subjects, found.subjects[0]
    assert first.progress is not None
    how = ", holding the GIL" if first.snapshot.liveness == "frozen" else ""
    summary = (
        f"{who(group, 'is', 'are')} computing ({_shared_place(group)}); an endless loop would look the same"
    )
    step = "wait" if job.is_hooked else "wait, and call initwatch.checkpoint() in that loop to be sure"
    if any(state.is_stuck for state in found.waiting):
        step = (
            "others have waited a whole period for it: read its stack below, and check that the loop can end"
        )
    return Words(summary, [f"it is {activity(first.progress)}{how}, in {line_of(first)}"], step)


def endless_step(found: Diagnosis, job: JobState) -> Words:
    first = found.subjects[0]
    assert first.progress is not None
    summary = f"{who(found.subjects, 'is', 'are')} stuck computing at {_shared_place(found.subjects)}, and no step ends"
    step = "read its stack below, and check that the loop can end; if steps rightly take this long, raise the period"
    return Words(summary, [f"it is {activity(first.progress)}, in {line_of(first)}"], step)


def quoted(found: Diagnosis, job: JobState) -> Words:
    first, *rest = found.subjects
    assert first.quote is not None
    said = first.quote.finding
    also = f"; likewise {rank_list(ranks_of(rest))}" if rest else ""
    return Words(said.summary.removesuffix(INFERRED) + also, [*said.evidence], said.next_step)
