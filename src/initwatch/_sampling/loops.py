"""What the source of a loop says of its purpose, where the counters cannot tell. Pure."""

from __future__ import annotations

import re

_SLEEPS = re.compile(r"\bsleep\(|\bwait\([^)]")
_SIZED_READ = re.compile(r"\.(read|readinto|recv\w*)\(\s*[^)\s]|\breadline\(|\bpread\w*\((?!.*,\s*0\s*\))")
_REWINDS = re.compile(r"seek\(\s*0\s*\)")
# `while not ready():`, but not `while os.path.exists(next_shard):` or `while not queue.empty():`.
_ASKS_FIRST = re.compile(
    r"while\b(?!.*(exists|is_?file|empty|len|time|monotonic|perf_counter|is_set)\()(?!.*:=).*\w\("
)
# `if status["ready"]: break`, but not `if not chunk: break`.
_ASKS_INSIDE = re.compile(r"^\s*if\s+(?!not\s+\w+\s*:).*:\s*(break|return)\b", re.M)
_TAKES_A_LOCK = re.compile(r"\b(flock|lockf|LOCK_NB|F_(OFD_)?SETLK)\b")
_ASKS_OTHER_RANKS = re.compile(r"\.([Ii]m?probe|Test(all|any|some)?|is_completed)\(|req\w*\.test\(")


def streams(loop: str) -> bool:
    """It takes piece after piece of one source."""
    from_the_start = _REWINDS.search(loop) or ("open(" in loop and "seek(" not in loop)
    return bool(_SIZED_READ.search(loop)) and not from_the_start


def polls(loop: str, *, seen_asleep: bool = False) -> bool:
    """It sleeps, and asks again and again whether it may stop."""
    asks = _ASKS_FIRST.match(loop) or _ASKS_INSIDE.search(loop)
    return bool(asks and (seen_asleep or _SLEEPS.search(loop))) and not streams(loop)


def is_finite(loop: str) -> bool:
    return loop.startswith("for") and "count(" not in loop.partition("\n")[0]


def takes_a_lock(loop: str) -> bool:
    return bool(_TAKES_A_LOCK.search(loop))


def asks_other_ranks(loop: str) -> bool:
    return bool(_ASKS_OTHER_RANKS.search(loop))
