"""Evidence that cannot be read is not evidence of a stall.

A stall is a period in which no counter moved. Sandboxes and hardened hosts hide some counters, and there a
thread may be at work unseen. That is noted as progress of the kind `unmeasured`, for a thread that has run
since the last look, or that waits on the very thing which is hidden. A thread that never runs is still stuck.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from .._diagnosis.waits.resolve import wait_of
from .._model.claims import LOCK_KINDS, PEER_KINDS, SLEEP_KINDS
from .._model.evidence import Lock, Thread
from .process import Process
from .system import locks as kernel_locks

if TYPE_CHECKING:
    from .._base.raw_stacks import RawThread

_FILES = "its reads and writes cannot be counted here"
_SOCKETS = "the bytes on its connections cannot be counted here"
_MAPPED = "its reading of the mapped file {} cannot be counted here"
_HOLDER = "this system does not show who holds the lock {}"
# gVisor only samples which thread runs, so one that does little may go unnoticed for this long.
_COARSE_CLOCK_SEC = 30.0


class Unmeasured:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._cpu: dict[int, float | None] = {}  # By thread, as the rank itself last told it.
        self._ran_at: dict[int, float] = {}

    def note(
        self, stacks: list[RawThread], threads: list[Thread], locks: tuple[Lock, ...], now: float
    ) -> None:
        before, self._cpu = self._cpu, {raw["tid"]: raw["cpu"] for raw in stacks}
        ran_at, self._ran_at = self._ran_at, {}
        for thread in threads:
            tid, task = thread.tid, self._process.tasks.get(thread.tid)
            clock = before.get(tid), self._cpu.get(tid)
            has_run = tid in self._process.meter.ran or (None not in clock and clock[0] != clock[1])
            self._ran_at[tid] = now if has_run else ran_at.get(tid, now)
            is_coarse = task is not None and not task.sched and not task.sleeps
            may_have_run = has_run or (is_coarse and now - self._ran_at[tid] < _COARSE_CLOCK_SEC)
            works = thread.lead or not thread.daemon
            if works and (hidden := self._hidden(thread, locks, has_run, may_have_run)):
                self._process.meter.note("unmeasured", tid, now, target=hidden)

    def _hidden(self, thread: Thread, locks: tuple[Lock, ...], has_run: bool, may_have_run: bool) -> str:
        process, wait = self._process, wait_of(thread)
        if wait.kind in LOCK_KINDS:
            is_known = any(each.path == wait.target and (each.marker or each.holders) for each in locks)
            is_hidden = not is_known and sys.platform == "linux" and not kernel_locks.are_listed()
            return _HOLDER.format(wait.target) if is_hidden else ""
        if wait.kind in (*PEER_KINDS, "idle"):
            return ""
        if not process.counts_files:
            return _FILES if has_run else ""
        if not process.counts_sockets and (has_run or (may_have_run and wait.kind not in SLEEP_KINDS)):
            return _SOCKETS
        if not process.counts_mapped and may_have_run and (path := process.mapped_file()[0]):
            return _MAPPED.format(path)
        return ""
