"""How one rank stands: which of its threads matters, what that waits in, and when it last advanced."""

from __future__ import annotations

import re

from msgspec import Struct, structs

from .._model.evidence import Lock, Progress, Snapshot, Thread
from .._waits.resolve import LOCK_KINDS, PEER_KINDS, Wait, classify, innermost_index

# A thread in one of these is held up by it, whatever the rank's other threads do.
_BINDING = (*PEER_KINDS, *LOCK_KINDS, "io")
_DELEGATING = ("join", "future", "event", "thread_lock")
_NETWORK = ("connect", "socket")
_COMPUTING = ("cpu", "child")
_FROM_THE_GPU = re.compile(r"\.(item|cpu|tolist|numpy)\(")
_MAYBE_MPI = re.compile(
    r"\b(?!torch|np\b|numpy|functools)\w+\.(recv|send|gather|scatter|reduce|probe|Split|Dup)\("
)
_HTTP_CLIENT = re.compile(r"/(http/client\.py|httpcore/)")  # A request, unlike a listener, is owed an answer.
_NO_THREAD = Thread("")


class Standing(Struct, gc=False):
    seen: Snapshot
    thread: Thread
    index: int
    wait: Wait
    patience: float  # Idle for this long, it is stuck. Infinite where it cannot lapse.
    idle: float
    progress: Progress | None = None  # The most telling of what counts, within `patience`.

    @property
    def stuck(self) -> bool:
        return self.idle >= self.patience

    @property
    def done(self) -> bool:
        return self.seen.stage != "starting"

    @property
    def has_checkpoint(self) -> bool:
        return self.seen.elapsed_sec - self.seen.quiet_sec > 1e-6

    @property
    def lock(self) -> Lock | None:
        return next((lock for lock in self.seen.locks if lock.path == self.wait.on), None)


def _held_by_itself(seen: Snapshot, wait: Wait) -> bool:
    locks = (lock for lock in seen.locks if lock.path == wait.on)
    return wait.kind in LOCK_KINDS and any(each.pid == seen.pid for lock in locks for each in lock.holders)


def _focus(seen: Snapshot, waits: list[Wait]) -> tuple[int, bool]:
    """The thread that holds the rank up, and whether the rank's other threads can change that."""
    threads = seen.threads
    leads = [at for at, thread in enumerate(threads) if thread.lead] or [0]
    if seen.liveness == "frozen" and threads[leads[0]].blocked == "futex" and threads[leads[0]].wakes:
        # A thread that wants the GIL wakes every few ms. The one that has it is not among those.
        holders = [
            at
            for at, each in enumerate(threads)
            if each.frames and not (each.blocked == "futex" and each.wakes)
        ]
        holders = [
            at for at in holders if waits[at].kind in ("", "sleep", "io") or waits[at].name == "MPI_Init"
        ]
        if holders:
            return holders[-1], waits[holders[-1]].kind in _BINDING
    for at in leads:
        if waits[at].kind in _BINDING and not _held_by_itself(seen, waits[at]):
            return at, True
    lead = next((at for at in leads if waits[at].kind not in _DELEGATING), leads[0])
    wait = waits[lead]
    if wait.kind in _NETWORK or wait.kind == "child" or len(threads) == 1:
        return lead, False
    others = [at for at in range(len(threads)) if at != lead and waits[at].kind != "idle"]
    joined = [at for at in others if wait.kind == "join" and str(threads[at].ident) == wait.on]
    if joined and waits[joined[0]].kind not in _DELEGATING:
        others = joined
    hands_over = wait.kind in _DELEGATING or wait.kind in LOCK_KINDS

    def works(at: int) -> bool:
        return (
            not threads[at].daemon or at in joined or (wait.kind == "future" and "Pool" in threads[at].name)
        )

    for at in others:
        # A daemon thread that listens to the other ranks is no reason to excuse a rank that sleeps.
        listening = waits[at].kind in ("message", "peers") and not works(at)
        if waits[at].kind in _BINDING and not listening and (hands_over or works(at) or threads[lead].wakes):
            return at, False
    if hands_over or threads[lead].wakes:
        for at in others:
            asks = works(at) or any(_HTTP_CLIENT.search(frame.file) for frame in threads[at].frames)
            if waits[at].kind in _NETWORK and asks and (hands_over or waits[at].kind == "connect"):
                return at, False
        if wait.kind in ("join", "future") and (workers := [at for at in others if works(at)]):
            return workers[0], False
    return lead, False


