"""The unnamed file behind a `SharedState`: creates it, and recognises it among a process's descriptors."""

from __future__ import annotations

import os

_NAME = "initwatch-board"


def create() -> int:
    """Returns its descriptor. Conda's Pythons lack memfd_create, so there it is a file that is deleted at once."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_NAME)
    path = f"{'/dev/shm' if os.access('/dev/shm', os.W_OK) else '/tmp'}/{_NAME}-{os.urandom(8).hex()}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


def is_shared_file(target: str) -> bool:
    """Whether a link in /proc/PID/fd with this target leads to such a file."""
    return _NAME in target and target.endswith(" (deleted)")
