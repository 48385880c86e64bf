"""Looks beyond a process that has stopped advancing: at whom its threads wait for, and at its Python descendants.

Reading another process's stacks takes a run of py-spy, and a rank may have dozens of loader workers. So the
helpers are read only once the rank has shown no progress for a while, and then only now and again.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter

from msgspec import structs

from .._base.pids import ancestors
from .._base.settings import details_after
from .._diagnosis.summary import idle_sec
from .._diagnosis.waits.resolve import wait_of
from .._model.claims import DELEGATING_KINDS, IDLE_KINDS
from .._model.evidence import Snapshot, Stack, Thread
from .._sources.outside import OutsideProcess, is_python
from .._sources.system import blocked, links, procfs
from .._sources.system.limit import Limiter

_MOST_HELPERS = 16
_MOST_THREADS = 8  # Of each helper.
_ON_A_PROCESS = ("child", "poll", "pipe_read", "pipe_write")
_BETWEEN_LOOKS_SEC = 0.05
_BUDGET_SEC = 3.0  # For all helpers together. The rank's own sample waits for them.


def _does_the_work(thread: Thread) -> bool:
    return thread.lead or not thread.daemon or thread.request_sec is not None


def note_awaited(evidence: Snapshot, pid: int, limit: Limiter) -> None:
    """Fills in `awaits` of the threads that may be waiting for a descendant, the parent or a sibling."""
    working = filter(_does_the_work, evidence.threads)
    threads = [each for each in working if each.blocked in _ON_A_PROCESS or "child" in each.facts]
    del threads[_MOST_THREADS:]
    if not threads:
        return
    parent = ancestors(pid)[:1]
    among = {
        *procfs.descendants(pid),
        *parent,
        *(each for one in parent for each in procfs.children(one)),
    } - {pid}
    among = {each for each in among if not procfs.is_witness(each)}
    with contextlib.suppress(OSError):
        files = procfs.descriptors(pid)
        for thread in threads:
            thread.awaits = limit(
                ("awaited", thread.tid), functools.partial(links.awaited, pid, thread.tid, files, among)
            )


def _may_wait_for_a_helper(thread: Thread) -> bool:
    return _does_the_work(thread) and (wait_of(thread).kind in DELEGATING_KINDS or "child" in thread.facts)


class Helpers:
    """The helpers of one rank, since its last checkpoint."""

    def __init__(self, pid: int, limit: Limiter) -> None:
        self._pid, self._limit = pid, limit
        self._began = time.monotonic()
        self._read_at = 0.0
        self._snapshots: tuple[Snapshot, ...] = ()
        self._places: list[tuple[int, Stack, str]] = []  # Of the threads, when their `_awaits` were found.
        self._awaits: list[tuple[int, ...]] = []

    def look(self, evidence: Snapshot, period: float) -> tuple[Snapshot, ...]:
        """`evidence` is the rank's latest sample."""
        now = time.monotonic()
        # If only its descendants' CPU time moves, one of them may be in an endless loop.
        own = tuple(each for each in evidence.progress if each.kind != "child")
        idle = idle_sec(structs.replace(evidence, progress=own), now - self._began, period)
        if idle < min(period / 3, details_after(period)) or not any(
            map(_may_wait_for_a_helper, evidence.threads)
        ):
            self._read_at = 0.0
            return ()
        is_due = not self._read_at or now - self._read_at > period
        self._note_awaited(evidence, may_reuse=not is_due)
        if is_due:
            self._snapshots = self._read({pid for thread in evidence.threads for pid in thread.awaits})
            self._read_at = time.monotonic()
        return self._snapshots

    def _note_awaited(self, evidence: Snapshot, *, may_reuse: bool) -> None:
        """The search reads every relative's descriptors. A thread that has not woken still waits for the same."""
        places = [(each.tid, each.frames, each.blocked) for each in evidence.threads]
        has_woken = any(
            each.wakes and _does_the_work(each) and each.blocked in _ON_A_PROCESS for each in evidence.threads
        )
        if may_reuse and places == self._places and not has_woken:
            for thread, awaits in zip(evidence.threads, self._awaits, strict=True):
                thread.awaits = awaits
            return
        note_awaited(evidence, self._pid, self._limit)
        self._places, self._awaits = places, [each.awaits for each in evidence.threads]

    def _read(self, awaited: set[int]) -> tuple[Snapshot, ...]:
        """Those that are not idle. The awaited are read first, then those that wait unlike the rest."""
        channels = {pid: blocked.channel(pid, pid) for pid in procfs.descendants(self._pid) if is_python(pid)}
        alike = Counter(channels.values())
        give_up = time.monotonic() + _BUDGET_SEC
        processes: list[OutsideProcess] = []
        with contextlib.ExitStack() as stack:
            for pid in sorted(channels, key=lambda pid: (pid not in awaited, alike[channels[pid]], -pid)):
                if time.monotonic() > give_up or len(processes) == _MOST_HELPERS:
                    break
                process = stack.enter_context(contextlib.closing(OutsideProcess(pid, native_after=0.0)))
                process.look()
                if _has_a_task(process):
                    processes.append(process)
            time.sleep(_BETWEEN_LOOKS_SEC if processes else 0)
            for process in processes:  # It takes two looks to tell a thread that sleeps from one that polls.
                process.look(with_stacks=False)
            return tuple(_at_rest(each.snapshot_by_role(0.0)) for each in processes if _has_a_task(each))


def _has_a_task(helper: OutsideProcess) -> bool:
    threads = helper.latest.threads
    return bool(helper.stacks and threads) and wait_of(threads[0]).kind not in IDLE_KINDS


def _at_rest(helper: Snapshot) -> Snapshot:
    """Two looks a moment apart say nothing of progress. The rank's own samples count that of its descendants."""
    threads = tuple(structs.replace(thread, arrived_sec=None) for thread in helper.threads[:_MOST_THREADS])
    return structs.replace(helper, threads=threads, progress=(), returned={})
