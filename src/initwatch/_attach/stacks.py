"""One process's stacks as its own watcher would give them, put together from py-spy and its memory."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec import Struct

from .._probes import procfs, pyspy
from .._probes.limit import Limiter
from .._waits.frame_facts import facts_to_read
from .attributes import read_attributes, read_text

if TYPE_CHECKING:
    from .._base.raw_stacks import RawThread

_JSON_SEC, _TEXT_SEC = 3.0, 5.0
_ATTEMPTS = 6
_NEAR_THE_TOP = 16
_RANK_NAMES = ("rank", "global_rank", "world_rank", "rank_id", "tp_rank", "local_rank")
_FORMING = ("init_process_group", "_create_c10d_store")
_SIZE_NAMES = ("world_size", "world", "nprocs", "num_ranks")


class _Local(Struct):
    name: str
    addr: int
    arg: bool
    repr: str | None = None


class _Frame(Struct):
    name: str
    filename: str
    line: int
    locals: list[_Local] | None = None

    @property
    def function(self) -> str:
        return self.name.rpartition(".")[2]

    def local(self, name: str) -> _Local | None:
        return next((each for each in self.locals or () if each.name == name), None)


class _Trace(Struct):
    thread_id: int
    frames: list[_Frame]  # Innermost first.
    thread_name: str | None = None
    os_thread_id: int | None = None
    owns_gil: bool = False


class Dump(NamedTuple):
    threads: list[RawThread]  # As from `_rank.stacks.capture`, the main one first.
    gil: int | None = None  # The index of the thread that holds it.
    rank: int | None = None  # As its arguments say.
    world_size: int | None = None
    without_locals: bool = False


def _plain(local: _Local | None) -> str | None:
    match = re.fullmatch(r'"(.*)"|(\d+)', local.repr or "", re.S) if local else None
    return match and (match[1] or match[2])


def _number(frames: list[_Frame], names: tuple[str, ...]) -> int | None:
    found = (each for name in names for frame in frames if (each := frame.local(name)) and each.arg)
    return next((int(each.repr) for each in found if each.repr and re.fullmatch(r"\d{1,7}", each.repr)), None)


def _claimed(traces: list[_Trace]) -> tuple[int | None, int | None]:
    """The rank and world size given to torch, or else to the worker's outermost function that takes one."""
    forming = [frame for trace in traces for frame in trace.frames if frame.function in _FORMING]
    own: list[_Frame] = []
    for frame in traces[0].frames:
        if frame.filename.endswith("multiprocessing/process.py"):
            break  # In a forked worker, the parent's frames lie further out.
        own.insert(0, frame)
    spawned = [frame for frame in own if frame.filename.endswith("torch/multiprocessing/spawn.py")]
    ranks = (_number(forming, ("rank",)), _number(own, _RANK_NAMES), _number(spawned, ("i",)))
    size = _number(forming, ("world_size",)) or _number(own, _SIZE_NAMES)
    return next((rank for rank in ranks if rank is not None), None), size


def _passed_a_group(frames: list[_Frame]) -> bool | None:
    """torch fills in the default group, so only the arguments that its wrapper got show what was passed."""
    wrappers = [frame for frame in frames if frame.filename.endswith("c10d_logger.py") and frame.locals]
    if not wrappers:
        return None
    passed = " ".join(each.repr or "" for each in wrappers[-1].locals or ())
    return "ProcessGroup" in passed or "..." in passed


