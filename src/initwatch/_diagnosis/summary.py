"""Summarises one process: what it waits for, and when it last advanced."""

from __future__ import annotations

import math

from msgspec import structs

from .._base.settings import details_after
from .._model.claims import (
    DELEGATING_KINDS,
    IDLE_KINDS,
    NETWORK_KINDS,
    PEER_KINDS,
    SLEEP_KINDS,
    THREAD_KINDS,
    Basis,
    Kind,
    Wait,
)
from .._model.evidence import LIVE, Coverage, Progress, Snapshot, Thread
from .._model.logged import LoggedRank
from .._model.report import Quote
from .focus import BINDING, focus
from .model import ProcessState
from .waits import from_ledger
from .waits.from_source import MPI_METHODS, running_line
from .waits.resolve import wait_of
from .waits.syntax import calls_in
from .work import counts, is_completion

_COPIES_FROM_THE_GPU = ("item", "cpu", "tolist", "numpy")
_NO_THREAD = Thread("")
# Bytes say the most, and so come before all of these.
_ORDER_OF_PROGRESS = {"cpu": 1, "memory": 2, "moved": 3, "collective": 3, "ledger": 3, "unmeasured": 4}


def is_ready_for_input(wait: Wait, snapshot: Snapshot, thread: Thread) -> bool:
    """A server that waits for clients, or a shell at its prompt."""
    listens = any(end.startswith("*:") for end in snapshot.endpoints) and not snapshot.connecting
    selects = wait.kind == "event_loop" or (wait.kind == "unknown" and thread.blocked == "poll")
    reads_terminal = wait.kind == "pipe" and wait.target.startswith(("/dev/pts/", "/dev/tty"))
    return not snapshot.phase and (wait.kind == "accept" or (listens and selects) or reads_terminal)


def _only_a_request_can_wake(wait: Wait, snapshot: Snapshot, thread: Thread) -> bool:
    """The thread waits for an event, and all the others that could set it are servers that wait for clients."""
    if wait.kind != "event" or thread.request_sec is not None:
        return False
    others = [(wait_of(each), each) for each in snapshot.threads if each is not thread]
    serve = [
        is_ready_for_input(its_wait, snapshot, each) for its_wait, each in others if its_wait.kind != "idle"
    ]
    return bool(serve) and all(serve)


def waits_for_requests(wait: Wait, snapshot: Snapshot, thread: Thread) -> bool:
    return is_ready_for_input(wait, snapshot, thread) or _only_a_request_can_wake(wait, snapshot, thread)


def _with_process_evidence(wait: Wait, snapshot: Snapshot, thread: Thread, stall_after: float) -> Wait:
    """Waits that only show beside the rest of the process: its CPU time, its devices and its sockets."""
    if snapshot.role and waits_for_requests(wait, snapshot, thread):
        return Wait("requests", Basis.KERNEL, where=wait.where)
    if wait.kind == "event_loop" and snapshot.connecting:
        return Wait("connect", Basis.KERNEL, where=wait.where, target=snapshot.connecting[0])
    is_open = wait.kind == "unknown" or (wait.kind, wait.basis) == ("process", Basis.SOURCE)
    if not is_open or not thread.frames:
        return wait
    calls, half = calls_in(running_line(thread)), stall_after / 2
    # A wait for the GPU or for MPI spins, and would otherwise pass for computing.
    spins = [each.age for each in snapshot.progress if each.kind == "cpu" and each.tid == thread.tid]
    # Native frames that were read and made no claim are those of some other library.
    is_one_call = snapshot.returned.get(thread.tid, half) >= half and not thread.native
    has_stayed = is_one_call and (thread.arrived_sec is None or thread.arrived_sec >= half)
    copies = any(call.name in _COPIES_FROM_THE_GPU for call in calls)
    if snapshot.gpu and (copies or (has_stayed and any(age < half for age in spins))):
        return Wait("gpu", Basis.SOURCE, where=wait.where)
    for call in calls if spins and not thread.native and "mpi4py" in snapshot.settings else ():
        if MPI_METHODS.fullmatch(call.name) and call.owner and thread.communicator != "none":
            kind: Kind = "message" if call.name in ("recv", "send") else "peers"
            return Wait(kind, Basis.SOURCE, call.name, wait.where)
    return wait


def _add_progress(state: ProcessState, waits: list[Wait], is_bound: bool) -> None:
    counted = [each for each in state.snapshot.progress if counts(each, state, waits, is_bound)]
    state.idle = min([state.idle, *(each.age for each in counted)])

    state.only_computes = all(each.kind == "cpu" for each in counted if each.age < state.stall_after)

    def order(each: Progress) -> tuple[int, bool, float]:
        is_vague = each.age > state.stall_after / 2 or not each.target
        return _ORDER_OF_PROGRESS.get(each.kind, 0), is_vague, -each.rate

    state.progress = min((each for each in counted if each.age < state.stall_after), key=order, default=None)
    if state.progress is not None and state.wait.kind in THREAD_KINDS | SLEEP_KINDS:
        for at, thread in enumerate(state.snapshot.threads):
            if thread.tid == state.progress.tid:  # Show the thread that works.
                state.thread, state.index = thread, at
                state.wait = structs.replace(state.wait, where=waits[at].where)


def _add_arrival(state: ProcessState) -> None:
    """Coming to a wait is progress, but not coming to a network call, which a loop that polls does all the time."""
    arrived, wait = state.thread.arrived_sec, state.wait
    if arrived is None or wait.kind not in BINDING | NETWORK_KINDS:
        return
    if wait.kind in BINDING or arrived >= state.stall_after:
        state.idle = min(state.idle, arrived)
    elif (
        wait.kind != "socket" or state.returned_sec > arrived
    ):  # Otherwise it is known to keep asking this peer.
        state.wait = Wait("unknown", Basis.KERNEL, where=wait.where)


