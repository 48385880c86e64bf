"""What counts of each process, once its log has been read to the end: its latest dump, and its facts."""

from __future__ import annotations

from itertools import takewhile

from msgspec import Struct, structs

from .._base.launchers import is_helper_stack
from .._model.logged import LogLine
from .captions import OTHERS
from .facts import Fact
from .formats import MOST_RANKS, PY_SPY, rank_numbers
from .prefixes import LineOrigin
from .processes import LoggedProcess, Trace
from .records import Record

_MOST_COPIES = 4 * MOST_RANKS


class ProcessDump(Struct, eq=False):
    origin: LineOrigin
    order: int
    threads: list[Trace] = []
    record: Record | None = None
    exception: str = ""
    stops: list[tuple[Trace, LogLine]] = []
    facts: list[Fact] = []
    rank: int | None = None
    repeats: int = 0
    is_mixed: bool = False  # Its stacks were left out, since they are several processes'.

    def origin_value(self, *kinds: str) -> str:
        """The innermost value of one of these kinds in its origin, or ""."""
        return next((value for kind, value in reversed(self.origin) if kind in kinds), "")

    @property
    def pid(self) -> int:
        return int(self.origin_value("pid", "logged pid") or 0)

    @property
    def main_id(self) -> str:
        """The main thread's id, or ""."""
        return next((trace.ident for trace in self.threads if trace.is_main), "")

    @property
    def is_from_a_traceback(self) -> bool:
        return bool(self.stops) and self.threads == [self.stops[-1][0]]

    @property
    def is_helper(self) -> bool:
        """`py-spy dump --subprocesses` shows launchers and helper processes beside the ranks."""
        return any(map(is_of_a_helper, [trace for trace in self.threads if trace.is_main][:1]))


def is_of_a_helper(trace: Trace) -> bool:
    frames = trace.stack
    # A worker that multiprocessing forked still has its launcher's frames, outside the last `_bootstrap`.
    start = max((at for at, frame in enumerate(frames) if frame.function == "_bootstrap"), default=0)
    return is_helper_stack([(frame.file, frame.function) for frame in frames[start:]], or_spawner=True)


def _is_part_of(trace: Trace, earlier: list[Trace]) -> bool:
    """Whether `trace` repeats one of `earlier`, or its start. Source lines are ignored: the last may be cut off."""
    frames = [(frame.file, frame.line, frame.function) for frame in trace.frames]
    starts = (
        [(frame.file, frame.line, frame.function) for frame in old.frames[: len(frames)]] for old in earlier
    )
    return frames in starts


def dumps_of(process: LoggedProcess) -> list[ProcessDump]:
    """One for the process, or several where lines with no prefix turn out to be from several processes."""
    stops = [stop for stop in process.stops if not is_of_a_helper(stop[0])]
    dump = ProcessDump(process.origin, process.order, [], process.record, process.exception, stops)
    dump.facts, dump.repeats = [*process.facts.values()], process.repeats
    if process.is_mixed or any(trace.has_two_roots for trace in process.threads):
        dump.is_mixed = True
        return [dump]
    parts = process.dumps()
    if process.is_nameless and len(parts) > 1 and all(trace.ident for trace in process.threads):
        # With no prefix, only the ids of their main threads tell processes apart.
        apart = [
            ProcessDump((*dump.origin, ("nth", str(at))), dump.order, part) for at, part in enumerate(parts)
        ]
        return [dump, *apart]
    latest, earlier = parts[-1], parts[-2] if len(parts) > 1 else process.earlier
    if earlier and all(_is_part_of(trace, earlier) for trace in latest):  # The same again, or cut off.
        latest = earlier
    # One frame with no header is too little to go by.
    usable = [trace for trace in latest if len(trace.frames) >= (1 if trace.headed else 2)]
    dump.threads = [trace for trace in usable if not trace.raised]
    return [dump]


def without_mixed_stacks(dumps: list[ProcessDump]) -> list[ProcessDump]:
    """Lines that have gone to the wrong process are missing from another with the same prefix."""

    def prefix(dump: ProcessDump) -> LineOrigin:
        return tuple(takewhile(lambda each: each[0] != "pid", dump.origin))

    mixed = {prefix(dump) for dump in dumps if dump.is_mixed}
    is_by_py_spy = [bool(dump.threads) and dump.threads[0].style == PY_SPY for dump in dumps]
    return [
        structs.replace(dump, threads=[]) if is_affected and prefix(dump) in mixed else dump
        for dump, is_affected in zip(dumps, is_by_py_spy, strict=True)
    ]


def with_captions_expanded(dumps: list[ProcessDump]) -> list[ProcessDump]:
    """A stack that a caption gives to several ranks becomes one for each."""
    listed = {dump: rank_numbers(_in_order(dump.origin_value("ranks"))) for dump in dumps}
    named = {int(value) for dump in dumps if dump.threads and (value := dump.origin_value("named"))}
    named.update(rank for dump, ranks in listed.items() if dump.threads for rank in ranks)
    found = [dump for dump in dumps if not listed[dump] and not (dump.origin_value(OTHERS) and named)]
    for dump in dumps:
        ranks = listed[dump]
        if (count := dump.origin_value(OTHERS)) and named:
            # "The others" are at least two, and at least all below the highest that is named.
            size = max(max(named) + 1, len(named) + (int(count) or 2))
            ranks = [rank for rank in range(min(size, MOST_RANKS)) if rank not in named]
        for rank in ranks[: max(_MOST_COPIES - len(found), 0)]:
            origin = tuple(each for each in dump.origin if each[0] == "file")
            found.append(structs.replace(dump, origin=(*origin, ("named", str(rank)))))
    return found


def _in_order(runs: str) -> str:
    return ",".join(sorted(runs.split(","), key=lambda run: int(run.partition("-")[0] or 0)))
