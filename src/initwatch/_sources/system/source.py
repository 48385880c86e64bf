"""The source file of a frame in another process."""

from __future__ import annotations

import os

from . import procfs

_LARGEST = 1 << 21


def read_source(pid: int, file: str) -> str:
    """Empty if there is none. Can hang: the source may lie on a hung mount."""
    if file == "<string>":
        command = procfs.command(pid)
        return command[command.index("-c") + 1] if "-c" in command[:-1] else ""
    path = os.path.join(f"/proc/{pid}/cwd", file)
    if not os.path.isfile(path):
        path = f"/proc/{pid}/root{file}"  # In a container, seen from its host.
    return procfs.read(path, _LARGEST).decode("utf-8-sig", "replace") if os.path.isfile(path) else ""
