"""Which processes run on this host, from /proc. Here and not in `_sources.system`, because ranks load it."""

import os

_INT_AND_QUIT = 0b110  # In a mask of signals.


def all_pids() -> list[int]:
    """Raises OSError where there is no /proc."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def ancestors(pid: int) -> tuple[int, ...]:
    """The parent first. The chain ends early at a process that has gone or may not be read."""
    found: list[int] = []
    while True:
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b") ")[2].split()[1])
        except (OSError, IndexError):
            pid = 0
        if not pid or pid in found:
            return tuple(found)
        found.append(pid)


def is_in_the_background(pid: int) -> bool:
    """A shell with no job control starts `command &` with SIGINT and SIGQUIT ignored."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            ignored = int(file.read().partition(b"SigIgn:")[2].split()[0], 16)
    except (OSError, IndexError):
        return False
    return ignored & _INT_AND_QUIT == _INT_AND_QUIT
