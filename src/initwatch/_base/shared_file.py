"""The nameless file behind a rank's board: making one, and knowing one among a process's descriptors."""

from __future__ import annotations

import os

_NAME = "initwatch-board"


def create() -> int:
    """Conda's Pythons are built for an old C library, and lack memfd_create."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_NAME)
    path = f"{'/dev/shm' if os.access('/dev/shm', os.W_OK) else '/tmp'}/{_NAME}-{os.urandom(8).hex()}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


def is_board(target: str) -> bool:
    """For a link in /proc/PID/fd."""
    return _NAME in target and target.endswith(" (deleted)")
