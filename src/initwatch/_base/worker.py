"""A thread that stays, and runs one task after another."""

from __future__ import annotations

from _queue import SimpleQueue  # gevent replaces the one in `queue`.
from collections.abc import Callable

from .threads import OwnThread, wait_for_end


class Worker:
    """For one calling thread. Tasks must not raise.

    The sampler tells initwatch's work from the job's by thread id, so a witness inside the rank must not
    start a new thread for each probe: an ended thread's CPU time and reads would count as the job's.
    """

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = OwnThread(name, self._run)

    @property
    def has_started(self) -> bool:
        return bool(self._thread.native_id)

    def add(self, task: Callable[[], object]) -> None:
        """The first task starts the thread. Raises RuntimeError if no thread can start."""
        if not self.has_started:
            self._thread.start()
        self._tasks.put(task)

    def _run(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()

    def close(self, timeout: float) -> None:
        """The thread ends after the tasks that it has. Waits up to `timeout` for that."""
        self._tasks.put(None)
        wait_for_end(self._thread, timeout)