class StackReader:
    def __init__(self, pid: int, limit: Limiter) -> None:
        self._pid, self._limit = pid, limit
        self._json_hangs = False

    def read(self) -> Dump:
        """Raises PermissionError if py-spy is refused, and OSError if it finds no stack."""
        traces = None if self._json_hangs else self._traces()
        if traces is None:
            threads = pyspy.dump(self._pid, _TEXT_SEC, with_facts=True)
            threads.sort(key=lambda thread: (thread["name"] != "MainThread", thread["tid"] != self._pid))
            threads[0]["tid"] = threads[0]["tid"] or self._pid
            return Dump(threads, without_locals=True)
        traces = [trace for trace in reversed(traces) if trace.frames]  # py-spy lists the newest first.
        traces.sort(key=lambda trace: (trace.os_thread_id != self._pid, trace.thread_name != "MainThread"))
        return Dump(
            [self._thread(trace, main=not at) for at, trace in enumerate(traces)],
            next((at for at, trace in enumerate(traces) if trace.owns_gil), None),
            *_claimed(traces),
            without_locals=traces[0].frames[0].locals is None,
        )

    def _traces(self) -> list[_Trace] | None:
        """Only the JSON form says that a sleeping thread holds the GIL. It opens source files, so can hang."""
        command = [pyspy.program(), "dump", "--nonblocking", "--full-filenames", "--json"]
        for attempt in range(_ATTEMPTS):
            extra = ["--pid", str(self._pid), *["--locals"] * (attempt < _ATTEMPTS - 2)]
            reader = subprocess.Popen(
                command + extra,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={},
            )
            try:
                output, errors = reader.communicate(timeout=_JSON_SEC)
            except subprocess.TimeoutExpired:
                reader.kill()  # Our own py-spy, never the rank.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    reader.communicate(timeout=0.2)
                self._json_hangs = True
                return None
            if b"find a python interpreter" in errors and attempt:
                raise NoInterpreter("py-spy finds no interpreter in it")
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                traces = msgspec.json.decode(output, type=list[_Trace])
                if any(trace.frames for trace in traces):
                    return traces
        return None

    def _attributes(self, local: _Local | None, *names: str) -> dict[str, str]:
        if local is None:
            return {}
        try:
            return self._limit("attributes", lambda: read_attributes(self._pid, local.addr, names))
        except OSError:
            return {}

    def _outer_tid(self, inner: int) -> int:
        """A thread in a container knows itself by another id."""
        folder = f"/proc/{self._pid}/task"
        with contextlib.suppress(OSError):
            for tid in [] if not inner or os.path.exists(f"{folder}/{inner}") else os.listdir(folder):
                if re.search(rb"NSpid:.*\t%d\n" % inner, procfs.read(f"{folder}/{tid}/status")):
                    return int(tid)
        return inner

    def _thread(self, trace: _Trace, main: bool) -> RawThread:
        outermost = trace.frames[-1]
        itself = outermost.local("self") if outermost.function == "_bootstrap" and not main else None
        known = self._attributes(itself, "_daemonic", "_native_id")
        tid = trace.os_thread_id or int(known.get("_native_id", 0))
        return {
            "name": trace.thread_name or ("MainThread" if main else f"Thread {trace.thread_id:#x}"),
            "ident": trace.thread_id,
            "tid": self._outer_tid(tid) or (self._pid if main else 0),
            "daemon": not main and known.get("_daemonic") != "0",
            "cpu": None,
            "frames": [(frame.filename, frame.line, frame.function) for frame in reversed(trace.frames)],
            "facts": self._facts(trace.frames[:_NEAR_THE_TOP]),
        }

    def _facts(self, frames: list[_Frame]) -> dict[str, str]:
        facts: dict[str, str] = {}
        for frame in frames:
            for fact, expression in facts_to_read(frame.filename, frame.function):
                if fact not in facts and (value := self._evaluate(frame, expression)) is not None:
                    facts[fact] = value
        if _passed_a_group(frames) is False:
            facts.pop("group", None)
        return facts

    def _evaluate(self, frame: _Frame, expression: str) -> str | None:
        name, _, attribute = expression.partition(".")
        local = frame.local(name)
        if local is None or not (local.repr or "").startswith("<"):
            value = None if attribute else _plain(local)
            return self._whole(local, value) if local and value and value.endswith("...") else value
        if attribute == "__class__.__name__":
            return (local.repr or "")[1:].partition(" ")[0]
        if name == "group":
            return "?"  # Its members lie in torch's globals, which cannot be reached from here.
        return self._attributes(local, attribute).get(attribute) if attribute else None

    def _whole(self, local: _Local, cut: str) -> str:
        """py-spy cuts long strings short, and a cache's lock often has a long path."""
        try:
            return self._limit("text", lambda: read_text(self._pid, local.addr)) or cut
        except OSError:
            return cut


class NoInterpreter(OSError):
    """Python has shut down in a process that lingers, or it is a build that py-spy cannot read."""
