"""Walks one thread's native stack, from its innermost frame out to the Python interpreter."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import struct
from collections import Counter
from typing import NamedTuple

from ...._base.formatting import clean
from ...._model.evidence import NativeFrame
from .. import procfs
from . import registers, unwind
from .elf import Elf
from .registers import PC, RSP, Moment

_MOST_FRAMES = 64
_MOST_KNOWN = 1 << 14
_INTERPRETER = "_PyEval_EvalFrameDefault"
_MUTEX_OWNER_AT = 8  # In glibc's pthread_mutex_t, after the futex word and the count.
_LEAST_SAMPLES, _LEAST_REPEATS = 10, 5

# By file and offset. All ranks of a host load the same files, so each address is looked up once for all of them.
_known: dict[tuple[bytes, int], tuple[str, unwind.Row | None]] = {}


class NativeStack(NamedTuple):
    frames: tuple[NativeFrame, ...]  # Outermost first.
    # It runs, but its registers do not change. None: there were too few samples, as of a thread that is mostly in
    # the kernel or waits for a core.
    spins: bool | None = False
    owner: int = 0  # If it waits for a mutex, the thread that has it.


class _Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    identity: bytes  # The file's device and inode.
    path: str


def _code_mappings(pid: int) -> list[_Mapping]:
    found = []
    for line in procfs.read(f"/proc/{pid}/maps", 1 << 23).splitlines():
        fields = line.split(None, 5)
        if len(fields) == 6 and b"x" in fields[1]:
            start, end = (int(address, 16) for address in fields[0].split(b"-"))
            found.append(
                _Mapping(start, end, int(fields[2], 16), b" ".join(fields[3:]), os.fsdecode(fields[5]))
            )
    return found


class _Target(contextlib.ExitStack):
    """A process's memory and libraries. No file stays open afterwards, since that would keep its mount busy."""

    def __init__(self, pid: int) -> None:
        super().__init__()
        self._pid, self._mappings = pid, _code_mappings(pid)
        self._memory = self._open(f"/proc/{pid}/mem")
        self._files: dict[bytes, Elf] = {}

    def _open(self, path: str) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        self.callback(os.close, descriptor)
        return descriptor

    def number_at(self, address: int, size: int = 8) -> int | None:
        try:
            return int.from_bytes(os.pread(self._memory, size, address), "little")
        except (OSError, OverflowError):
            return None

    def _elf(self, mapping: _Mapping) -> Elf:
        if mapping.identity not in self._files:
            is_vdso = (
                mapping.path == "[vdso]"
            )  # It has no file, and a spinning thread often reads the clock in it.
            descriptor = self._memory if is_vdso else self._open(f"/proc/{self._pid}/root{mapping.path}")
            base = mapping.start if is_vdso else 0
            self._files[mapping.identity] = Elf(lambda at, length: os.pread(descriptor, length, base + at))
        return self._files[mapping.identity]

    def _look_up(self, address: int) -> tuple[NativeFrame, unwind.Row | None] | None:
        at = bisect.bisect_right(self._mappings, address, key=lambda mapping: mapping.start)
        if not at or address >= (mapping := self._mappings[at - 1]).end:
            return None
        key = mapping.identity, address - mapping.start + mapping.offset
        if (found := _known.get(key)) is None:
            try:
                elf = self._elf(mapping)
                start, row = unwind.row_at(elf, elf.address_of(key[1]))
                found = clean(elf.name_of(start), 120), row
            except (
                FileNotFoundError,
                ValueError,
                OverflowError,
                struct.error,
            ):  # Deleted, or without tables.
                found = "", None
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            _known[key] = found
        return NativeFrame(clean(os.path.basename(mapping.path), 80), found[0]), found[1]

    def _word_at(self, moment: Moment, address: int) -> int | None:
        """Past the sampled part of a stack come the outer frames, which a thread in one call does not change."""
        at = address - moment.registers[RSP]
        if 0 <= at <= len(moment.stack) - 8:
            return int.from_bytes(moment.stack[at : at + 8], "little")
        return self.number_at(address)

    def walk(self, moment: Moment) -> tuple[NativeFrame, ...]:
        frames: list[NativeFrame] = []
        state: dict[int, int] | None = moment.registers
        # A return address lies just past its call, and so perhaps in the next function.
        while state and len(frames) < _MOST_FRAMES and (found := self._look_up(state[PC] - bool(frames))):
            frame, row = found
            if frame.function == _INTERPRETER:
                break
            frames.append(frame)
            state = row and unwind.caller(row, state, functools.partial(self._word_at, moment))
        return tuple(reversed(frames))


def _spins(samples: list[Moment]) -> bool:
    """Work changes a counter or a pointer all the time. A loop that reads a clock does too, and is missed."""
    registers_by_address: dict[int, set[tuple[int, ...]]] = {}
    for sample in samples:
        registers_by_address.setdefault(sample.registers[PC], set()).add(tuple(sample.registers.values()))
    is_repeating = all(len(states) == 1 for states in registers_by_address.values())
    return is_repeating and len(samples) - len(registers_by_address) >= _LEAST_REPEATS


def read(pid: int, tid: int) -> NativeStack | None:
    """None if the thread was not caught. Raises OSError with the reason if it cannot be read. Can hang."""
    if os.uname().machine != "x86_64":
        raise OSError("only x86-64 is supported")
    with _Target(pid) as target:
        if (moment := registers.of_blocked(pid, tid)) is not None:
            frames = target.walk(moment)
            if registers.of_blocked(pid, tid) != moment:
                return None
            is_mutex = moment.futex and any("pthread_mutex_" in frame.function for frame in frames[-3:])
            owner = target.number_at(moment.futex + _MUTEX_OWNER_AT, 4) if is_mutex else 0
            return NativeStack(frames, owner=owner or 0)
        if not (samples := registers.of_running(tid)):
            return None
        walks = [target.walk(sample) for sample in samples]
        # A walk that ended early, as in a stub with no unwind entry, starts elsewhere than the whole ones.
        outermost = Counter(walk[:1] for walk in walks).most_common(1)[0][0]
        commonest = Counter(walk for walk in walks if walk[:1] == outermost).most_common(1)[0][0]
        if len(samples) < _LEAST_SAMPLES:
            return NativeStack(commonest, None)
        return NativeStack(commonest, all(walks) and _spins(samples))  # An empty walk is in the interpreter.