def _quoted(wait: Wait, quote: Quote) -> Wait:
    """The rank's witness saw more than a logged stack shows, as when the rank is stopped inside a barrier."""
    if quote.holder_pid or quote.sleeps:
        return Wait("sleep" if quote.sleeps else "file_lock", Basis.KERNEL, where=wait.where)
    return Wait("unknown", wait.basis, where=wait.where) if wait.kind in PEER_KINDS else wait


def take_logged(state: ProcessState, logged: LoggedRank) -> None:
    """A wait that the rank has logged stands, unless its stack shows the same wait and says more of it."""
    state.logged = logged
    if logged.wait is not None and (logged.wait.group or state.wait.kind not in PEER_KINDS):
        state.wait = structs.replace(logged.wait, where=state.wait.where)


def may_be_a_cause(snapshot: Snapshot) -> bool:
    """Whether it has shown no progress for its whole period, and is not seen to wait for other ranks."""
    state = summarise(snapshot, LIVE, snapshot.period or math.inf, None)
    return state.is_stuck and state.wait.kind not in PEER_KINDS


def _as_watched(evidence: Snapshot, watched_sec: float, stall_after: float) -> ProcessState:
    return summarise(
        structs.replace(evidence, looked_sec=watched_sec, quiet_sec=watched_sec), LIVE, stall_after, None
    )


def may_wait_for_a_helper(evidence: Snapshot, watched_sec: float, period: float) -> bool:
    """Whether a rank has stopped advancing in a wait that may be for another process, which is then worth reading.

    The work of its descendants is left aside, since one of them may be in an endless loop.
    """
    after_sec = min(period / 3, details_after(period))
    waiting = (thread for thread in evidence.threads if thread.does_the_work)
    if not period or watched_sec < after_sec:
        return False
    if not any(wait_of(thread).kind in DELEGATING_KINDS or "child" in thread.facts for thread in waiting):
        return False
    own = tuple(progress for progress in evidence.progress if progress.kind != "child")
    return _as_watched(structs.replace(evidence, progress=own), watched_sec, period).idle >= after_sec


def stalling(evidence: Snapshot, watched_sec: float, after_sec: float) -> tuple[bool, bool]:
    """Whether for this long it has shown no progress, or has only used the CPU in one native call.

    And whether it also waits, for other ranks or in one call, so that holding its GIL for a moment delays nothing.
    """
    if watched_sec < after_sec:
        return False, False
    state = _as_watched(evidence, watched_sec, after_sec)
    is_stalling = state.wait.kind not in IDLE_KINDS and (state.is_stuck or state.is_in_one_busy_call)
    return is_stalling, state.wait.kind in PEER_KINDS or state.returned_sec >= after_sec


def without_background_threads(snapshot: Snapshot) -> Snapshot:
    """Keeps the threads that can decide its summary. One that may be a cause keeps them all."""
    if may_be_a_cause(snapshot) or not snapshot.threads:
        return snapshot
    chosen = summarise(snapshot, LIVE, snapshot.period or math.inf, None).thread
    advancing = {progress.tid for progress in snapshot.progress}

    def matters(thread: Thread) -> bool:
        works = not thread.daemon and wait_of(thread).kind != "idle"
        return works or thread.lead or thread is chosen or thread.tid in advancing

    threads = tuple(filter(matters, snapshot.threads))
    returned = {each.tid: snapshot.returned[each.tid] for each in threads if each.tid in snapshot.returned}
    return structs.replace(snapshot, threads=threads, returned=returned)


def summarise(
    snapshot: Snapshot, coverage: Coverage, stall_after: float, quote: Quote | None
) -> ProcessState:
    if not coverage.progress or (snapshot.liveness == "unseen" and not coverage.arrivals):
        stall_after = 0.0  # There is no time to measure, and what is seen stands as it is.
    state = ProcessState(
        snapshot, stall_after, quote, snapshot.threads[0] if snapshot.threads else _NO_THREAD
    )
    if snapshot.liveness in ("unseen", "unreachable", "dead"):
        state.idle = math.inf if snapshot.liveness == "dead" else snapshot.silent_sec
        return state
    waits, is_bound = [wait_of(thread) for thread in snapshot.threads], False
    if waits:
        state.index, is_bound = focus(snapshot, waits, coverage)
        state.thread = snapshot.threads[state.index]
        state.wait = _with_process_evidence(waits[state.index], snapshot, state.thread, stall_after)
        state.completed_sec = state.returned_sec if is_completion(state.wait, state.thread) else math.inf
        is_in_a_call = state.wait.kind != "unknown" or state.returned_sec > 0
        if snapshot.ledger is not None and is_in_a_call:
            state.wait = from_ledger.more_exact(state.wait, state.thread, snapshot.threads, snapshot.ledger)
        is_bound |= state.wait is not waits[state.index] and state.wait.kind in PEER_KINDS
    if quote is not None:
        state.wait = _quoted(state.wait, quote)
    state.idle = min(snapshot.looked_sec, snapshot.quiet_sec, state.completed_sec)
    if state.thread.request_sec is not None:  # The time before that was idle.
        state.idle = min(state.idle, state.thread.request_sec)
    _add_arrival(state)
    if snapshot.progress:
        _add_progress(state, waits, is_bound)
    return state
