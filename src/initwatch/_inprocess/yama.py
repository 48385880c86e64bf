"""Lets the witness read its rank where Yama forbids that, as on stock Ubuntu.

Under Yama a process can name one tracer, which may then read it, as may the tracer's descendants. No call says
which it has named, and naming another takes the permission from the last. That can harm the job: UCX and Open
MPI name "any", so that ranks can copy large messages from each other, and a crash handler has itself named.

So the witness first tries to read the rank, and only if it is refused does the rank name a tracer:

- Under `initwatch run` it names `run`, unless `_inprocess.hooks.tracer` has done so.
  The witness descends from that, and so does whichever of the job's
  processes the rank may have named before.
- Otherwise it names the witness, unless it may have named one of its own ancestors or descendants. It then
  leaves that as it is, and the witness's reports say what it could not read.
"""

from __future__ import annotations

import os
from contextlib import suppress

from .._base import child, native
from .._base.descriptors import socket_pair
from .._base.pids import all_pids, ancestors
from .._base.threads import wait_until

_PR_GET_DUMPABLE, _PR_SET_PTRACER = 3, 0x59616D61
_TRIAL_SEC = 3.0
_TRIAL = """import os
try: os.open(f"/proc/{os.getppid()}/mem", os.O_RDONLY)
except PermissionError: os.write(3, b"refused")"""


def is_restricting() -> bool:
    """Whether naming a tracer could help."""
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as scope:
            return scope.read().strip() == b"1"
    except OSError:
        return False


def _refuses_a_child() -> bool:
    """Starts a child to try. It may read this process if that has named itself or an ancestor."""
    ours, theirs = socket_pair()
    try:
        try:
            pid = child.spawn(child.python_command("-c", _TRIAL), [theirs.fileno()])
        finally:
            theirs.close()
        if not wait_until(lambda: child.reap(pid), _TRIAL_SEC):
            child.kill_group(pid)
            wait_until(lambda: child.reap(pid), _TRIAL_SEC)
        return bool(native.Selector([ours.fileno()]).wait(0) and ours.recv(16))
    finally:
        ours.close()


def admit(tracer: int, *, is_ancestor: bool, may_start_child: bool) -> None:
    """Names `tracer`, unless that might take a permission from the job."""
    with suppress(OSError, ImportError, AttributeError):
        import ctypes

        prctl = ctypes.CDLL(None).prctl
        if prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) != 1:  # It was not Yama that refused.
            return
        if is_ancestor or (may_start_child and not _has_other_child(tracer) and _refuses_a_child()):
            prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (tracer, 0, 0, 0)))


def _has_other_child(witness: int) -> bool:
    """A rank that is pid 1 or a subreaper has the witness as a child too."""
    if not child.has_child(os.getpgid(witness)):
        return child.has_child()
    return any(pid != witness and ancestors(pid)[:1] == (os.getpid(),) for pid in all_pids())
