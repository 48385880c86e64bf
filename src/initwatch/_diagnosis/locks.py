"""Findings about file locks."""

from __future__ import annotations

from .._base.formatting import rank_list, seconds
from .._model.evidence import Holder, Lock, Progress
from .._model.report import Finding
from .standing import Standing
from .wording import finding, lately, line_of, numbers, says


def holder_progress(waiter: Standing) -> tuple[Holder, Progress] | None:
    """What a holder outside the job has done lately."""
    for holder in waiter.lock.holders if waiter.lock else ():
        recent = [each for each in holder.progress if each.age < waiter.patience]
        if recent:
            return holder, min(recent, key=lambda each: (each.kind == "cpu", each.age))
    return None


def is_moving(waiter: Standing) -> bool:
    lock = waiter.lock
    if lock is None:
        return False
    renewed = lock.age if lock.marker and not lock.holders else None
    fresh = any(age is not None and age < waiter.patience for age in (lock.changed_hands, renewed))
    return fresh or holder_progress(waiter) is not None


def _named(lock: Lock) -> str:
    about = [lock.filesystem, "" if lock.age is None else f"{seconds(lock.age)} old"]
    return f"{lock.path} ({', '.join(filter(None, about))})" if any(about) else lock.path


def _who(holder: Holder) -> str:
    return f"pid {holder.pid} {holder.command}".rstrip()


def _declared(waiter: Standing) -> list[str]:
    """What `initwatch.file_lock` adds to the kernel's word."""
    facts = waiter.thread.facts
    told = {"stands_for": "it is the local stand-in for {}", "holder": "its record names {}"}
    return [sentence.format(facts[name]) for name, sentence in told.items() if name in facts]


def moving(waiters: list[Standing]) -> Finding:
    ranks, lock, work = numbers(waiters), waiters[0].lock, holder_progress(waiters[0])
    assert lock is not None
    if work is None:
        summary = f"{says(ranks, 'waits', 'wait')} for a lock that is changing hands"
        return finding("slow", ranks, summary, [f"{_named(lock)} has a new holder"], "wait")
    summary = f"{says(ranks, 'waits', 'wait')} for a lock whose holder, pid {work[0].pid}, is at work"
    evidence = [f"{_named(lock)} is held by {_who(work[0])}, which is {lately(work[1])}"]
    return finding("slow", ranks, summary, evidence, "wait; do not delete the lock")


def held_by_rank(holder: Standing, waiter: Standing) -> Finding:
    rank, pid, lock = holder.seen.rank, holder.seen.pid, waiter.lock or Lock(waiter.wait.on)
    evidence = [
        f"{_named(lock)} is held by rank {rank}, pid {pid}, which makes no progress",
        f"rank {rank} is in {line_of(holder)}" if holder.thread.frames and holder is not waiter else "",
    ]
    whom = "another of its own threads waits" if holder is waiter else "others wait"
    summary = f"rank {rank} holds the lock {lock.path}, for which {whom}, and makes no progress"
    return finding(
        "lock_held", [rank], summary, evidence, f"read rank {rank}'s stack; do not delete the lock"
    )


def stalled(waiters: list[Standing]) -> Finding:
    """For ranks that wait for one lock that no rank holds."""
    ranks, first = numbers(waiters), waiters[0]
    lock, waits = first.lock, says(ranks, "waits", "wait")
    if lock is None:
        path = first.wait.on or "whose path could not be read"
        evidence = [f"the holder of the lock could not be looked for; {rank_list(ranks)} in {line_of(first)}"]
        return finding(
            "lock_held", ranks, f"{waits} for a lock, {path}", evidence, "find its holder with `lslocks`"
        )
    if lock.holders:
        holder = lock.holders[0]
        stopped = holder.state.startswith("stopped")
        state = (
            holder.state
            if stopped
            else f"{holder.state or 'alive'}, with no progress for {seconds(holder.watched_sec)}"
        )
        evidence = [f"{_named(lock)} is held by {_who(holder)}, which is {state}"]
        evidence += [f"{_who(other)} holds it too" for other in lock.holders[1:3]] + _declared(first)
        step = f"{'resume or end' if stopped else 'look at, and if need be end,'} pid {holder.pid} on {first.seen.host}"
        return finding(
            "lock_held", ranks, f"{waits} for the lock {lock.path}, held by pid {holder.pid}", evidence, step
        )
    elsewhere = bool(lock.claimed_host) and lock.claimed_host != first.seen.host
    if lock.marker and lock.local and lock.searched and lock.age is not None and not elsewhere:
        evidence = [f"{_named(lock)} has no owner: no process has it open or builds in its folder"]
        step = f"make sure that no build is running on {first.seen.host}, then delete {lock.path}"
        return finding("stale_lock", ranks, f"{waits} for the stale lock {lock.path}", evidence, step)
    evidence = [f"{_named(lock)} has no holder that can be seen from {first.seen.host}"]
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
    return finding(
        "lock_held", ranks, f"{waits} for the lock {lock.path}, with no holder in sight", evidence, step
    )
