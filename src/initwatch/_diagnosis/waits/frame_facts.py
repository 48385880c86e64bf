"""Reads facts, such as a lock's path, from the locals of a known library's frame."""

from __future__ import annotations

import functools
import os

from ..._base import rank_sets
from .rules import RULES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    Names = Mapping[str, Any]

# The fact `group` is one of these two, or else the members as in `rank_sets`.
WHOLE_WORLD, UNREAD_GROUP = "", "?"
_LONGEST = 4096


@functools.lru_cache(maxsize=4096)
def facts_to_read(file: str, function: str) -> tuple[tuple[str, str], ...]:
    """Each fact's name, and the expression that gives it in such a frame."""
    return next((rule.reads for rule in RULES.values() if rule.reads and rule.matches(file, function)), ())


def _group(local: Names, module: Names) -> str:
    try:
        group, world = local["group"], module["_world"]
        members = world.pg_group_ranks[world.default_pg if group is None else group]
        if len(members) == len(world.pg_group_ranks[world.default_pg]):
            return WHOLE_WORLD
        text = rank_sets.to_text(members)
    except Exception:  # Another version of torch. A group whose members cannot be read is not the world.
        return UNREAD_GROUP
    return text if len(text) <= _LONGEST else UNREAD_GROUP


def _ranks(local: Names) -> str | None:
    """Those of a group that is being made, in the same form."""
    try:
        ranks = list(local["ranks"])
        is_world = len(ranks) == local["global_world_size"]
        return (
            WHOLE_WORLD if is_world else text if len(text := rank_sets.to_text(ranks)) <= _LONGEST else None
        )
    except Exception:
        return None


def read_fact(local: Names, module: Names, expression: str) -> str | None:
    """`local` and `module` are the frame's locals and globals."""
    if expression in ("group", "ranks"):
        return _group(local, module) if expression == "group" else _ranks(local)
    name, *attributes = expression.split(".")
    try:
        value = local[name]
        for attribute in attributes:
            value = getattr(value, attribute)
        # Formatting and joining give a plain str, also for a subclass.
        return f"{value}" if isinstance(value, int) else "".join(os.fsdecode(value))
    except Exception:
        return None
