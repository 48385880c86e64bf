"""A thread's registers and the top of its stack, without stopping it."""

from __future__ import annotations

import functools
import mmap
import os
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from .. import procfs

RBP, RSP, PC = 6, 7, 16  # Registers go by their DWARF numbers.
_STACK_BYTES = 1 << 14
_SAMPLES, _SAMPLE_NS, _SAMPLING_SEC = 15, 250_000, 0.25

# From linux/perf_event.h and asm/perf_regs.h.
_PERF_EVENT_OPEN, _CLOEXEC = 298, 8
_SOFTWARE, _TASK_CLOCK, _RECORD_SAMPLE = 1, 1, 9
_USER_REGISTERS_AND_STACK = 1 << 12 | 1 << 13
_EXCLUDE_KERNEL_AND_HYPERVISOR = 1 << 5 | 1 << 6
_GENERAL_REGISTERS = 0xFF01FF
_DWARF_NUMBERS = (0, 3, 2, 1, 4, 5, RBP, RSP, PC, *range(8, 16))  # In the order of that mask.
_DATA_HEAD_AT = 1024
_RING_BYTES = 1 << 18  # Room for _SAMPLES, within the 516 kB that any user may lock.
_RECORD = struct.Struct("=IHH")
_REGISTERS = struct.Struct(f"=8x{len(_DWARF_NUMBERS)}QQ")  # The ABI, the registers, the size of the stack.


class Moment(NamedTuple):
    registers: dict[int, int]
    stack: bytes  # From RSP upward. Empty for a blocked thread, whose stack can be read at leisure.
    futex: int = 0  # The address that it waits on.


def of_blocked(pid: int, tid: int) -> Moment | None:
    """None if the thread is running. The kernel shows only two of its registers."""
    fields = procfs.read(f"/proc/{pid}/task/{tid}/syscall").split()
    if len(fields) < 3:
        return None
    futex = int(fields[1], 16) if fields[0] == b"202" else 0
    return Moment({RSP: int(fields[-2], 16), PC: int(fields[-1], 16)}, b"", futex)


@functools.cache
def _may_call_perf() -> bool:
    """A seccomp filter may kill whoever makes the call, as systemd's does. So under one, a child tries first."""
    if b"Seccomp:\t2" not in procfs.read("/proc/self/status"):
        return True
    trial = (
        "import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        f"ctypes.CDLL(None).syscall({_PERF_EVENT_OPEN}, 0, 0, -1, -1, 0)"
    )
    quiet = subprocess.DEVNULL
    return not subprocess.call([sys.executable, "-ISc", trial], stdin=quiet, stdout=quiet, stderr=quiet)


def _open_event(tid: int) -> int:
    import ctypes  # It costs memory, and most witnesses never need it.

    if not _may_call_perf():
        raise PermissionError("a seccomp filter forbids perf_event_open")
    attributes = struct.pack(
        "=IIQQQ8xQ32xQI4x", _SOFTWARE, 96, _TASK_CLOCK, _SAMPLE_NS, _USER_REGISTERS_AND_STACK,
        _EXCLUDE_KERNEL_AND_HYPERVISOR, _GENERAL_REGISTERS, _STACK_BYTES,
    )  # fmt: skip
    arguments = map(ctypes.c_long, (tid, -1, -1, _CLOEXEC))
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    descriptor: int = syscall(
        ctypes.c_long(_PERF_EVENT_OPEN), ctypes.create_string_buffer(attributes), *arguments
    )
    if descriptor < 0:
        raise PermissionError(f"perf_event_open is refused ({os.strerror(ctypes.get_errno())})")
    return descriptor


def _samples(data: bytes) -> Iterator[Moment]:
    at = 0
    while at + _RECORD.size <= len(data):
        kind, _, size = _RECORD.unpack_from(data, at)
        record, at = data[at + _RECORD.size : at + size], at + max(size, _RECORD.size)
        if kind == _RECORD_SAMPLE and len(record) > _STACK_BYTES:
            *values, _ = _REGISTERS.unpack_from(record)
            filled = int.from_bytes(record[-8:], "little")
            yield Moment(dict(zip(_DWARF_NUMBERS, values, strict=True)), record[_REGISTERS.size :][:filled])


def of_running(tid: int) -> list[Moment]:
    """Several samples, within a few milliseconds of its CPU time. Raises PermissionError where the kernel refuses.

    The kernel takes them in a timer interrupt, so the thread gets no signal and no system call is cut short.
    """
    descriptor = _open_event(tid)
    try:
        # The tail is never moved, so the kernel stops writing when the ring is full.
        with mmap.mmap(descriptor, mmap.PAGESIZE + _RING_BYTES) as ring:
            give_up, head = time.monotonic() + _SAMPLING_SEC, 0
            while head < _SAMPLES * _STACK_BYTES and time.monotonic() < give_up:
                time.sleep(0.005)
                (head,) = struct.unpack_from("=Q", ring, _DATA_HEAD_AT)
            return list(_samples(ring[mmap.PAGESIZE : mmap.PAGESIZE + head]))
    finally:
        os.close(descriptor)
