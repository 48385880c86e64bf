"""Runs tasks that may hang, such as a log handler or a write, so that the calling thread never waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from . import native
from .threads import OwnThread, try_thread, wait_for_end


class BackgroundQueue:
    """Runs tasks in order, on a thread that exists only while there are some.

    While a task hangs, the newest `most` tasks are kept and older ones are dropped. `on_fault` is called
    with whatever a task raises.
    """

    def __init__(self, name: str, on_fault: Callable[[BaseException], None], most: int = 32) -> None:
        self._name = name
        self._on_fault = on_fault
        self._tasks: deque[Callable[[], object]] = deque(maxlen=most)
        self._lock = native.Lock()
        self._has_runner = False  # Under the lock: some thread is taking tasks.
        self._thread: OwnThread | None = None  # The latest one.

    def add(self, task: Callable[[], object]) -> None:
        with self._lock:
            self._tasks.append(task)
            if self._has_runner:
                return
            self._has_runner = True
            if thread := try_thread(self._name, self._run):
                self._thread = thread
                return
        self._run()  # No thread can start. Blocking the caller is a smaller risk than logging nothing.

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._has_runner = False
                    return
                task = self._tasks.popleft()
            try:
                task()
            except BaseException as error:
                self._on_fault(error)

    def flush(self, timeout: float) -> bool:
        """Waits up to `timeout`, and returns whether all tasks are done."""
        wait_for_end(self._thread, timeout)
        return not self._has_runner
