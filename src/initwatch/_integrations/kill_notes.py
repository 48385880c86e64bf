"""Notes on a rank's board that one of its ancestors is about to end it.

A rank that its parent ends looks just like one that a person or the scheduler kills: the kernel does not
say who sent a signal. So os.kill and os.killpg are wrapped, which is what subprocess, multiprocessing,
psutil and torchrun call. The wrappers pass the job's own call on unchanged, and send nothing themselves.
"""

from __future__ import annotations

import os
import struct
from time import monotonic

from .._base.shared_file import is_board
from .._rank.shared_state import ENDED_AT, ENDED_WITHIN_SEC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ENDING = (2, 9, 15)  # SIGINT, SIGKILL and SIGTERM. A job may well use the others for something else.
_NOTE = struct.Struct("dd")  # The cells ENDED_AT and ENDED_BY.


class _Noting:
    """Not a function, which as a class's attribute would become a method where the native one does not."""

    def __init__(self, send: Callable[..., None], *, to_group: bool) -> None:
        self.__wrapped__, self._to_group = send, to_group
        self.__module__, self.__name__, self.__doc__ = "os", send.__name__, send.__doc__

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, target: Any, number: Any, /) -> None:
        try:
            if number in _ENDING:
                _leave_notes(_group(abs(target)) if self._to_group or target <= 0 else [target])
        except Exception:
            pass  # As for a wrong argument; or late in shutdown, when even `open` has gone.
        self.__wrapped__(target, number)


def install() -> None:
    for name in ("kill", "killpg"):
        if not isinstance(send := getattr(os, name), _Noting):
            setattr(os, name, _Noting(send, to_group=name == "killpg"))


def _group(leader: int) -> list[int]:
    def is_member(pid: int) -> bool:
        try:
            return os.getpgid(pid) == (leader or os.getpgrp())
        except OSError:
            return False

    try:
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and is_member(int(name))]
    except OSError:
        return []


def _is_descendant(pid: int) -> bool:
    while pid > 1:
        with open(f"/proc/{pid}/stat", "rb") as file:
            pid = int(file.read().rpartition(b") ")[2].split()[1])
        if pid == os.getpid():
            return True
    return False


def _leave_notes(pids: list[int]) -> None:
    for pid in pids:
        try:
            if _is_descendant(pid):
                _leave_note(pid)
        except OSError:
            pass  # It has gone, or is not ours to look into.


def _leave_note(pid: int) -> None:
    with open(f"/proc/{pid}/comm", "rb") as name_of_it:
        if name_of_it.read() == b"initwatch\n":  # A witness has its rank's board open too.
            return
    for name in os.listdir(f"/proc/{pid}/fd"):
        try:
            found = is_board(os.readlink(path := f"/proc/{pid}/fd/{name}"))
        except FileNotFoundError:
            continue
        if found:
            with open(path, "r+b", 0) as board:
                earlier, _ = _NOTE.unpack(os.pread(board.fileno(), _NOTE.size, 8 * ENDED_AT))
                # Of SIGTERM and then SIGKILL, the first says when the rank was told to go.
                if not earlier or monotonic() - earlier > ENDED_WITHIN_SEC:
                    os.pwrite(board.fileno(), _NOTE.pack(monotonic(), os.getpid()), 8 * ENDED_AT)
            return
