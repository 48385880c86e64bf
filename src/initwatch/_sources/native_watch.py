"""Reads the native frames of threads that have been in one call for long, and of native threads that spin.

A sample shows one moment, and a long call may work and wait by turns. So a running thread is sampled at every
look, and it counts as waiting only since the last sample that showed anything else.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from msgspec import structs

from .._base.formatting import clean
from .._diagnosis.waits import from_native
from .._diagnosis.waits.resolve import wait_of
from .._model.claims import ENGINE_KINDS, IDLE_KINDS, LOCK_KINDS, NATIVE_WORK_KINDS, THREAD_KINDS
from .._model.evidence import Progress, Thread
from .process import Process
from .returns import Returns
from .system.limit import Limiter
from .system.native import stack

_MOST_THREADS = 8  # Of Python's, and as many again of the others.
# Python's frames say all that there is to know of these.
_EXPLAINED = ENGINE_KINDS | IDLE_KINDS | LOCK_KINDS | THREAD_KINDS - {"thread_lock"} | {"child"}


def _with(thread: Thread, found: stack.NativeStack | None) -> Thread:
    if found is None:
        return thread
    return structs.replace(
        thread, native=from_native.telling(found.frames), spins=bool(found.spins), owner=found.owner
    )


def _shows_a_wait(found: stack.NativeStack) -> bool:
    return from_native.claim(_with(Thread(""), found)) is not None


class NativeWatch:
    def __init__(self, process: Process, returns: Returns, limit: Limiter) -> None:
        self._process, self._returns, self._limit = process, returns, limit
        self._found: dict[int, stack.NativeStack] = {}  # By thread, as last read in its present call.
        self._worked_at: dict[int, float] = {}  # For native threads, the last sample that showed work.
        self._waiting: set[int] = set()  # Those whose latest sample showed a wait.
        self.error = ""

    def _read(self, tid: int, earlier: stack.NativeStack | None) -> stack.NativeStack | None:
        if earlier is not None and tid not in self._process.meter.ran:
            return earlier
        try:
            found = self._limit(tid, functools.partial(stack.read, self._process.pid, tid))
        except OSError as error:
            if not isinstance(error, ProcessLookupError):
                self.error = clean(str(error.strerror or error))
            return earlier
        is_vague = found is None or (found.spins is None and not _shows_a_wait(found))
        return earlier if is_vague and earlier is not None else found

    def look(self, threads: list[Thread], after_sec: float, now: float) -> list[Thread]:
        """The threads, with the native frames of those that have been in one call for `after_sec`."""
        earlier, self._found, self.error = self._found, {}, ""
        began = {each.tid: self._returns.call_began(each.tid, now) for each in threads}
        long = {each.tid: each for each in threads if each.frames and now - began[each.tid] > after_sec}
        working = [tid for tid, each in long.items() if each.lead or not each.daemon]
        kinds = {tid: wait_of(long[tid]).kind for tid in working}
        pending = [tid for tid in working if kinds[tid] not in _EXPLAINED]
        may_await_native_threads = not NATIVE_WORK_KINDS.isdisjoint(kinds.values())
        for tid in pending:  # The owners of mutexes are added meanwhile.
            if len(self._found) < _MOST_THREADS and (found := self._read(tid, earlier.get(tid))):
                self._found[tid] = found
                pending += [found.owner] if found.owner in long and found.owner not in pending else []
                before, after = (
                    from_native.call_of(_with(long[tid], each)) for each in (earlier.get(tid), found)
                )
                if tid in earlier and before != after:
                    self._returns.note(tid, now)
        if may_await_native_threads:
            self._sample_native_threads(began.keys(), now)
        else:
            self._waiting, self._worked_at = set(), {}
        threads = [_with(thread, self._found.get(thread.tid)) for thread in threads]
        for thread in threads:
            if thread.owner and thread.owner not in self._process.tasks:
                thread.facts = {**thread.facts, "owner_has_gone": "1"}
        return threads

    def _busy_native_threads(self, of_python: Iterable[int], now: float) -> set[int]:
        meter = self._process.meter
        busy = meter.ran.intersection(each.tid for each in meter.progress(now) if each.kind == "cpu")
        return busy.difference(of_python)

    def may_init_natively(self, of_python: Iterable[int], now: float) -> bool:
        """A non-blocking initialization of NCCL spins on a thread of its own. An unread thread may be that one."""
        busy = self._busy_native_threads(of_python, now)
        stacks = (self._read(tid, None) for tid in busy)
        return len(busy) > 2 * _MOST_THREADS or any(
            found is None or from_native.may_make_a_communicator(found.frames) for found in stacks
        )

    def _sample_native_threads(self, of_python: Iterable[int], now: float) -> None:
        busy = self._busy_native_threads(of_python, now)
        self._waiting &= self._process.tasks.keys()
        self._worked_at = {tid: time for tid, time in self._worked_at.items() if tid in self._process.tasks}
        sampled = {tid: self._read(tid, None) for tid in sorted(busy)[:_MOST_THREADS]}
        for tid in busy:
            found = sampled.get(tid)
            if found is not None and _shows_a_wait(found):
                self._waiting.add(tid)
            elif found is not None and found.spins is not None:
                self._waiting.discard(tid)
                self._worked_at[tid] = now

    def without_spinning(self, progress: Iterable[Progress], now: float) -> Iterator[Progress]:
        """The CPU time of a native thread that only waits, such as NCCL's proxy, is no progress."""
        for each in progress:
            if each.kind != "cpu" or each.tid not in self._waiting:
                yield each
            elif each.tid in self._worked_at:
                yield structs.replace(each, age=now - self._worked_at[each.tid])
