"""Lets the witness read its rank where Yama forbids that, as on stock Ubuntu.

Yama keeps one named tracer for a process, and has no call that says which. Naming another takes the
permission from the last: UCX and Open MPI name "any", so that ranks can copy large messages from each
other. So the witness tries first, and only if it is refused does the rank name a tracer. It names itself,
which admits all its descendants: a later witness, and a crash handler that it may have named before.
"""

from __future__ import annotations

import os

_PR_GET_DUMPABLE, _PR_SET_PTRACER = 3, 0x59616D61
_settled_in = 0  # The pid that has been through this. A forked child starts with no tracer.


def is_open_question() -> bool:
    """True once in a process, if naming a tracer could help. Later the job may have named one of its own."""
    global _settled_in
    settled, _settled_in = _settled_in == os.getpid(), os.getpid()
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as scope:
            return not settled and scope.read().strip() == b"1"
    except OSError:
        return False


def admit_descendants() -> None:
    try:
        import ctypes

        prctl = ctypes.CDLL(None).prctl
        if prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1:  # Otherwise it was not Yama that refused.
            prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (os.getpid(), 0, 0, 0)))
    except (OSError, ImportError, AttributeError):
        pass  # The witness names what it then cannot read.
