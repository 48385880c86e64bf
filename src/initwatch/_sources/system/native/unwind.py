"""Runs a function's DWARF call frame instructions, to find its caller's registers. Pure.

Each instruction of a function has a row. It says how to compute the CFA, which is the caller's stack pointer, and
at which offsets from that the caller's registers are saved. A rule that needs a DWARF expression is not followed:
compilers write those for signal handlers and realigned stacks, and the walk ends there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .elf import Elf
from .registers import PC, RBP, RSP

_KEPT_BY_CALLEES = (3, RBP, 12, 13, 14, 15)
_POINTER_SIZES = {0: 8, 2: 2, 3: 4, 4: 8, 10: 2, 11: 4, 12: 8}  # By the low half of a DW_EH_PE encoding.
_ADVANCES = {2: 1, 3: 2, 4: 4}  # DW_CFA_advance_loc1, 2 and 4, with the size of their operands.


class Row(NamedTuple):
    base: int | None  # The CFA is this register plus `offset`. None: it is an expression.
    offset: int
    saved: dict[int, int | None]  # By register, its offset from the CFA. None: it cannot be recovered.


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, count: int) -> bytes:
        self.at += count
        if self.at > len(self.data):
            raise ValueError("an unwind entry is cut short")
        return self.data[self.at - count : self.at]

    def fixed(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def pointer(self, encoding: int) -> int:
        return self.fixed(_POINTER_SIZES.get(encoding & 15, len(self.data)))

    def leb(self, *, signed: bool = False) -> int:
        value = shift = 0
        while True:
            byte = self.fixed(1)
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value - (1 << shift) if signed and byte & 0x40 else value

    def block(self) -> bytes:
        return self.take(self.leb())

    def rest(self) -> bytes:
        return self.data[self.at :]


class _Common:
    """What a group of functions shares: DWARF's CIE."""

    def __init__(self, body: bytes) -> None:
        augmentation, _, fields = body[5:].partition(b"\0")
        cursor = _Cursor(fields)
        self.code_scale, self.data_scale, _ = cursor.leb(), cursor.leb(signed=True), cursor.leb()
        self.is_augmented, self.encoding = augmentation.startswith(b"z"), 0
        extra = _Cursor(cursor.block() if self.is_augmented else b"")
        for letter in augmentation[1:]:
            encoding = extra.fixed(1) if letter in b"LPR" else 0
            if letter == ord("P"):
                extra.pointer(encoding)
            elif letter == ord("R"):
                self.encoding = encoding
        self.instructions = cursor.rest()


class _Machine:
    def __init__(self, common: _Common) -> None:
        self._common = common
        self.row = self._first = Row(None, 0, {})
        self._remembered: list[Row] = []
        self.run(common.instructions, 0)
        self._first = self.row

    def run(self, instructions: bytes, distance: int) -> None:
        """Up to the instruction that lies `distance` bytes into the function."""
        cursor = _Cursor(instructions)
        while cursor.at < len(instructions) and distance >= 0:
            code = cursor.fixed(1)
            if code >> 6 == 1 or code in _ADVANCES:
                steps = cursor.fixed(_ADVANCES[code]) if code in _ADVANCES else code & 63
                distance -= steps * self._common.code_scale
            elif 0x0C <= code <= 0x0F or code in (0x12, 0x13):
                self._define_cfa(code, cursor)
            elif code == 0x0A:
                self._remembered.append(self.row)
            elif code == 0x0B and self._remembered:
                self.row = self._remembered.pop()
            elif code == 0x2E:  # DW_CFA_GNU_args_size
                cursor.leb()
            elif code:
                self._define_register(code, cursor)

    def _define_cfa(self, code: int, cursor: _Cursor) -> None:
        base, offset, saved = self.row
        if code == 0x0F:
            base, _ = None, cursor.block()
        if code in (0x0C, 0x0D, 0x12):
            base = cursor.leb()
        if code in (0x0C, 0x0E):
            offset = cursor.leb()
        if code in (0x12, 0x13):
            offset = cursor.leb(signed=True) * self._common.data_scale
        self.row = Row(base, offset, saved)

    def _define_register(self, code: int, cursor: _Cursor) -> None:
        register, saved = code & 63 if code >> 6 else cursor.leb(), dict(self.row.saved)
        saved[register] = None
        if code >> 6 == 2 or code in (0x05, 0x11):  # DW_CFA_offset and its longer forms.
            saved[register] = cursor.leb(signed=code == 0x11) * self._common.data_scale
        elif code >> 6 == 3 or code in (0x06, 0x08):  # DW_CFA_restore, and DW_CFA_same_value.
            del saved[register]
            saved |= {key: at for key, at in self._first.saved.items() if key == register and code != 0x08}
        elif code in (0x10, 0x16):
            cursor.block()
        elif code in (0x09, 0x14, 0x15):
            cursor.leb()
        elif code != 0x07:
            raise ValueError(f"unknown unwind instruction {code:#x}")
        self.row = self.row._replace(saved=saved)


def row_at(elf: Elf, address: int) -> tuple[int, Row]:
    """The start of the function around an address, and the row there. Raises as `Elf` does."""
    start, entry_at = elf.function_before(address)
    cursor = _Cursor(elf.entry(entry_at))
    common = _Common(elf.entry(entry_at + 4 - cursor.fixed(4)))
    cursor.pointer(common.encoding)
    if address >= start + cursor.pointer(common.encoding):
        raise ValueError("the address is in no function")
    if common.is_augmented:
        cursor.block()
    machine = _Machine(common)
    machine.run(cursor.rest(), address - start)
    return start, machine.row


def caller(
    row: Row, registers: dict[int, int], word_at: Callable[[int], int | None]
) -> dict[int, int] | None:
    """The caller's registers, as far as they are known. None at the end of the stack, or of what is known."""
    if row.base is None or row.base not in registers:
        return None
    cfa = registers[row.base] + row.offset
    found = {number: registers[number] for number in registers.keys() & _KEPT_BY_CALLEES - row.saved.keys()}
    for number, offset in row.saved.items():
        if offset is not None and (value := word_at(cfa + offset)) is not None:
            found[number] = value
    return {**found, RSP: cfa} if found.get(PC) and cfa > registers[RSP] else None
