"""Makes the snapshots of ranks, and their threads, from a log's stacks."""

from __future__ import annotations

from itertools import takewhile

from .._diagnosis.waits.from_native import matching_rule, telling
from .._model.evidence import NativeFrame, Snapshot, Stack, Thread
from .formats import DEBUGGER, TRACEBACK
from .processes import Trace


def main_first(traces: list[Trace]) -> list[Trace]:
    return sorted(traces, key=lambda each: (each.name != "MainThread", not each.is_main))


def _frames_of(trace: Trace) -> tuple[Stack, tuple[NativeFrame, ...]]:
    """With the native frames that matter. Of a debugger's, those inside a known wait come and go, and are dropped."""
    if trace.style != DEBUGGER:
        return trace.stack, telling(tuple(reversed(trace.native))) or tuple(trace.native[:1])
    inner = [*takewhile(lambda frame: "PyEval_EvalFrame" not in frame.function, trace.frames)]
    native = tuple(NativeFrame(each.file, each.function.strip("?")) for each in reversed(inner))
    if match := matching_rule(native):
        return trace.stack[: len(trace.frames) - len(inner) + match[1] + 1], (native[match[1]],)
    return trace.stack, ()


class Threads:
    """Keeps each distinct stack once."""

    def __init__(self) -> None:
        self._stacks: dict[Stack, Stack] = {}
        self.may_lack_top: dict[int, Thread] = {}  # By id(), threads whose innermost frames may be cut off.

    def of(self, traces: list[Trace]) -> tuple[Thread, ...]:
        threads: list[Thread] = []
        for trace in main_first(traces):
            stack, native = _frames_of(trace)
            name = trace.name or ("MainThread" if trace.is_main else f"Thread {trace.ident}".strip())
            thread = Thread(name, self._stacks.setdefault(stack, stack), lead=trace.is_main and not threads)
            thread.native = native
            # initwatch's own records, which have no thread ids, are written in one piece.
            is_open = trace.style == TRACEBACK and (trace.ident or trace.fragile) and not trace.exception
            if not trace.headed or is_open:
                self.may_lack_top[id(thread)] = thread
            threads.append(thread)
        return tuple(threads)


class Snapshots(dict[int, Snapshot]):
    def __missing__(self, rank: int) -> Snapshot:
        return self.setdefault(rank, Snapshot(rank))
