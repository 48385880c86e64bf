"""Tells small requests that get a job's work done from those that only poll a server.

The counters are alike for both, so the job's own loop decides. A coroutine's loop is on no stack, and shows only
when the tasks are read, which is after half a period with no progress.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .._diagnosis.waits.places import is_installed, is_pool_worker
from .._model.claims import Wait
from .._model.evidence import Thread
from .loops import Loop
from .process import Process

if TYPE_CHECKING:
    from .._base.raw_stacks import RawFrames
    from .._inprocess.protocol import RawTask

_FRAMES_TO_A_LOOP = 8


class Answers:
    def __init__(self, process: Process, loop_at: Callable[[str, int], Loop | None]) -> None:
        self._process, self._loop_at = process, loop_at
        self._task_count = 0
        self._tasks_work = False  # By their latest reading, which counts only once.
        self._received: dict[str, int] = {}  # By socket, at the last look.
        self._peer = ""  # One that has sent bytes, or been connected to, since the look before.

    def _own_loop(self, frames: RawFrames) -> Loop | None:
        """The innermost loop in the job's own code. A library's loops are its retries."""
        own = [(file, line) for file, line, _ in frames if not is_installed(file)][
            : -_FRAMES_TO_A_LOOP - 1 : -1
        ]
        return next(filter(None, (self._loop_at(*place) for place in own)), None)

    def take_tasks(self, tasks: Sequence[RawTask]) -> None:
        loops = list(filter(None, (self._own_loop(frames) for _, frames, _ in tasks)))
        before, self._task_count = self._task_count, sum(count for *_, count in tasks)
        are_in_step = bool(loops) and all(loop.goes_through_work for loop in loops)
        self._tasks_work = are_in_step or (self._task_count < before and not any(loop.asks for loop in loops))

    def look(self) -> None:
        sockets = {name: each for name, each in self._process.sockets.items() if not each.connecting}
        moved = (each.peer for name, each in sockets.items() if each.received != self._received.get(name))
        self._peer = next(moved, "") if self._received else ""
        self._received = {name: each.received for name, each in sockets.items()} or {"": 0}

    def note(self, frames: RawFrames, thread: Thread, wait: Wait, now: float) -> None:
        """For a thread that has run Python code since the last look."""
        if wait.kind in ("socket", "event_loop") and self._tasks_work and self._peer:
            self._tasks_work = False
            self._process.meter.note("answered", thread.tid, now, target=self._peer)
        elif wait.kind == "socket":
            loop = self._own_loop(frames)
            if loop.goes_through_work if loop else is_pool_worker(thread.frames):
                self._process.meter.note("answered", thread.tid, now, target=wait.target)
