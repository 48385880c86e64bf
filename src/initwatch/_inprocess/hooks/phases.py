"""Gives a process that is not a rank somewhere to record its phases: a server, an engine core, an unarmed worker.

It gets a `SharedState` in a file, with its pid in OWNER, and no thread and no witness, so WATCHER stays 0.
`initwatch run` reads the file through /proc/PID/fd. If the process arms, its phases move to the rank's state and
the file is closed for good.
"""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from time import monotonic

from ..._base import shared_file
from ..._base.descriptors import above_standard_streams, identity
from .. import marks
from ..marks import checkpoint, is_recording
from ..shared_state import OWNER, SIZE, STAMP, SharedState

__all__ = ["checkpoint", "is_recording", "make_state", "open_phase"]

_tried: dict[int, object] = {}  # By pid. One try for each process, by whichever thread comes first.


def open_phase(name: str, began: float) -> marks.phase:
    """`began` may be before the process had a state."""
    phase = marks.phase(name)
    phase.enter_since(began)
    return phase


class _UnarmedState(SharedState):
    def __init__(self, descriptor: int) -> None:
        os.posix_fallocate(descriptor, 0, SIZE)  # Or a full /dev/shm would mean SIGBUS later.
        super().__init__(descriptor)
        self._file: int | None = descriptor
        self._identity = identity(descriptor)
        self.cells[STAMP], self.cells[OWNER] = monotonic(), os.getpid()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is None:
            return
        if identity(file) == self._identity:
            os.close(file)
        else:
            self.abandon()  # The job has closed every descriptor, and may have reused the numbers.
        super().close()


def make_state() -> None:
    """Does nothing in a process that has one, or is or was a rank."""
    if _tried or marks.has_been_armed() or _tried.setdefault(os.getpid(), mine := object()) is not mine:
        return
    # AttributeError: there is no posix_fallocate where there is no /proc to read the file through.
    with suppress(OSError, AttributeError), above_standard_streams():
        if signal.getsignal(signal.SIGXFSZ) != signal.SIG_IGN:
            return  # Python ignores it by default. Otherwise a limit on file sizes could kill the process here.
        descriptor = shared_file.create()
        try:
            state = _UnarmedState(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        marks.use_until_armed(state)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tried.clear)
