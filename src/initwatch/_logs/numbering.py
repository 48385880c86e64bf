"""Gives each process in a log its rank, from the best evidence that the log has.

In order of preference:
- a global rank in the prefix, or learned from another line with the same prefix;
- a position in a parallel layout, a rank in a title, a local rank or a launcher's task number, from the prefix
  or else the file's name. Numbers that start again on each host are counted on, host by host;
- the rank that another line gave to the same pid;
- if the log names no rank at all, the order of hosts and pids, with a note that says so.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from msgspec import Struct

from .._base.launchers import is_helper_stack
from .prefixes import LineOrigin, named_in
from .processes import LoggedProcess, Trace
from .records import MOST_RANKS, Record

_NUMBERING_KINDS = ("grid", "named", "local", "task")  # The best first.
_TORCHRUN_LOG = re.compile(r"attempt_\d+[/\\](\d{1,6})[/\\]std\w+\.log$")


class ProcessDump(Struct, eq=False):
    """The latest dump, record and traceback of one process."""

    origin: LineOrigin
    order: int
    threads: list[Trace]
    record: Record | None = None
    traceback: Trace | None = None
    rank: int | None = None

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


def _is_part_of(trace: Trace, earlier: list[Trace]) -> bool:
    """Whether `trace` repeats one of `earlier`, or its start. Source lines are ignored: the last may be cut off."""
    frames = [(frame.file, frame.line) for frame in trace.frames]
    return any([(frame.file, frame.line) for frame in old.frames[: len(frames)]] == frames for old in earlier)


def dumps_of(process: LoggedProcess) -> list[ProcessDump]:
    """One dump for the process, or several where lines with no prefix turn out to be from several processes."""
    parts = process.dumps()
    if process.is_nameless and len(parts) > 1 and all(trace.ident for trace in process.threads):
        # With no prefix, only the ids of their main threads tell processes apart.
        return [
            ProcessDump((*process.origin, ("nth", str(at))), process.order, part)
            for at, part in enumerate(parts)
        ]
    latest, earlier = parts[-1], parts[-2] if len(parts) > 1 else process.earlier
    if earlier and all(_is_part_of(trace, earlier) for trace in latest):  # The same again, or cut off.
        latest = earlier
    # One frame with no header is too little to go by.
    usable = [trace for trace in latest if len(trace.frames) >= (1 if trace.headed else 2)]
    threads = [trace for trace in usable if not trace.raised]
    return [ProcessDump(process.origin, process.order, threads, process.record, process.traceback)]


def _natural_order(text: str) -> list[object]:
    """A sort key that puts node9 before node10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d{1,18})", text))]


def _is_helper(dump: ProcessDump) -> bool:
    """`py-spy dump --subprocesses` shows launchers and helper processes beside the ranks."""
    frames = next((trace.stack for trace in dump.threads if trace.is_main), ())
    # A worker that multiprocessing forked still has its launcher's frames, outside the last `_bootstrap`.
    start = max((at for at, frame in enumerate(frames) if frame.function == "_bootstrap"), default=0)
    return is_helper_stack([(frame.file, frame.function) for frame in frames[start:]], or_spawner=True)


def _from_the_file_name(dump: ProcessDump) -> LineOrigin:
    name = dump.origin_value("file")
    if match := _TORCHRUN_LOG.search(name):
        return (("local", match[1]),)
    folder, base = ["", *re.split(r"[/\\]", name)][-2:]
    named = named_in(base) or (named_in(folder) if re.fullmatch(r"(?i)rank[-_.]?\d+", folder) else ())
    return tuple(("task" if kind == "named" else kind, value) for kind, value in named)


def _grid_numbers(dumps: list[ProcessDump]) -> list[int]:
    """The ranks, from positions in a parallel layout: TP alone if that is unique, else by DP, then PP, then TP."""
    grids = [{axis[:2]: int(axis[2:]) for axis in dump.origin_value("grid").split()} for dump in dumps]
    distinct = {tuple(sorted(grid.items())) for grid in grids}
    if len({grid.get("TP") for grid in grids}) == len(distinct) and all("TP" in grid for grid in grids):
        return [grid["TP"] for grid in grids]
    stages, width = (1 + max(grid.get(axis, 0) for grid in grids) for axis in ("PP", "TP"))
    return [(grid.get("DP", 0) * stages + grid.get("PP", 0)) * width + grid.get("TP", 0) for grid in grids]


def _number(kind: str, dumps: list[ProcessDump], notes: list[str]) -> None:
    """Sets the ranks from the values of one kind, adding an offset for each host where they start again on each."""
    numbers = _grid_numbers(dumps) if kind == "grid" else [int(dump.origin_value(kind)) for dump in dumps]
    outer = ("place",) if kind == "task" else ("place", "task")
    nodes = [" ".join(value for told_kind, value in dump.origin if told_kind in outer) for dump in dumps]
    # With no host in the prefixes, each file counts as a host, unless it is a copy with the same threads.
    if kind == "local" and not any(nodes):
        files: dict[object, str] = {}
        for at, dump in enumerate(dumps):
            name = re.sub(_TORCHRUN_LOG, "", dump.origin_value("file"))
            nodes[at] = files.setdefault((numbers[at], dump.pid or dump.main_id or name), name)
    clash = len(set(zip(numbers, nodes, strict=True))) > len(set(numbers))
    index = dict.fromkeys(nodes, 0)
    if clash or (kind == "local" and len(index) > 1 and any(dump.origin_value(*outer) for dump in dumps)):
        index = {node: at for at, node in enumerate(sorted(index, key=_natural_order))}
        if all(dump.origin_value("task") for dump in dumps) and kind != "task":
            index = {node: int(dump.origin_value("task")) for node, dump in zip(nodes, dumps, strict=True)}
        first = ", ".join(list(index)[:3]) + (", ..." if len(index) > 3 else "")
        notes.append(f"the log has only ranks within a host, so they are counted on, host by host: {first}")
    width = max(numbers) + 1
    for dump, number, node in zip(dumps, numbers, nodes, strict=True):
        dump.rank = index[node] * width + number


