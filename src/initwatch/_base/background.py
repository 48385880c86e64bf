"""Runs what may hang, such as a log handler or a write, away from the thread that must not."""

from __future__ import annotations

from collections import deque

from . import native
from .threads import OwnThread, wait_for_end

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class BackgroundQueue:
    """Runs tasks in order, on a thread that exists only while there are some.

    While one hangs, the newest `most` wait and older ones are dropped.
    """

    def __init__(self, name: str, on_fault: Callable[[BaseException], None], most: int = 32) -> None:
        self._name = name
        self._on_fault = on_fault
        self._tasks: deque[Callable[[], object]] = deque(maxlen=most)
        self._lock = native.Lock()
        self._runner: OwnThread | None = None  # Under the lock: the thread that takes tasks.
        self._last: OwnThread | None = None

    def add(self, task: Callable[[], object]) -> None:
        with self._lock:
            self._tasks.append(task)
            if self._runner is not None:
                return
            self._runner = OwnThread(self._name, self._run)
            try:
                self._runner.start()
                self._last = self._runner
                return
            except RuntimeError:
                pass
        self._run()  # Threads have run out. Better to risk the caller's than to say nothing.

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._runner = None
                    return
                task = self._tasks.popleft()
            try:
                task()
            except BaseException as error:
                self._on_fault(error)

    def flush(self, timeout: float) -> bool:
        """Whether all tasks have been done."""
        wait_for_end(self._last, timeout)
        return self._runner is None
