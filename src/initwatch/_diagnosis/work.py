"""Whose work counts as progress of a process.

Most processes have threads that work all the time: telemetry, heartbeats, NCCL's proxy. Their work excuses the
thread that holds the process up only if that thread could be waiting for it.
"""

from __future__ import annotations

from .._model.claims import NATIVE_WORK_KINDS, NETWORK_KINDS, PEER_KINDS, THREAD_KINDS, Basis, Wait
from .._model.evidence import Progress, Thread
from .model import ProcessState

FORMING = ("new_group", "new_subgroups", "split_group")  # These poll a store while they wait.
_TRICKLE = 1e6  # Bytes a second.


def is_completion(wait: Wait, thread: Thread) -> bool:
    """Whether this wait's call returns only when it is done, so that a loop of such calls advances.

    Other calls also return to be tried again, as a poll or a wait with a timeout does.
    """
    if wait.kind == "peers":
        return bool(wait.library) or (wait.basis == Basis.SOURCE and not thread.blocked)
    return wait.kind in ("collective", "message", "gpu", "spin") and wait.call not in FORMING


def _native_thread_counts(progress: Progress, state: ProcessState, waits: list[Wait]) -> bool:
    """A native thread works for whoever has called into native code."""
    kind, returned = waits[state.index].kind if waits else "unknown", state.snapshot.returned
    if kind in NATIVE_WORK_KINDS or progress.tid == state.thread.owner:
        return True
    # The thread may be waiting for another of Python's, which has made such a call.
    callers = (
        each for each, wait in zip(state.snapshot.threads, waits, strict=True) if wait.kind == "unknown"
    )
    return kind in THREAD_KINDS - {"thread_lock"} and any(returned.get(each.tid, 1) > 0 for each in callers)


def _computing_counts(progress: Progress, state: ProcessState, waits: list[Wait], at: int | None) -> bool:
    """For CPU time, the process's own or a child's. `at` is the thread that used it, or None for a native one."""
    snapshot, kind = state.snapshot, waits[state.index].kind if waits else "unknown"
    if state.is_done and progress.kind == "cpu":
        return False  # A ready rank's serving loop may well spin.
    if at is not None and waits[at].kind in (*PEER_KINDS, "spin", "openmp"):
        return False  # The victims of an MPI or NCCL hang spin.
    if progress.tid == state.thread.tid or (progress.kind == "child" and kind == "child"):
        return True
    if at is None:
        return progress.kind == "child" or _native_thread_counts(progress, state, waits)
    if kind == "mutex":
        return progress.tid == state.thread.owner
    # A daemon's CPU time does not excuse a thread that plainly is not waiting for that daemon.
    is_apart = kind == "sleep" or kind in NETWORK_KINDS or (kind == "polling" and bool(snapshot.rereading))
    return not (snapshot.threads[at].daemon and is_apart)


def _is_telemetry(progress: Progress, thread: Thread, wait: Wait) -> bool:
    """For output of a thread that is not the one in `wait`: it comes on a timer, or nobody waits for its trickle."""
    if progress.kind not in ("written", "sent", "ledger", "answered", "moved", "collective"):
        return False
    if progress.kind == "ledger" and wait.kind == "unknown":
        return True  # A native call does not wait for a thread of Python's.
    is_drained = wait.kind == "queue" and wait.call != "get"
    may_be_awaited = is_drained or wait.kind in (
        "polling",
        "join",
        "future",
        "event",
        "event_loop",
        "unknown",
    )
    return thread.is_periodic or (thread.daemon and progress.rate < _TRICKLE and not may_be_awaited)


def counts(progress: Progress, state: ProcessState, waits: list[Wait], is_bound: bool) -> bool:
    """`is_bound`: the thread that holds the process up is held up whatever the others do."""
    threads = state.snapshot.threads
    at = next((at for at, thread in enumerate(threads) if thread.tid == progress.tid), None)
    if progress.kind in ("cpu", "child"):
        return not is_bound and _computing_counts(progress, state, waits, at)
    if at is None:
        # Bytes from other ranks arrive, and collectives end, on the library's own native threads.
        return not is_bound or (
            progress.kind in ("received", "sent", "ledger") and state.wait.kind in PEER_KINDS
        )
    return progress.tid == state.thread.tid or not (
        is_bound or _is_telemetry(progress, threads[at], state.wait)
    )
