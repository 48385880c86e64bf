"""Claims from a stack's frames: those of known libraries, and the names of the job's own functions."""

from __future__ import annotations

import functools
import re

from msgspec import structs

from ..._base import rank_sets
from ..._model.claims import Basis, Members, Wait
from ..._model.evidence import Stack, Thread
from .frame_facts import WHOLE_WORLD
from .from_source import torch_members
from .places import users_index
from .rules import DEEPEST, RULES, FrameRule, is_idle, rules_for
from .syntax import calls_in

_ORDER = {rule: order for order, rule in enumerate(RULES.values())}
_WAITING_NAME = re.compile(
    r"_?((mpi|dist|local|global|file|store|sync|[tpcde]p)_)*(barrier|all_?reduce|all_?gather)"
    r"|(mpi|[tpcde]p)_broadcast|wait_for_(peers|everyone|all_ranks|other_ranks|others)"
)


def _since_last_import(frames: Stack) -> Stack:
    """The frames outside a running import only wait for that import."""
    start = max((at for at, frame in enumerate(frames) if frame.function == "<module>"), default=0)
    return frames[start:][-DEEPEST:]


def matching_rule(frames: Stack) -> tuple[FrameRule, str] | None:
    """The first rule that a frame matches, and the function of the outermost such frame."""
    matches = [
        (rule, frame.function.rpartition(".")[2])
        for at, frame in enumerate(frames)
        for rule in rules_for(frame.file, frame.function)
        if rule.kind != "idle" and len(frames) - at <= rule.depth
    ]
    return min(matches, key=lambda match: _ORDER[match[0]], default=None)


@functools.lru_cache(maxsize=1 << 12)
def _from_stack(frames: Stack) -> tuple[Wait, ...]:
    if is_idle(frames):
        return (Wait("idle", Basis.FRAME),)
    claims, recent = [], _since_last_import(frames)
    if match := matching_rule(recent):
        rule, function = match
        calls = [call for call in calls_in(frames[users_index(frames)].code) if call.name == function]
        members = torch_members(calls[0]) if calls else "default"
        claims.append(Wait(rule.kind, Basis.FRAME, rule.call or function, members=members))
    names = [frame.function for frame in recent[-3:] if _WAITING_NAME.fullmatch(frame.function)]
    return (*claims, *(Wait("peers", Basis.NAME, name) for name in names[:1]))


def _members(fact: str) -> Members:
    return "world" if fact == WHOLE_WORLD else rank_sets.from_text(fact) or "subset"


def _number(fact: str) -> int | None:
    return int(fact) if fact.isdecimal() and len(fact) < 30 else None


def claims(thread: Thread) -> tuple[Wait, ...]:
    return _from_stack(thread.frames)


def with_facts(wait: Wait, facts: dict[str, str]) -> Wait:
    """The facts that were read from a library's frame make its claim more exact."""
    if wait.basis != Basis.FRAME or wait.library == "MPI":
        return wait
    if wait.kind == "collective" and "group" in facts:
        return structs.replace(wait, members=_members(facts["group"]))
    if wait.kind == "message" and facts.keys() & {"src", "dst"}:
        return structs.replace(wait, peer=_number(facts.get("src") or facts.get("dst", "")))
    if wait.kind == "join":
        return structs.replace(wait, thread=_number(facts.get("thread", "")) or 0)
    return wait
