"""Names the cause that one process's own evidence shows, for a process that waits for no other in the job.

The first row of `RULES` that applies wins. A row is passed over if the coverage lacks what it needs, so that
less evidence gives a less specific cause and never a wrong one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

from .._model.claims import FILE_KINDS, LOCK_KINDS, NETWORK_KINDS, Basis, Wait
from .._model.evidence import Coverage, Holder, Progress, Thread
from .model import ProcessState, Reason
from .waits.resolve import wait_of


def thread_cycle(state: ProcessState) -> list[tuple[Thread, Wait]]:
    """Threads that wait for each other, by joins, by mutexes and by the subjects of nested `with` blocks."""
    pairs = [(thread, wait_of(thread)) for thread in state.snapshot.threads if not thread.wakes]

    def awaited(thread: Thread, wait: Wait) -> int | None:
        for at, (other, its_wait) in enumerate(pairs):
            held = (*other.holds, *its_wait.locks[:-1])
            is_owner = wait.kind == "mutex" and thread.owner == other.tid
            if (
                is_owner
                or (wait.thread and wait.thread == other.ident)
                or (wait.locks and wait.locks[-1] in held)
            ):
                return at
        return None

    for start in range(len(pairs)):
        chain, at = [start], awaited(*pairs[start])
        while at is not None and at not in chain:
            chain.append(at)
            at = awaited(*pairs[at])
        if at == start:
            return [pairs[link] for link in chain]
    return []


def holder_progress(waiter: ProcessState) -> tuple[Holder, Progress] | None:
    """What a lock's holder outside the job has done lately."""
    for holder in waiter.lock.holders if waiter.lock else ():
        if recent := [signal for signal in holder.progress if signal.age < waiter.stall_after]:
            return holder, min(recent, key=lambda signal: (signal.kind == "cpu", signal.age))
    return None


def _is_lock_moving(state: ProcessState) -> bool:
    lock = state.lock
    if lock is None or state.is_done or state.liveness == "stopped":
        return False
    renewed = lock.age if lock.marker and not lock.holders else None  # A new marker file means a new holder.
    has_changed = any(age is not None and age < state.stall_after for age in (lock.changed_hands, renewed))
    return has_changed or holder_progress(state) is not None


def _is_stale(state: ProcessState) -> bool:
    """Only on local storage does a search of this host's processes prove that a marker has no owner."""
    lock = state.lock
    if lock is None or lock.claimed_host not in ("", state.snapshot.host):
        return False
    return lock.marker and lock.local and lock.searched and lock.age is not None


def _only_shows(kind: str) -> Callable[[ProcessState], bool]:
    def applies(state: ProcessState) -> bool:
        has_recent_checkpoint = state.snapshot.quiet_sec < state.stall_after and state.has_checkpoint
        if state.progress is None or has_recent_checkpoint:
            return False
        return kind == ("unmeasured" if state.progress.is_unawaited else state.progress.kind)

    return applies


def _lock_and_host(state: ProcessState) -> Hashable:
    is_of_one_host = state.lock is not None and (state.lock.local or state.lock.holders)
    return state.wait.target, state.snapshot.host if is_of_one_host else ""


def _folder(state: ProcessState) -> Hashable:
    return state.wait.target.rpartition("/")[0]


def _where(state: ProcessState) -> Hashable:
    return state.wait.where


class Rule(NamedTuple):
    reason: Reason
    needs: Literal["kernel", "progress", ""]  # The field of `Coverage`.
    applies: Callable[[ProcessState], object]
    # What must be equal to share one finding.
    shared: Callable[[ProcessState], Hashable] = lambda state: None


RULES = (
    Rule("faulty", "", lambda state: state.fault, lambda state: state.fault),
    Rule("quoted", "", lambda state: state.quote, lambda state: state.quote and state.quote.gist),
    Rule("not_come", "", lambda state: state.logged and state.logged.absence and not state.thread.frames),
    Rule("never_started", "kernel", lambda state: state.liveness == "unseen" and state.is_stuck),
    Rule("arriving", "kernel", lambda state: state.liveness == "unseen"),
    Rule("lock_moving", "progress", _is_lock_moving, lambda state: state.wait.target),
    Rule("unmeasured", "progress", _only_shows("unmeasured")),
    Rule("busy", "progress", _only_shows("cpu")),
    Rule("slow", "progress", lambda state: not state.is_stuck),
    Rule("unreachable", "kernel", lambda state: state.liveness == "unreachable"),
    Rule("stopped", "kernel", lambda state: state.liveness == "stopped"),
    Rule("went_on", "", lambda state: state.is_done, lambda state: state.liveness == "dead"),
    Rule("blocked_io", "kernel", lambda state: state.wait.kind in FILE_KINDS, _folder),
    Rule("lock_unexamined", "", lambda state: state.wait.kind in LOCK_KINDS and not state.lock, _lock_and_host),
    Rule("outside_holder", "kernel", lambda state: state.lock and state.lock.holders, _lock_and_host),
    Rule("stale_lock", "kernel", _is_stale, _lock_and_host),
    Rule("no_holder", "kernel", lambda state: state.lock, _lock_and_host),
    Rule("network", "progress", lambda state: state.wait.kind in NETWORK_KINDS, lambda state: state.wait.target),
    Rule("gil_held", "kernel", lambda state: state.liveness == "frozen", _where),
    Rule("thread_cycle", "progress", thread_cycle, _where),
    Rule("stuck", "progress", lambda state: True, _where),
    Rule("elsewhere", "", lambda state: True, _where),
)  # fmt: skip


def own_cause(state: ProcessState, coverage: Coverage) -> tuple[Reason, Hashable]:
    """The reason, and what other processes must have in common with this one to share its finding."""
    rule = next(
        rule for rule in RULES if (not rule.needs or getattr(coverage, rule.needs)) and rule.applies(state)
    )
    return rule.reason, rule.shared(state)


def rests_on_source(reason: Reason, state: ProcessState) -> bool:
    """Whether only source text shows this cause. A join shows in a frame, but who has a thread lock does not."""
    if reason == "thread_cycle":
        return any(wait.locks for _, wait in thread_cycle(state))
    if state.quote is not None:
        return state.quote.finding.inferred
    if reason == "network":  # If its calls return, only the shape of its loop says that it gets nowhere.
        return state.wait.kind == "socket" and state.returned_sec < state.stall_after
    return reason == "lock_unexamined" and state.wait.basis <= Basis.SOURCE
