"""Tells whether the main thread has run any Python code since the last time of asking.

One long native call and a loop of short ones on the same line have the same stack. Python runs a pending call as
soon as its main thread next runs bytecode. Ours is the C function `sem_post`, so the job's thread runs none of our
Python code, and no frame, trace event or signal shows. At most one is pending at a time.
"""

from __future__ import annotations

import sys

from .._base import c_api

_SEMAPHORE_BYTES = 64


class _Probe:
    def __init__(self) -> None:
        pointer = c_api.c_type("P")
        self._post = pointer(c_api.address("sem_post"))
        self._take, self._add = c_api.function("sem_trywait", "i"), c_api.function("Py_AddPendingCall", "i")
        # Never freed: a pending call may run as late as the interpreter's shutdown.
        self._semaphore = pointer(c_api.function("malloc", "P")(pointer(_SEMAPHORE_BYTES)))
        if not self._semaphore.value or c_api.function("sem_init", "i")(self._semaphore, 0, 0):
            raise OSError("no semaphore")
        self._is_pending, self._count = False, 1

    def count(self) -> int:
        if self._is_pending and not self._take(self._semaphore):
            self._is_pending, self._count = False, self._count + 1
        if not self._is_pending:
            self._is_pending = not self._add(self._post, self._semaphore)
        return self._count


_probe: _Probe | None = None


def prepare() -> None:
    """On the arming thread: the watcher must never load a library, which can hang while it holds the GIL."""
    global _probe
    if _probe is None and sys.platform == "linux":
        try:
            _probe = _Probe()
        except c_api.UNAVAILABLE:
            pass  # The witness then goes by the thread's local variables, as it does for other threads.


def mark() -> int:
    """A number that changes if the main thread has run Python code since the last call. 0 if that is not known."""
    return 0 if _probe is None else _probe.count()
