"""Whether a job that has said ready is idle.

An idle server is as still as a stuck one, and its ranks may even wait for each other: the others stand in a
broadcast until the leader has a request to hand out. So it is idle unless some process has a request in flight,
waits for what a server with nothing to do would not wait for, or is awaited while it waits for no input.
"""

from __future__ import annotations

import re
from typing import Literal

from .._model.claims import FILE_KINDS, IDLE_KINDS, LOCK_KINDS, PEER_KINDS, Kinds
from .model import Diagnosis, JobState, ProcessState
from .waits.from_engines import role_of

_HANDS_OUT = re.compile(r"broadcast|bcast|recv|(?<!reduce_)scatter|probe", re.IGNORECASE)
_MAY_HAND_OUT = re.compile("barrier|wait|test", re.IGNORECASE)
_FOR_INPUT: Kinds = IDLE_KINDS | {
    "accept",
    "event_loop",
    "queue",
    "event",
    "pipe",
    "process",
    "socket",
    "polling",
}
_NEVER_IDLE: Kinds = PEER_KINDS | LOCK_KINDS | FILE_KINDS | {"thread_lock", "mutex"}
_Doing = Literal["working", "following", "awaiting input", "nothing known"]


def has_a_request(state: ProcessState) -> bool:
    return any(thread.request_sec is not None for thread in state.snapshot.threads)


def _follows(state: ProcessState, leader_awaits_clients: bool) -> bool:
    """Whether it waits to be handed a request."""
    wait = state.wait
    is_handed_work = _HANDS_OUT.search(wait.call) or (
        leader_awaits_clients and _MAY_HAND_OUT.search(wait.call)
    )
    return wait.kind == "probing" or (wait.kind in PEER_KINDS and bool(is_handed_work))


def is_an_endless_step(busy: Diagnosis) -> bool:
    """A leader may answer requests by itself for as long as it likes, while the others wait to be handed one."""
    stuck = [state for state in busy.waiting if state.is_stuck]
    if not all(_follows(state, leader_awaits_clients=True) for state in stuck):
        return True
    return bool(stuck) and any(
        (state.thread.request_sec or 0.0) >= state.stall_after for state in busy.subjects
    )


def keeps_delivering(found: Diagnosis) -> bool:
    """A worker process may be at the same line at every look, while the server that waits for it gets its results."""
    if not found.processes or any(state.is_stuck for state in found.waiting):
        return False
    stuck = [state for state in found.processes if state.is_stuck]
    return not stuck or (any(map(has_a_request, found.waiting)) and not any(map(has_a_request, stuck)))


def _doing(state: ProcessState, leader_awaits_clients: bool) -> _Doing:
    wait, threads = state.wait, state.snapshot.threads
    if state.liveness == "dead" or not threads:
        return "working" if state.liveness in ("stopped", "unreachable") else "nothing known"
    if state.liveness != "alive" or has_a_request(state):
        return "working"
    if wait.kind in IDLE_KINDS or state.thread.awaits_requests:
        return "awaiting input"
    if _follows(state, leader_awaits_clients):
        return "following"
    if wait.kind == "thread_lock" and any(thread.awaits_requests for thread in threads):
        return "awaiting input"  # Its main thread is parked while another serves.
    if wait.kind in _NEVER_IDLE or role_of(threads[0].frames):  # An engine's waits for work are all known.
        return "working"
    selects = wait.kind == "unknown" and state.thread.blocked == "poll"
    return "awaiting input" if selects or wait.kind in _FOR_INPUT else "nothing known"


def is_idle(job: JobState) -> bool:
    if any(has_a_request(state) or state.liveness == "stopped" for state in job.others if state.rank < 0):
        return False
    awaits_clients = any(
        thread.awaits_requests for state in job.ranks.values() for thread in state.snapshot.threads
    )
    doing = {_doing(state, awaits_clients) for state in job.ranks.values()}
    if "working" in doing:
        return False
    return "following" not in doing or doing == {"following", "awaiting input"}
