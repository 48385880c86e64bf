"""A wait for a file lock: its holder works, is stuck, is outside the job, or cannot be found."""

from __future__ import annotations

from collections.abc import Hashable

from ..._base.formatting import seconds
from ..._model.claims import LOCK_KINDS
from ..._model.evidence import Holder, Lock
from ..model import Diagnosis, JobState, ProcessState, Rule, ranks_of
from ..phrases import LOOK_AGAIN, Words, by_wait, lately, line_of, who
from ..progress import holder_progress

# What `initwatch.file_lock` declares, beyond what the kernel shows.
_DECLARED = {"stands_for": "it is the local stand-in for {}", "holder": "its record names {}"}


def _waiter_and_lock(found: Diagnosis) -> tuple[ProcessState, Lock, str]:
    """The first waiter, its lock, and `ranks 0-1 wait`."""
    first = found.subjects[0]
    assert first.lock is not None
    return first, first.lock, who(found.subjects, "waits", "wait")


def _named(lock: Lock) -> str:
    about = [lock.filesystem, "" if lock.age is None else f"{seconds(lock.age)} old"]
    return f"{lock.path} ({', '.join(filter(None, about))})" if any(about) else lock.path


def _process(holder: Holder) -> str:
    return f"pid {holder.pid} {holder.command}".rstrip()


def _lock_and_host(state: ProcessState) -> Hashable:
    is_of_one_host = state.lock is not None and (state.lock.local or state.lock.holders)
    return state.wait.target, state.snapshot.host if is_of_one_host else ""


def _is_moving(state: ProcessState) -> bool:
    lock = state.lock
    if lock is None or state.is_done or state.liveness == "stopped":
        return False
    renewed = lock.age if lock.marker and not lock.holders else None  # A new marker file means a new holder.
    has_changed = any(age is not None and age < state.stall_after for age in (lock.changed_hands, renewed))
    return has_changed or holder_progress(state) is not None


LOCK_MOVING = Rule("lock_moving", "progress", _is_moving, lambda state: state.wait.target)


def say_lock_moving(found: Diagnosis, job: JobState) -> Words:
    first, lock, waits = _waiter_and_lock(found)
    if (work := holder_progress(first)) is None:
        return Words(
            f"{waits} for a lock that is changing hands", [f"{_named(lock)} has a new holder"], "wait"
        )
    evidence = [f"{_named(lock)} is held by {_process(work[0])}, which is {lately(work[1])}"]
    step = "wait; do not delete the lock"
    return Words(f"{waits} for a lock whose holder, pid {work[0].pid}, is at work", evidence, step)


def holds_lock(holder: ProcessState, waiter: ProcessState) -> Diagnosis:
    if waiter.quote is not None:
        return Diagnosis("quoted", [waiter], ranks_of([holder]))
    return Diagnosis("holds_lock", [holder], ranks_of([holder]), related=[waiter])


def say_holds_lock(found: Diagnosis, job: JobState) -> Words:
    holder, waiter = found.subjects[0], found.related[0]
    name, lock = f"rank {holder.rank}", waiter.lock or Lock(waiter.wait.target)
    evidence = [f"{_named(lock)} is held by {name}, pid {holder.snapshot.pid}, which makes no progress"]
    if holder.thread.frames and holder is not waiter:
        evidence.append(f"{name} is in {line_of(holder)}")
    whom = "another of its own threads waits" if holder is waiter else "others wait"
    summary = f"{name} holds the lock {lock.path}, for which {whom}, and makes no progress"
    return Words(summary, evidence, f"read {name}'s stack; do not delete the lock")


LOCK_UNEXAMINED = Rule(
    "lock_unexamined", "", lambda state: state.wait.kind in LOCK_KINDS and not state.lock, _lock_and_host
)


def say_lock_unexamined(found: Diagnosis, job: JobState) -> Words:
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


OUTSIDE_HOLDER = Rule(
    "outside_holder", "kernel", lambda state: state.lock and state.lock.holders, _lock_and_host
)


def say_outside_holder(found: Diagnosis, job: JobState) -> Words:
    first, lock, waits = _waiter_and_lock(found)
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


def _is_stale(state: ProcessState) -> bool:
    """Only on local storage does a search of this host's processes prove that a marker has no owner."""
    lock = state.lock
    if lock is None or lock.claimed_host not in ("", state.snapshot.host):
        return False
    return lock.marker and lock.local and lock.searched and lock.age is not None


STALE_LOCK = Rule("stale_lock", "kernel", _is_stale, _lock_and_host)


def say_stale_lock(found: Diagnosis, job: JobState) -> Words:
    first, lock, waits = _waiter_and_lock(found)
    evidence = [f"{_named(lock)} has no owner: no process has it open or builds in its folder"]
    step = f"make sure that no build is running on {first.snapshot.host}, then delete {lock.path}"
    return Words(f"{waits} for the stale lock {lock.path}", evidence, step)


NO_HOLDER = Rule("no_holder", "kernel", lambda state: state.lock, _lock_and_host)


def say_no_holder(found: Diagnosis, job: JobState) -> Words:
    first, lock, waits = _waiter_and_lock(found)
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
