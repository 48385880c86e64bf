"""What the source of a loop says of its purpose, where the counters cannot tell. Pure."""

from __future__ import annotations

import ast
import re

from msgspec import Struct

# A loop that tests one of these goes through its work, as in `while not queue.empty():`.
_ABOUT_WORK = r"\w*(exists|is_?file|empty|len|time|monotonic|perf_counter|is_set)"
_PROBES_RANKS = r"[Ii]m?probe|Test(all|any|some)?|is_completed"


class Loop(Struct, frozen=True):
    header: str = ""  # Tells one loop from another.
    is_finite: bool = False
    is_endless: bool = False  # No statement in it leaves it.
    asks: bool = False  # On each turn it asks whether it may stop.
    sleeps: bool = False
    streams: bool = False  # It takes piece after piece of one source.
    takes_a_lock: bool = False
    probes_ranks: bool = False
    runs_on: bool = False  # Only a flag could end it.
    counts_turns: bool = False  # Each turn changes a variable.
    goes_through_work: bool = False  # No answer ends it early, so each turn is another piece of work.

    def polls(self, *, seen_asleep: bool = False) -> bool:
        return self.asks and (seen_asleep or self.sleeps) and not self.streams


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _calls(node: ast.AST, pattern: str = ".*") -> list[ast.Call]:
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return [call for call in calls if re.fullmatch(pattern, called_name(call))]


def _contains(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


def is_comprehension(statement: ast.stmt) -> bool:
    return not hasattr(statement, "body") and _contains(statement, ast.comprehension)


def _increments(loop: ast.AST) -> list[ast.AugAssign]:
    return [each for each in ast.walk(loop) if isinstance(each, ast.AugAssign)]


def _streams(loop: ast.AST) -> bool:
    def last_argument(call: ast.Call) -> str:
        return ast.unparse(call.args[-1]) if call.args else ""

    seeks = _calls(loop, "seek")
    starts_over = "0" in map(last_argument, seeks) or (_calls(loop, r"\w*open") and not seeks)
    pieces = [
        call for call in _calls(loop, r"p?read(into|v)?|recv\w*") if last_argument(call) not in ("", "0")
    ]
    return bool(pieces or _calls(loop, "readline")) and not starts_over


def _asks(loop: ast.For | ast.While) -> bool:
    if isinstance(loop, ast.While) and _calls(loop.test):
        if not _calls(loop.test, _ABOUT_WORK) and not _contains(loop.test, ast.NamedExpr):
            return True
    tests = (each for each in ast.walk(loop) if isinstance(each, ast.If))
    exits = [each for each in tests if isinstance(each.body[0], ast.Break | ast.Return)]
    # `if not chunk: break` is the end of the data, and no question.
    return any(not re.fullmatch(r"not \w+", ast.unparse(each.test)) for each in exits)


def loop_of(loop: ast.For | ast.While, uses_mpi: bool) -> Loop:
    is_while = isinstance(loop, ast.While)
    header = loop.test if isinstance(loop, ast.While) else loop.iter
    is_finite = not is_while and not _calls(header, "count")
    sleeps = any(call.args or call.keywords for call in _calls(loop, "sleep|wait"))
    counts = _contains(header, ast.Compare, ast.NamedExpr) or bool(_calls(header, "empty|len"))
    counts |= isinstance(header, ast.Name | ast.Attribute) and bool(_calls(loop, r"pop\w*"))
    # A `while` that sleeps or catches errors is a retry, whatever it counts.
    is_steady = is_finite or (counts and not sleeps and not _asks(loop) and not _contains(loop, ast.Try))
    return Loop(
        ast.unparse(header),
        is_finite=is_finite,
        is_endless=isinstance(header, ast.Constant)
        and not _contains(loop, ast.Break, ast.Return, ast.Raise, ast.Yield),
        asks=_asks(loop),
        sleeps=sleeps,
        runs_on=not (is_finite or counts or _streams(loop)),
        counts_turns=not is_while or any(isinstance(each.target, ast.Name) for each in _increments(loop)),
        goes_through_work=is_steady and not _contains(loop, ast.Break, ast.Return),
        streams=_streams(loop),
        takes_a_lock=bool(_calls(loop, "flock|lockf|fcntl")),
        probes_ranks=is_while and bool(_calls(loop, f"{_PROBES_RANKS}|test" if uses_mpi else _PROBES_RANKS)),
    )
