"""From the bytes of a log, however it was saved, to its lines."""

from __future__ import annotations

import codecs
import functools
import importlib
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any

LONGEST_LINE = 1 << 18  # The rest of a longer line is skipped.
_BLOCK = 1 << 18
# Imported on demand: some builds of Python lack them.
_PACKED: dict[bytes, tuple[Any, ...]] = {
    rb"\x1f\x8b": ("zlib", "decompressobj", 31),
    rb"BZh\d1AY": ("bz2", "BZ2Decompressor"),
    rb"\xfd7zXZ\x00": ("lzma", "LZMADecompressor"),
}


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("initwatch-cp1252", _as_windows_text)


def _unpacked(blocks: Iterable[bytes], module: str, name: str, *arguments: int) -> Iterator[bytes]:
    """Not gzip.open, which drops the last of what it has read when the file is cut off."""
    try:
        make = functools.partial(getattr(importlib.import_module(module), name), *arguments)
    except ImportError:
        raise OSError(
            f"it is compressed, and this Python lacks the {module} module: unpack it first"
        ) from None
    unpacker = make()
    for block in blocks:
        while True:
            try:
                data = unpacker.decompress(block, _BLOCK)
            except Exception as error:  # Each module has its own kind.
                raise OSError(f"its compressed data is damaged ({error})") from None
            yield data
            if unpacker.eof:
                block, unpacker = unpacker.unused_data.lstrip(b"\0"), make()
                if not block:
                    break
            else:
                block = getattr(unpacker, "unconsumed_tail", b"")
                if not block and len(data) < _BLOCK:
                    break


def _decoder(head: bytes) -> codecs.IncrementalDecoder:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return codecs.getincrementaldecoder("utf-32")("replace")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's `>` writes.
        return codecs.getincrementaldecoder("utf-16")("replace")
    even, odd = head[0:64:2], head[1:64:2]
    for name, zeros, letters in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if zeros.count(0) > len(zeros) * 0.8 and 0 not in letters:
            return codecs.getincrementaldecoder(name)("replace")
    return codecs.getincrementaldecoder("utf-8-sig")("initwatch-cp1252")


def batches(stream: IO[bytes]) -> Iterator[list[str]]:
    """The lines, a block's worth at a time."""
    head = stream.read(_BLOCK)
    blocks: Iterator[bytes] = chain([head], iter(lambda: stream.read(_BLOCK), b""))
    for magic, packing in _PACKED.items():
        if re.match(magic, head):
            blocks = _unpacked(blocks, *packing)
    decoder, rest = None, ""
    for block in filter(None, blocks):
        decoder = decoder or _decoder(block)
        text = decoder.decode(block)
        if "\r" in text:  # A progress bar's carriage return ends a line too.
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        lines = text.split("\n")
        lines[0] = rest if len(rest) >= LONGEST_LINE else (rest + lines[0])[:LONGEST_LINE]
        rest = lines.pop()
        yield lines
    yield [rest]
