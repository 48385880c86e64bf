"""Finds one address's unwind entry and symbol in an ELF file, without loading any table.

The unwind entry comes from a binary search of `.eh_frame_hdr`. It gives the start of the function, so the symbol
is found by searching the symbol table's bytes for that very number.
"""

from __future__ import annotations

import bisect
import re
import struct
from collections.abc import Callable, Iterator

Read = Callable[[int, int], bytes]  # Takes an offset in the file, and a length.

_LOAD, _EH_FRAME_HEADER = 1, 0x6474E550
_SYMBOL_TABLES, _FUNCTIONS = (2, 11), (2, 10)  # Full and dynamic; plain and indirect.
_VARIABLE = 1
_SORTED_TABLE = b"\x01\x1b\x03\x3b"  # The form of `.eh_frame_hdr` that every linker writes.
_SEGMENT, _SECTION = struct.Struct("<I4xQQ8xQ16x"), struct.Struct("<4xI16xQQI20x")
_SYMBOL = struct.Struct("<IB3xQ8x")
_CHUNK = _SYMBOL.size << 14
_LONGEST_ENTRY, _LONGEST_NAME = 1 << 16, 400


def short_name(symbol: str) -> str:
    """`gloo::Pair::recv` for a C++ symbol: its qualified name, up to any template arguments."""
    match = re.match(r"_ZZ?(N[KVRO]*)?L?(St)?", symbol)
    if match is None:
        return symbol.partition(".")[0]  # Without the compiler's `.cold` or `.part.0`.
    parts, rest = ["std"] if match[2] else [], symbol[match.end() :]
    while (length := re.match(r"L?([0-9]+)", rest)) and (match[1] or len(parts) == bool(match[2])):
        end = length.end() + int(length[1])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or symbol


class Elf:
    """Addresses are those in the file's own headers. Damaged input raises ValueError or struct.error."""

    def __init__(self, read: Read) -> None:
        self._read = read
        header = read(0, 64)
        if not header.startswith(b"\x7fELF\x02\x01"):
            raise ValueError("not a 64-bit ELF file")
        segments_at, sections_at, segment_count, section_count = struct.unpack_from("<32xQQ8xH2xH", header)
        self._segments = list(_SEGMENT.iter_unpack(read(segments_at, segment_count * _SEGMENT.size)))
        self._sections = list(_SECTION.iter_unpack(read(sections_at, section_count * _SECTION.size)))

    def address_of(self, offset: int) -> int:
        for kind, start, address, size in self._segments:
            if kind == _LOAD and start <= offset < start + size:
                return int(address + offset - start)
        raise ValueError("the offset is in no segment")

    def _at(self, address: int, length: int) -> bytes:
        for kind, offset, start, size in self._segments:
            if kind == _LOAD and start <= address < start + size:
                return self._read(offset + address - start, length)
        raise ValueError("the address is in no segment")

    def entry(self, address: int) -> bytes:
        """The body of the record of `.eh_frame` that stands there."""
        return self._at(address + 4, min(int.from_bytes(self._at(address, 4), "little"), _LONGEST_ENTRY))

    def function_before(self, address: int) -> tuple[int, int]:
        """The last function to start at or before the address: its start, and where its unwind entry stands."""
        header = next((start for kind, _, start, _ in self._segments if kind == _EH_FRAME_HEADER), None)
        if header is None or self._at(header, 4) != _SORTED_TABLE:
            raise ValueError("it has no unwind table")

        def row(index: int) -> tuple[int, int]:
            start, entry = struct.unpack("<ii", self._at(header + 12 + 8 * index, 8))
            return header + start, header + entry

        count = int.from_bytes(self._at(header + 8, 4), "little")
        if not (index := bisect.bisect_right(range(count), address, key=lambda index: row(index)[0])):
            raise ValueError("the address is in no function")
        return row(index - 1)

    def _symbols_with(self, wanted: bytes, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """The name, kind and value of each symbol in that table that has these bytes in it."""
        for chunk_at in range(0, size, _CHUNK):
            if not (chunk := self._read(offset + chunk_at, min(_CHUNK, size - chunk_at))):
                break
            at = -1
            while (at := chunk.find(wanted, at + 1)) >= 0:
                yield _SYMBOL.unpack_from(chunk, at - at % _SYMBOL.size)

    def _tables(self) -> list[tuple[int, int, int]]:
        """Each symbol table's offset and size, and the number of the section with its names."""
        return [
            section[1:]
            for section in self._sections
            if section[0] in _SYMBOL_TABLES and section[3] < len(self._sections)
        ]

    def _names(self, start: int) -> Iterator[bytes]:
        for offset, size, strings in self._tables():
            for name, info, value in self._symbols_with(struct.pack("<Q", start), offset, size):
                if value == start and info & 15 in _FUNCTIONS:
                    yield self._read(self._sections[strings][1] + name, _LONGEST_NAME).partition(b"\0")[0]

    def _offsets_of(self, pattern: bytes, strings: int) -> Iterator[int]:
        """Where the names that match stand in that string table."""
        _, offset, size, _ = self._sections[strings]
        for chunk_at in range(0, size, _CHUNK):
            if not (chunk := self._read(offset + chunk_at, min(_CHUNK + _LONGEST_NAME, size - chunk_at))):
                break
            yield from (chunk_at + match.start() for match in re.finditer(pattern + b"\0", chunk))

    def variable(self, pattern: bytes) -> int | None:
        """The address of the variable whose symbol matches that expression. None if it is stripped."""
        for offset, size, strings in self._tables():
            for wanted in self._offsets_of(pattern, strings):
                for name, info, value in self._symbols_with(struct.pack("<I", wanted), offset, size):
                    if name == wanted and info & 15 == _VARIABLE:
                        return int(value)
        return None

    def name_of(self, start: int) -> str:
        """Of the function that starts there, or "" if it is stripped. Of several names, the plainest."""
        names = (short_name(name.decode(errors="replace")) for name in self._names(start))
        return min(names, key=lambda name: (name.startswith("_"), len(name), name), default="")
