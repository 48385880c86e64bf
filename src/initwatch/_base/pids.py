"""Which processes run on this host, from /proc. Here and not in `_sources.system`, because ranks load it."""

import os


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
