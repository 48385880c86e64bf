"""Words for findings about file locks."""

from __future__ import annotations

from ..._base.formatting import seconds
from ..._model.evidence import Holder, Lock
from ..causes import holder_progress
from ..model import Diagnosis, JobState, ProcessState
from .phrases import LOOK_AGAIN, Words, by_wait, lately, line_of, who

# What `initwatch.file_lock` declares, beyond what the kernel shows.
_DECLARED = {"stands_for": "it is the local stand-in for {}", "holder": "its record names {}"}


def _parts(found: Diagnosis) -> tuple[ProcessState, Lock, str]:
    """The first waiter, its lock, and `ranks 0-1 wait`."""
    first = found.subjects[0]
    assert first.lock is not None
    return first, first.lock, who(found.subjects, "waits", "wait")


def _named(lock: Lock) -> str:
    about = [lock.filesystem, "" if lock.age is None else f"{seconds(lock.age)} old"]
    return f"{lock.path} ({', '.join(filter(None, about))})" if any(about) else lock.path


def _process(holder: Holder) -> str:
    return f"pid {holder.pid} {holder.command}".rstrip()


def moving(found: Diagnosis, job: JobState) -> Words:
    first, lock, waits = _parts(found)
    if (work := holder_progress(first)) is None:
        return Words(
            f"{waits} for a lock that is changing hands", [f"{_named(lock)} has a new holder"], "wait"
        )
    evidence = [f"{_named(lock)} is held by {_process(work[0])}, which is {lately(work[1])}"]
    step = "wait; do not delete the lock"
    return Words(f"{waits} for a lock whose holder, pid {work[0].pid}, is at work", evidence, step)


def holds_lock(found: Diagnosis, job: JobState) -> Words:
    holder, waiter = found.subjects[0], found.related[0]
    name, lock = f"rank {holder.rank}", waiter.lock or Lock(waiter.wait.target)
    evidence = [f"{_named(lock)} is held by {name}, pid {holder.snapshot.pid}, which makes no progress"]
    if holder.thread.frames and holder is not waiter:
        evidence.append(f"{name} is in {line_of(holder)}")
    whom = "another of its own threads waits" if holder is waiter else "others wait"
    summary = f"{name} holds the lock {lock.path}, for which {whom}, and makes no progress"
    return Words(summary, evidence, f"read {name}'s stack; do not delete the lock")


def unexamined(found: Diagnosis, job: JobState) -> Words:
    first, waits = found.subjects[0], who(found.subjects, "waits", "wait")
    if job.coverage.kernel:
        summary = f"{waits} for a lock, {first.wait.target or 'whose path could not be read'}"
        evidence = [f"the holder of the lock could not be looked for; the wait is in {line_of(first)}"]
        return Words(summary, evidence, "find its holder with `lslocks`")
    accounted = {*found.subjects, *found.waiting}
    free = [state for state in job.processes if state not in accounted]
    evidence = [
        f"the lock's path and holder cannot be seen in stacks; the wait is in {line_of(first)}",
        "a build that is going well and one that was killed look the same here",
        f"a rank that does not wait may hold it: {'; '.join(by_wait(free))}" if free else "",
    ]
    step = f"find the holder with {LOOK_AGAIN}; leave the lock file alone until then"
    return Words(f"{waits} for a file lock", evidence, step)


def outside_holder(found: Diagnosis, job: JobState) -> Words:
    first, lock, waits = _parts(found)
    holder, facts = lock.holders[0], first.thread.facts
    if holder.state.startswith("stopped"):
        state, action = holder.state, "resume or end"
    else:
        state = f"{holder.state or 'alive'}, with no progress for {seconds(holder.watched_sec)}"
        action = "look at, and if need be end,"
    evidence = [f"{_named(lock)} is held by {_process(holder)}, which is {state}"]
    evidence += [f"{_process(other)} holds it too" for other in lock.holders[1:3]]
    evidence += [sentence.format(facts[name]) for name, sentence in _DECLARED.items() if name in facts]
    summary = f"{waits} for the lock {lock.path}, held by pid {holder.pid}"
    return Words(summary, evidence, f"{action} pid {holder.pid} on {first.snapshot.host}")


def stale(found: Diagnosis, job: JobState) -> Words:
    first, lock, waits = _parts(found)
    evidence = [f"{_named(lock)} has no owner: no process has it open or builds in its folder"]
    step = f"make sure that no build is running on {first.snapshot.host}, then delete {lock.path}"
    return Words(f"{waits} for the stale lock {lock.path}", evidence, step)


def no_holder(found: Diagnosis, job: JobState) -> Words:
    first, lock, waits = _parts(found)
    evidence = [f"{_named(lock)} has no holder that can be seen from {first.snapshot.host}"]
    if lock.claimed_by:
        evidence[0] += f"; its record names {lock.claimed_by}"
        step = f"look at {lock.claimed_by}; leave the lock file alone while that may be running"
    elif lock.local:
        step = "look for the holder in another container or under another user; leave the lock file alone"
    else:
        evidence.append(
            f"another host may hold it, or locking may not work on {lock.filesystem or 'this file system'}"
        )
        step = "look for the holder on the other hosts, or move the cache to local storage; leave the lock file alone"
    return Words(f"{waits} for the lock {lock.path}, with no holder in sight", evidence, step)
