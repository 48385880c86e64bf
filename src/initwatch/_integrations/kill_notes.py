"""Records in a rank's shared state that one of its ancestors is about to end it.

The kernel does not say who sent a signal, so a rank that its launcher ends looks just like one that a person or
the scheduler kills. To tell them apart, os.kill and os.killpg are wrapped: subprocess, multiprocessing, psutil
and torchrun all call those. A wrapper writes its note through /proc/PID/fd, then passes the job's call on
unchanged. It sends no signal of its own.
"""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from time import monotonic

from .._base.child import PROCESS_NAME
from .._base.pids import all_pids, ancestors
from .._base.shared_file import is_shared_file
from .._rank.shared_state import ENDED_AT, ENDED_WITHIN_SEC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ENDING_SIGNALS = (2, 9, 15)  # SIGINT, SIGKILL and SIGTERM. A job may well use the others for something else.
_NOTE = struct.Struct("dd")  # The cells ENDED_AT and ENDED_BY.


class _KillWrapper:
    """Replaces os.kill or os.killpg.

    It is an object, not a function: a job may store os.kill as a class attribute, where a Python function would
    become a bound method and the built-in does not.
    """

    def __init__(self, send: Callable[..., None], *, to_group: bool) -> None:
        self.__wrapped__, self._to_group = send, to_group
        self.__module__, self.__name__, self.__doc__ = "os", send.__name__, send.__doc__

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, target: Any, number: Any, /) -> None:
        try:
            if number in _ENDING_SIGNALS:
                for pid in _group(abs(target)) if self._to_group or target <= 0 else [target]:
                    with suppress(OSError):  # The process has gone, or may not be read.
                        _leave_note(pid)
        except Exception:
            # The real call must go ahead: it may have a bad argument to report, or run late in shutdown.
            pass
        self.__wrapped__(target, number)


def install() -> None:
    for name in ("kill", "killpg"):
        if not isinstance(send := getattr(os, name), _KillWrapper):
            setattr(os, name, _KillWrapper(send, to_group=name == "killpg"))


def _group(leader: int) -> list[int]:
    """The members of a process group. 0 means our own, as it does for kill()."""
    members = []
    for pid in all_pids():
        with suppress(OSError):
            if os.getpgid(pid) == (leader or os.getpgrp()):
                members.append(pid)
    return members


def _leave_note(pid: int) -> None:
    if os.getpid() not in ancestors(pid):
        return
    with open(f"/proc/{pid}/comm", "rb") as comm:
        if comm.read().strip() == PROCESS_NAME.encode():  # A witness has the shared state open too.
            return
    for name in os.listdir(f"/proc/{pid}/fd"):
        try:
            found = is_shared_file(os.readlink(path := f"/proc/{pid}/fd/{name}"))
        except FileNotFoundError:
            continue
        if found:
            with open(path, "r+b", 0) as state:
                earlier, _ = _NOTE.unpack(os.pread(state.fileno(), _NOTE.size, 8 * ENDED_AT))
                # When SIGKILL follows SIGTERM, keep the time of the first.
                if not earlier or monotonic() - earlier > ENDED_WITHIN_SEC:
                    os.pwrite(state.fileno(), _NOTE.pack(monotonic(), os.getpid()), 8 * ENDED_AT)
            return
