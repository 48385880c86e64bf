"""What one thread waits in: the table of known waits, checked against what the kernel says."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from msgspec import Struct, structs

from .._model.evidence import Frame, Stack, Thread
from .rules import KNOWN_WAITS, Row, is_idle, rows_for

PEER_KINDS = ("rendezvous", "collective", "message", "peers", "gpu")
LOCK_KINDS = ("file_lock", "marker_lock")
UNKNOWN_GROUP = "?"

_IMPORTING = re.compile(
    r"<frozen importlib|.*/importlib/__init__\.py$|.*/mpi4py/(__init__|_mpiabi)\.py$"
    r"|.*/initwatch/_integrations/auto\.py$"
)
_LIBRARY = re.compile(
    r"<frozen |.*[/\\](site|dist)-packages[/\\](torch|filelock|mpi4py|urllib3|requests|httpx|httpcore|tqdm)[/\\.]"
    r"|(?!.*(site|dist)-packages).*[/\\][Ll]ib(64)?[/\\](python3[.\d]*t?[/\\]|\w+\.py$)|.*[/\\]initwatch[/\\]_(?!demo)"
    r"|(torch|filelock|concurrent)/|(threading|c10d_logger|distributed_c10d|subprocess|socket|queue)\.py$"
)
_WHOLE_WORLD = re.compile(r"(?i)(.*\.)?(\w*world\w*|_?(mpi_?)?comm|(torch\.)?dist(ributed)?)?(\(\))?")
_PART_OF_WORLD = re.compile(
    r"(?i)sub|split|half|pair|node|local|row|col(?!l)|group|cart|(^|[._])[tpde]p([._]|$)"
)
_PEER_ARGUMENT = re.compile(r"\b(?:source|dest|src|dst)\s*=\s*(\d+)")
_ORDER = {id(row): order for order, row in enumerate(KNOWN_WAITS)}
_NEAR_THE_TOP = 24


class Wait(Struct, frozen=True, gc=False):
    kind: str = ""  # A kind from the table, or io, pipe, accept or connect. "": in no known wait.
    name: str = ""
    where: str = ""  # "engine.py:88", in the job's own code.
    on: str = ""  # The path, peer, rank, lock or communicator.
    group: str = ""  # A collective's members, as in "0-3". "": all ranks.


def innermost_index(frames: Sequence[Frame]) -> int:
    """The line that is running, seen through the import machinery."""
    return next((at for at in range(len(frames) - 1, -1, -1) if not _IMPORTING.match(frames[at].file)), -1)


@functools.lru_cache(maxsize=1 << 14)
def _is_library(file: str) -> bool:
    return _LIBRARY.match(file) is not None


def users_index(frames: Sequence[Frame]) -> int:
    """The innermost frame that is not the standard library's or one of the waiting libraries'."""
    found = (at for at in range(len(frames) - 1, -1, -1) if not _is_library(frames[at].file))
    return next(found, innermost_index(frames))


def place(frame: Frame) -> str:
    return f"{frame.file.replace(chr(92), '/').rpartition('/')[2]}:{frame.line}"


def _framed_row(frames: Stack) -> tuple[Row, str] | None:
    """The first row of the table that a frame matches, at its outermost such frame."""
    best = None
    for depth, frame in enumerate(reversed(frames[-_NEAR_THE_TOP:])):
        if frame.function == "<module>" and depth + 1 < len(frames):
            break  # What lies further out is waiting for this import.
        for row in rows_for(frame.file, frame.function):
            fits = row.kind != "idle" and depth < (row.innermost or _NEAR_THE_TOP)
            if fits and (best is None or _ORDER[id(row)] <= _ORDER[id(best[0])]):
                best = row, frame.function
    return best


@functools.lru_cache(maxsize=1 << 12)
def _from_frames(frames: Stack) -> Wait:
    if not frames:
        return Wait()
    where = place(frames[users_index(frames)])
    if is_idle(frames):
        return Wait("idle", "", where)
    framed, code = _framed_row(frames), frames[innermost_index(frames)].code
    for row in KNOWN_WAITS:
        if framed is not None and row is framed[0]:
            # Without the frame's facts, only the calling line hints at a group other than the world.
            group = (
                UNKNOWN_GROUP if re.search(r"\(.*(group|_?pg\b)", frames[users_index(frames)].code) else ""
            )
            return Wait(row.kind, row.name or framed[1].rpartition(".")[2], where, group=group)
        if row.code and code and (match := re.search(row.code, code)):
            found = match.groupdict()
            name, on = found.get("op") or row.name, found.get("on") or ""
            if row.kind == "message":
                peer = _PEER_ARGUMENT.search(code)
                return Wait(row.kind, name, where, peer[1] if peer and _WHOLE_WORLD.fullmatch(on) else "")
            if row.kind == "collective":
                group = (
                    UNKNOWN_GROUP if _PART_OF_WORLD.search(on) or "group" in code.partition("(")[2] else ""
                )
                return Wait(row.kind, name, where, "" if _WHOLE_WORLD.fullmatch(on) else on, group)
            return Wait(row.kind, row.name or name, where, on)
    return Wait("", "", where)


def classify(thread: Thread) -> Wait:
    wait = _from_frames(thread.frames)
    blocked, facts, where = thread.blocked, thread.facts, wait.where
    if blocked == "sleep" and not thread.wakes and thread.frames and "sleep(" in thread.frames[-1].code:
        if not rows_for(thread.frames[-1].file, thread.frames[-1].function) and "path" not in facts:
            return Wait("sleep", "sleep", where)  # Whatever else stands on the same line.
    # filelock never blocks in flock() unless the file system does.
    hung_flock = blocked == "file_lock" and wait.kind == "file_lock" and wait.name != "fcntl"
    if (blocked in ("file_system", "pipe_write") or hung_flock) and not thread.wakes:
        return Wait(
            "io", "a write" if blocked == "pipe_write" else "a file system call", where, thread.target
        )
    if wait.kind in PEER_KINDS:
        if not facts:
            return wait
        peer = facts.get("src") or facts.get("dst") or wait.on
        return structs.replace(wait, on=peer, group=facts.get("group", wait.group))
    if wait.kind in LOCK_KINDS or "path" in facts or blocked == "file_lock":
        soft = "Soft" in facts.get("class", "") or any("_soft" in frame.file for frame in thread.frames[-4:])
        kind = "marker_lock" if soft or wait.kind == "marker_lock" else "file_lock"
        return Wait(kind, "a wait for a lock", where, facts.get("path") or thread.target)
    if "polls" in facts:
        return Wait("peers", "a loop that polls other ranks")
    if wait.name == "getaddrinfo":
        return Wait("socket", "a name lookup", where, "the name server")
    if blocked in ("connect", "socket"):
        return Wait(
            blocked, "a connection" if blocked == "connect" else "a socket call", where, thread.target
        )
    if (wait.kind == "thread_lock" and blocked not in ("futex", "")) or (
        wait.kind == "socket" and blocked == "pipe_read"
    ):
        wait = Wait("", "", where)
    if wait.kind == "join":
        return structs.replace(wait, name="a wait for a thread", on=facts.get("thread", ""))
    if not wait.kind and blocked in _FROM_THE_KERNEL:
        return Wait(*_FROM_THE_KERNEL[blocked], where, thread.target)
    return wait


_FROM_THE_KERNEL = {
    "sleep": ("sleep", "sleep"),
    "child": ("child", "a wait for a child process"),
    "pipe_read": ("pipe", "a read from a pipe"),
    "accept": ("accept", "a wait for a connection"),
}