def _by_prefix(dumps: list[ProcessDump], global_ranks: dict[LineOrigin, str], notes: list[str]) -> None:
    by_kind: dict[str, list[ProcessDump]] = defaultdict(list)
    for dump in dumps:
        known = (global_ranks.get(dump.origin[:length]) for length in range(len(dump.origin), 0, -1))
        if rank := dump.origin_value("rank") or next(filter(None, known), ""):
            dump.rank = int(rank)
            continue
        if not dump.origin_value(*_NUMBERING_KINDS):
            dump.origin += _from_the_file_name(dump)
        if kind := next(filter(dump.origin_value, _NUMBERING_KINDS), ""):
            by_kind[kind].append(dump)
    if tasks := by_kind.pop("task", None):
        # MPI_Comm_spawn starts a second job, whose ranks begin at 0 again. The smaller job is the proxy.
        job = Counter(dump.origin_value("job") for dump in tasks).most_common(1)[0][0]
        tasks = [dump for dump in tasks if dump.origin_value("job") == job]
        pids = {(dump.origin_value("task"), dump.pid) for dump in tasks if dump.pid}
        # With several pids to a task, a task is a whole host and no rank.
        if len(pids) == len({task for task, _ in pids}):
            _number("task", tasks, notes)
    for kind, group in by_kind.items():
        _number(kind, group, notes)


def _by_pid(dumps: list[ProcessDump]) -> None:
    """py-spy prints a pid but no rank. Another line may have given both."""
    ranked: dict[int, list[ProcessDump]] = defaultdict(list)
    for dump in dumps:
        if dump.rank is not None and dump.pid and len(ranked[dump.pid]) < 64:
            ranked[dump.pid].append(dump)
    for dump in dumps:
        if dump.rank is None:
            place = dump.origin_value("place")
            ranks = {
                other.rank for other in ranked.get(dump.pid, ()) if place in ("", other.origin_value("place"))
            }
            dump.rank = ranks.pop() if len(ranks) == 1 else None


def _in_order(dumps: list[ProcessDump]) -> None:
    per_file = Counter(dump.origin_value("file") for dump in dumps)

    def identity(dump: ProcessDump) -> tuple[object, ...]:
        # Files with one process each may all show pid 1, from different containers, so the file tells them apart.
        # Files with several processes are repeated dumps of the same ones, so there the pid does.
        file = dump.origin_value("file") if per_file[dump.origin_value("file")] == 1 or not dump.pid else ""
        file = "" if dump.origin_value("place") else file
        return tuple(
            map(
                repr,
                (
                    dump.origin_value("task"),
                    dump.origin_value("place"),
                    dump.pid,
                    file,
                    dump.origin_value("nth"),
                ),
            )
        )

    numbers: dict[object, int] = {}
    for dump in sorted(dumps, key=lambda dump: _natural_order(" ".join(map(str, identity(dump))))):
        dump.rank = numbers.setdefault(identity(dump), len(numbers))


def number(dumps: list[ProcessDump], global_ranks: dict[LineOrigin, str]) -> list[str]:
    """Sets each dump's `rank` where the log allows. Returns notes for the user on how that was done."""
    notes: list[str] = []
    with_content = [dump for dump in dumps if dump.threads or dump.record]
    ranks = [dump for dump in with_content if dump.record or not _is_helper(dump)] or with_content
    _by_prefix(ranks, global_ranks, notes)
    _by_pid(ranks)
    if not any(dump.rank is not None for dump in with_content):
        _in_order(ranks)
        if len(ranks) > 1:
            by = "host and pid" if any(dump.pid for dump in ranks) else "host, file name and place in the log"
            notes.append(f"the log names no ranks, so these numbers are not the job's: they go by {by}")
    for dump in dumps:
        if dump.traceback is not None and not dump.threads and dump.origin_value("rank"):
            dump.rank = int(dump.origin_value("rank"))
        if dump.rank is not None and dump.rank >= MOST_RANKS:
            dump.rank = None
    unranked = [dump for dump in with_content if dump.rank is None]
    if left_out := [dump for dump in unranked if dump.record or dump.threads[0].headed]:
        labels = [
            f"pid {dump.pid}" if dump.pid else dump.origin_value("place", "file") for dump in left_out[:4]
        ]
        names = ", ".join(labels)
        more = f" and {len(left_out) - 4} more" if len(left_out) > 4 else ""
        notes.append(f"left out, as launchers, helpers or of no rank under {MOST_RANKS}: {names}{more}")
    return notes
