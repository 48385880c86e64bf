"""Maps the shared state of another process, through /proc."""

from __future__ import annotations

import os
from contextlib import suppress

from .._base.shared_file import is_shared_file
from .._inprocess.shared_state import OWNER, WATCHER, SharedState
from .._sources.system import procfs


def state_of(pid: int) -> SharedState | None:
    """None if it has none, or may not be read. The caller closes it, and never writes to it."""
    with suppress(OSError, ValueError):
        for number, target in procfs.descriptors(pid).items():
            if is_shared_file(target):
                descriptor = os.open(f"/proc/{pid}/fd/{number}", os.O_RDWR)
                try:
                    state = SharedState(descriptor)
                finally:
                    os.close(descriptor)
                watcher = int(state.cells[WATCHER])
                if state.cells[OWNER] == pid or (watcher and os.path.exists(f"/proc/{pid}/task/{watcher}")):
                    return state
                state.close()  # It is the parent's, in a child that has just been forked.
    return None