def _counts(seen: Snapshot, progress: Progress, focus: Thread, waits: list[Wait], bound: bool) -> bool:
    at = next((at for at, thread in enumerate(seen.threads) if thread.tid == progress.tid), None)
    wait = waits[seen.threads.index(focus)] if seen.threads else Wait()
    if progress.kind not in _COMPUTING:
        # Bytes from other ranks arrive on threads of the library's own.
        arriving = progress.kind in ("received", "sent") and wait.kind in PEER_KINDS and at is None
        return not bound or progress.tid == focus.tid or arriving
    if seen.stage != "starting" and progress.kind == "cpu":
        return False  # A ready rank's serving loop may well spin.
    if bound or (at is not None and waits[at].kind in PEER_KINDS):
        return False  # The victims of an MPI or NCCL hang spin.
    if progress.tid == focus.tid or (progress.kind == "child" and wait.kind == "child"):
        return True
    if at is None:  # A native thread works for whoever called into native code. NCCL's own always spin.
        return progress.kind == "child" or wait.kind in ("", "future", "event", "join")
    in_one_long_sleep = wait.kind == "sleep" and not focus.wakes
    rereading = bool(seen.rereading) and wait.kind == "sleep"
    return not seen.threads[at].daemon or not (in_one_long_sleep or rereading or wait.kind in _NETWORK)


def _waits_for_the_gpu(seen: Snapshot, thread: Thread, patience: float) -> bool:
    if not thread.frames:
        return False
    unchanged = thread.arrived_sec is None or thread.arrived_sec >= patience / 2
    spins = any(
        each.kind == "cpu" and each.tid == thread.tid and each.age < patience / 2 for each in seen.progress
    )
    return (unchanged and spins) or bool(
        _FROM_THE_GPU.search(thread.frames[innermost_index(thread.frames)].code)
    )


def _mpi_call(seen: Snapshot, thread: Thread) -> str:
    """A name that many libraries use is MPI's when the thread spins there, with no frame under it."""
    spins = any(each.kind == "cpu" and each.tid == thread.tid for each in seen.progress)
    match = _MAYBE_MPI.search(thread.frames[-1].code) if thread.frames and spins else None
    return match[1] if match else ""


def standing(seen: Snapshot, impatience: float | None = None) -> Standing:
    """`impatience`: for a provisional verdict, how long a silence is taken for a stall."""
    patience = seen.period or float("inf")
    if impatience is not None and not seen.paused:
        patience = min(patience, impatience)
    if seen.liveness in ("unseen", "unreachable", "dead"):
        idle = seen.silent_sec if seen.liveness in ("unseen", "unreachable") else float("inf")
        return Standing(seen, seen.threads[0] if seen.threads else _NO_THREAD, 0, Wait(), patience, idle)
    waits = [classify(thread) for thread in seen.threads]
    index, bound = _focus(seen, waits) if waits else (0, False)
    thread, wait = (seen.threads[index], waits[index]) if waits else (_NO_THREAD, Wait())
    if seen.gpu and not wait.kind and _waits_for_the_gpu(seen, thread, patience):
        wait, bound = Wait("gpu", "a GPU call", wait.where), True
    elif not wait.kind and "mpi4py" in seen.settings and (call := _mpi_call(seen, thread)):
        wait, bound = Wait("message" if call in ("recv", "send") else "peers", call, wait.where), True
    elif seen.connecting and wait.name == "a wait for events":
        wait = Wait("connect", "a connection", wait.where, seen.connecting[0])
    idle = min(seen.looked_sec, seen.quiet_sec)
    if thread.arrived_sec is not None and (wait.kind in _BINDING or wait.kind in _NETWORK):
        # A loop that asks a server again and again is waiting for an answer, not for the network.
        if wait.kind in _NETWORK and thread.arrived_sec < patience:
            wait = Wait("", "", wait.where)
        else:
            idle = min(idle, thread.arrived_sec)
    found = Standing(seen, thread, index, wait, patience, idle)
    if seen.progress:
        counted = [each for each in seen.progress if _counts(seen, each, thread, waits, bound)]
        found.idle = min([idle, *(each.age for each in counted)])
        recent = [each for each in counted if each.age < patience]
        found.progress = min(recent, key=lambda each: _telling(each, patience), default=None)
    if found.progress is not None and wait.kind in (*_DELEGATING, "sleep"):  # Show the thread that works.
        for at, other in enumerate(seen.threads):
            if other.tid == found.progress.tid:
                found.thread, found.index, found.wait = (
                    other,
                    at,
                    structs.replace(wait, where=waits[at].where),
                )
    return found


def _telling(progress: Progress, patience: float) -> tuple[int, bool, float]:
    """Bytes say more than CPU time, and that more than memory or a new line. Then what is named, and fresh."""
    rank = {"cpu": 1, "memory": 2, "moved": 3, "collective": 3, "unmeasured": 4}.get(progress.kind, 0)
    return rank, progress.age > patience / 2 or not progress.target, -progress.rate
