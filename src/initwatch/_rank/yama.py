"""Lets the witness read its rank where Yama forbids that, as on stock Ubuntu.

Under Yama a process can name one tracer that may read it, and no call says which it has named. Naming
another takes the permission from the last. That can harm the job: UCX and Open MPI name "any", so that
ranks can copy large messages from each other. So the witness first tries to read the rank, and only if it
is refused does the rank name a tracer. The rank names itself, which admits all its descendants. That
covers a later witness, and a crash handler that the job may have named before.
"""

from __future__ import annotations

import os
from contextlib import suppress

_PR_GET_DUMPABLE, _PR_SET_PTRACER = 3, 0x59616D61
_asked_in = 0  # A pid and not a flag, because a forked child starts with no tracer and has to ask again.


def should_ask_witness() -> bool:
    """Whether naming a tracer could help. True only once in a process: later, the job may have named its own."""
    global _asked_in
    asked, _asked_in = _asked_in == os.getpid(), os.getpid()
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as scope:
            return not asked and scope.read().strip() == b"1"
    except OSError:
        return False


def admit_descendants() -> None:
    """If this fails, the witness's reports say what it could not read."""
    with suppress(OSError, ImportError, AttributeError):
        import ctypes

        prctl = ctypes.CDLL(None).prctl
        if prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1:  # Otherwise it was not Yama that refused.
            prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (os.getpid(), 0, 0, 0)))
