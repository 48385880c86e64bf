"""Reads a dump of torch's flight recorder, which is a pickle or JSON.

Loading a pickle runs whatever code it names. So `pickle` is not used. `pickletools` only lists the instructions,
and the few that build numbers, strings and containers are followed here. Any other is refused.
"""

from __future__ import annotations

import json
import pickletools
import re
from collections.abc import Callable
from typing import IO, Any

import msgspec

from ..._diagnosis.waits.flight_recorder import Dump, ledger_of_dump
from ..._model.evidence import Ledger

LARGEST = 16 << 20
_MOST_CONTAINERS = 500_000  # torch's default of 2,000 entries takes about 30,000.
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(
    rb'\s*\{\s*"(?:comm_lib_version|entries|nccl_comm_state|nccl_version|pg_config|pg_status)"'
)
_VALUES = re.compile(r"BININT[12]?|LONG1|BINFLOAT|(SHORT_)?BINUNICODE")
_CONSTANTS: dict[str, Callable[[], object]] = {
    "NONE": lambda: None, "NEWTRUE": lambda: True, "NEWFALSE": lambda: False,
    "EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple,
}  # fmt: skip
# How many values an instruction takes from the stack. None: all since the last mark.
_TAKES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None, "APPEND": 1, "APPENDS": None, "SETITEM": 2,
          "SETITEMS": None}  # fmt: skip


class NoDumpError(OSError):
    """The file begins like a dump, but is none, or is too large."""


def is_dump(head: bytes) -> bool:
    return bool(_PICKLE.match(head) or _JSON.match(head))


def _combine(name: str, stack: list[Any], marks: list[int]) -> None:
    count = _TAKES[name]
    start = marks.pop() if count is None else len(stack) - count
    items, stack[start:] = stack[start:], []
    if name.startswith("TUPLE"):
        stack.append(tuple(items))
    elif name.startswith("APPEND"):
        stack[-1].extend(items)
    else:  # Hashing a crafted tuple could take for ever, and torch has only strings for keys.
        stack[-1].update(
            pair for pair in zip(items[::2], items[1::2], strict=True) if isinstance(pair[0], str)
        )


def _follow(
    name: str, argument: object, stack: list[Any], marks: list[int], memo: dict[object, object]
) -> None:
    if name in ("BINGET", "LONG_BINGET"):
        stack.append(memo[argument])
    elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
        memo[len(memo) if argument is None else argument] = stack[-1]
    elif name == "MARK":
        marks.append(len(stack))
    elif name in _TAKES:
        _combine(name, stack, marks)
    elif name in _CONSTANTS or _VALUES.fullmatch(name):
        stack.append(_CONSTANTS[name]() if name in _CONSTANTS else argument)
    elif name not in ("PROTO", "FRAME", "STOP"):
        raise NoDumpError(
            f"it is a pickle with more than plain data ({name}), so no dump of the flight recorder"
        )


def _plain_data(data: bytes) -> object:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, object] = {}
    containers = 0
    for instruction, argument, _ in pickletools.genops(data):
        name = instruction.name
        containers += name.startswith(("EMPTY", "TUPLE"))
        if containers > _MOST_CONTAINERS:
            raise NoDumpError(f"it is a pickle of more than {_MOST_CONTAINERS} lists and dicts")
        _follow(name, argument, stack, marks, memo)
    return stack.pop()


def read(head: bytes, stream: IO[bytes]) -> Ledger:
    """`head` has been read from the stream. Raises NoDumpError for anything but a whole dump."""
    data = head + stream.read(LARGEST + 1 - len(head))
    if len(data) > LARGEST:
        raise NoDumpError(f"it is a pickle or a flight recorder's dump of more than {LARGEST >> 20} MB")
    try:
        plain = _plain_data(data) if _PICKLE.match(data) else json.loads(data)
        return ledger_of_dump(msgspec.convert(plain, Dump))
    except (ValueError, LookupError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        raise NoDumpError(f"it is cut off, or is no dump of torch's flight recorder ({error})") from None
