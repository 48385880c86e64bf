"""Reads facts, such as a lock's path, from the locals of a known library's frame. Standard library only."""

from __future__ import annotations

import functools
import os

from .._base.formatting import rank_list
from .rules import KNOWN_WAITS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_READING_ROWS = [row for row in KNOWN_WAITS if row.reads]


@functools.lru_cache(maxsize=4096)
def facts_to_read(file: str, function: str) -> tuple[tuple[str, str], ...]:
    """Each fact's name, and the expression that gives it in such a frame."""
    return next((row.reads for row in _READING_ROWS if row.matches_frame(file, function)), ())


def read_fact(frame: FrameType, expression: str) -> str | None:
    name, *attributes = expression.split(".")
    try:
        value = frame.f_locals[name]
        for attribute in attributes:
            value = getattr(value, attribute)
        if isinstance(value, str | int | bytes | os.PathLike):
            return f"{value}" if isinstance(value, int) else "".join(os.fsdecode(value))
        if value is not None and name == "group":
            world = frame.f_globals["_world"]
            members = world.pg_group_ranks[value]
            whole = len(members) == len(world.pg_group_ranks[world.default_pg])
            return "" if whole else rank_list(members, most=400).partition(" ")[2]
        if name == "group":
            return ""
    except Exception:
        # Another version of the library. A group whose members are unknown is not the world.
        return "?" if name == "group" else None
    return None
