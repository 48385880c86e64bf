"""Evidence that cannot be read is not evidence of a stall.

A stall is a period in which no counter moved. Sandboxes and hardened hosts hide some counters, and there a
thread may be at work unseen. That is noted as progress of the kind `unmeasured`, for a thread that has run
since the last look, or that waits on the very thing which is hidden. A thread that never runs is still stuck.
"""

from __future__ import annotations

import sys
from typing import Any

from .._diagnosis.waits import LOCK_KINDS, PEER_KINDS, classify
from .._model import Lock, Thread
from .._probes import locks as kernel_locks
from .process import Process

_FILES = "its reads and writes cannot be counted here"
_SOCKETS = "the bytes on its connections cannot be counted here"
_HOLDER = "this system does not show who holds the lock {}"


class Unmeasured:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._cpu: dict[int, float | None] = {}  # By thread, as the rank itself last told it.

    def note(
        self, stacks: list[dict[str, Any]], threads: list[Thread], locks: tuple[Lock, ...], now: float
    ) -> None:
        before, self._cpu = self._cpu, {raw["tid"]: raw.get("cpu") for raw in stacks}
        for thread in threads:
            earlier, cpu = before.get(thread.tid), self._cpu.get(thread.tid)
            has_run = thread.tid in self._process.meter.ran or (None not in (earlier, cpu) and earlier != cpu)
            if (thread.lead or not thread.daemon) and (hidden := self._hidden(thread, has_run, locks)):
                self._process.meter.note("unmeasured", thread.tid, now, target=hidden)

    def _hidden(self, thread: Thread, has_run: bool, locks: tuple[Lock, ...]) -> str:
        process, wait = self._process, classify(thread)
        if wait.kind in LOCK_KINDS:
            lock = next((each for each in locks if each.path == wait.on), None)
            is_seen = lock is not None and (lock.marker or bool(lock.holders))
            return (
                ""
                if is_seen or sys.platform != "linux" or kernel_locks.are_listed()
                else _HOLDER.format(wait.on)
            )
        if wait.kind in (*PEER_KINDS, "idle"):
            return ""
        if not process.counts_files:
            return _FILES if has_run else ""
        # gVisor's clocks tick too coarsely to show a thread that only takes in a slow download.
        may_receive = has_run or (wait.kind == "socket" and not thread.blocked)
        return _SOCKETS if may_receive and not process.counts_sockets else ""
