"""Reads a process's shared states from outside, as `initwatch run` does for those that are not ranks."""

import contextlib
import os
from typing import NamedTuple

from initwatch._base.shared_file import is_shared_file
from initwatch._inprocess.shared_state import OWNER, WATCHER, SharedState


class State(NamedTuple):
    owner: int
    watcher: int
    open: list
    finished: list  # Name, start and end.


def states(pid):
    """One for each file, however many descriptors lead to it."""
    found = {}
    with contextlib.suppress(FileNotFoundError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                if is_shared_file(os.readlink(path := f"/proc/{pid}/fd/{number}")):
                    with open(path, "r+b") as file, contextlib.closing(SharedState(file.fileno())) as state:
                        cells = [int(state.cells[cell]) for cell in (OWNER, WATCHER)]
                        seen = State(*cells, state.phase_names(), state.finished_after(0)[1])
                        found[os.fstat(file.fileno()).st_ino] = seen
    return list(found.values())
