"""Gives each process in a log its rank, from the best evidence that the log has.

In order of preference:
- a global rank in the prefix, or a local one whose host has shown its global ranks;
- a position in a parallel layout, a rank in a title, a local rank or a launcher's task number, from the prefix
  or else the file's name. Numbers that start again on each host are counted on, host by host;
- the rank that another line gave to the same pid;
- the process's own word, in a line of vLLM's or NCCL's; then its device; then its rank in a group that seems to be
  the default one;
- if the log names no rank at all, the order of hosts and pids, with a note that says so.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from .dumps import ProcessDump
from .facts import (
    DEFAULT_GROUP,
    Communicator,
    Counters,
    Ending,
    Identity,
    Mark,
    Network,
    TimedOut,
    Waited,
    of_type,
)
from .prefixes import LineOrigin, named_in
from .records import MOST_RANKS

_NUMBERING_KINDS = ("grid", "named", "local", "task")  # The best first.
_TORCHRUN_LOG = re.compile(r"attempt_\d+[/\\](\d{1,6})[/\\]std\w+\.log$")
Offsets = dict[LineOrigin, set[int]]


def _natural_order(text: str) -> list[object]:
    """A sort key that puts node9 before node10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d{1,18})", text))]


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
    if len({grid.get("TP") for grid in grids}) == len(distinct) and all(
        "TP" in grid and not grid.get("PP") for grid in grids
    ):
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


def _offset_of(dump: ProcessDump, offsets: Offsets) -> set[int]:
    """For a dump with a local rank: how far other lines of its host have shown the global ones to lie above."""
    at = next((at for at, (kind, _) in enumerate(dump.origin) if kind == "local"), None)
    return set() if at is None else offsets.get(dump.origin[:at], set())


def _is_torchruns(dump: ProcessDump) -> bool:
    return dump.origin[-1][0] == "agent" and bool(dump.facts)


def _tasks_that_are_ranks(tasks: list[ProcessDump], everyone: list[ProcessDump]) -> list[ProcessDump]:
    # MPI_Comm_spawn starts a second job, whose ranks begin at 0 again. The smaller job is the proxy.
    job = Counter(dump.origin_value("job") for dump in tasks).most_common(1)[0][0]
    tasks = [dump for dump in tasks if dump.origin_value("job") == job]
    pids = {(dump.origin_value("task"), dump.pid) for dump in tasks if dump.pid}
    labelled = (dump for dump in everyone if any(kind == "task" for kind, _ in dump.origin))
    # With several pids or other ranks to a task, a task is a whole host and no rank.
    is_a_host = any(dump.origin_value("rank") not in ("", dump.origin_value("task")) for dump in labelled)
    # So is one that runs torchrun, or that has raised one error several times.
    is_a_host |= any(dump.repeats for dump in tasks) or any(_is_torchruns(dump) for dump in everyone)
    return [] if is_a_host or len(pids) > len({task for task, _ in pids}) else tasks


def _by_prefix(
    dumps: list[ProcessDump], everyone: list[ProcessDump], offsets: Offsets, notes: list[str]
) -> None:
    by_kind: dict[str, list[ProcessDump]] = defaultdict(list)
    for dump in dumps:
        if rank := dump.origin_value("rank"):
            dump.rank = int(rank)
        elif known := _offset_of(dump, offsets):
            dump.rank = int(dump.origin_value("local")) + min(known) if len(known) == 1 else None
        else:
            dump.origin += () if dump.origin_value(*_NUMBERING_KINDS) else _from_the_file_name(dump)
            by_kind[next(filter(dump.origin_value, _NUMBERING_KINDS), "")].append(dump)
    by_kind.pop("", None)
    if tasks := by_kind.pop("task", None):
        by_kind["task"] = _tasks_that_are_ranks(tasks, everyone)
    # Beside workers, a process with a replica's number alone is the one that coordinates them.
    grid = by_kind.get("grid", [])
    by_kind["grid"] = [dump for dump in grid if re.search("[TP]P", dump.origin_value("grid"))] or grid
    for kind, group in by_kind.items():
        if group:
            _number(kind, group, notes)


def _by_pid(dumps: list[ProcessDump]) -> None:
    """py-spy prints a pid but no rank. Another line may have given both."""
    ranked: dict[int, list[ProcessDump]] = defaultdict(list)
    for dump in dumps:
        if dump.rank is not None and dump.pid and len(ranked[dump.pid]) < 64:
            ranked[dump.pid].append(dump)
    for dump in dumps:
        if dump.rank is None:
            place, others = dump.origin_value("place"), ranked.get(dump.pid, [])
            here = [other for other in others if place == other.origin_value("place")]
            ranks = {
                other.rank for other in here or others if here or not (place and other.origin_value("place"))
            }
            dump.rank = ranks.pop() if len(ranks) == 1 else None


def _by_own_word(dumps: list[ProcessDump]) -> None:
    """vLLM's workers log their ranks, and NCCL a process's rank in each communicator, of which the largest is
    taken for the world. Neither holds if two processes say the same, as those of two replicas do.
    """
    largest = max((each.size for dump in dumps for each in of_type(dump.facts, Communicator)), default=0)
    is_the_world = all(dump.rank is None or dump.rank < largest for dump in dumps)
    is_the_world &= all(each.device < largest for dump in dumps for each in of_type(dump.facts, Communicator))
    said: dict[ProcessDump, int] = {}
    for dump in dumps:
        ranks = [
            each.inner for each in of_type(dump.facts, Communicator) if each.size == largest and is_the_world
        ]
        ranks += [each.rank for each in of_type(dump.facts, Identity)]
        said.update((dump, rank) for rank in ranks[-1:] if rank is not None)
    claims = {(rank, dump.pid) for dump, rank in said.items() if dump.pid}
    if len(claims) == len(dict(claims)) and all(dump.rank in (None, rank) for dump, rank in said.items()):
        for dump, rank in said.items():
            dump.rank = rank


def _by_elimination(with_stacks: list[ProcessDump], dumps: list[ProcessDump]) -> None:
    """A worker that is stuck early has not said its rank. If it alone has not, one rank is left for it."""
    size = max((each.world_size for dump in dumps for each in of_type(dump.facts, Identity)), default=0)
    left = {*range(min(size, MOST_RANKS))} - {dump.rank for dump in dumps}
    unranked = [dump for dump in with_stacks if dump.rank is None]
    if len(left) == 1 == len(unranked) and len(with_stacks) == size:
        unranked[0].rank = left.pop()


def _by_device(dumps: list[ProcessDump], notes: list[str]) -> None:
    """NCCL's lines have their process's device, which is its local rank."""
    devices = {
        dump: each.device for dump in dumps for each in dump.facts if isinstance(each, Communicator | Network)
    }
    offsets, taken = defaultdict(set), {dump.rank for dump in devices}
    for dump, device in devices.items():
        if dump.rank is not None:
            offsets[dump.origin_value("place")].add(dump.rank - device)
    unranked = [dump for dump in devices if dump.rank is None]
    for dump in unranked:
        known = offsets[dump.origin_value("place")]
        if len(known) == 1 and min(known) + devices[dump] not in taken:
            dump.rank = min(known) + devices[dump]
    is_apart = len({(dump.origin_value("place"), devices[dump]) for dump in unranked}) == len(unranked)
    if unranked and is_apart and all(dump.rank is None for dump in dumps):
        for dump in unranked:
            dump.origin += (("local", str(devices[dump])),)
        _number("local", unranked, notes)


def _shares_its_prefix(dumps: list[ProcessDump]) -> list[ProcessDump]:
    """Of the processes that are known by their rank in a group alone, those that their prefix cannot number."""
    by_prefix = defaultdict(list)
    for dump in (dump for dump in dumps if dump.origin[-1][0] == "inner"):
        by_prefix[dump.origin[:-1]].append(dump)
    is_shared = any(group[1:] for group in by_prefix.values())
    members = [dump for group in by_prefix.values() for dump in group]
    return [
        dump for dump in members if is_shared or not (dump.origin_value("task") or _from_the_file_name(dump))
    ]


def _by_inner_rank(members: list[ProcessDump], others: list[ProcessDump], notes: list[str]) -> None:
    """A rank in a group is the global one only in the default group. Nothing must show that this is another."""
    ranked = [(dump.rank, fact) for dump in others if dump.rank is not None for fact in dump.facts]
    facts = [fact for dump in members for fact in dump.facts]
    timeouts = {
        (each.inner, each.operation.number, each.ran_ms) for each in of_type(facts, TimedOut) if each.ran_ms
    }
    inner = {int(dump.origin_value("inner")) for dump in members}
    ended = {rank for rank, fact in ranked if isinstance(fact, Ending)}
    aborted = {rank for rank, fact in ranked if isinstance(fact, Ending) and fact.exit.may_be_a_timeout}
    has_prefixes = any(isinstance(fact, TimedOut | Counters) or (isinstance(fact, Waited) and fact.inner is not None)
                       for _, fact in ranked)  # fmt: skip
    groups = {each.group for each in of_type(facts, Counters)}
    is_other_group = len({each[:2] for each in timeouts}) < len(timeouts) or groups - {DEFAULT_GROUP, ""}
    if has_prefixes or is_other_group or not aborted <= inner or (ended and not inner & ended):
        return
    for dump in members:
        dump.rank = int(dump.origin_value("inner"))
    if members and DEFAULT_GROUP not in groups:
        notes.append(
            "the log has only each rank's number within its group: these hold if that is the default group"
        )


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
                    dump.origin_value("label"),
                    dump.origin_value("nth"),
                ),
            )
        )

    numbers: dict[object, int] = {}
    for dump in sorted(dumps, key=lambda dump: _natural_order(" ".join(map(str, identity(dump))))):
        dump.rank = numbers.setdefault(identity(dump), len(numbers))


def _may_go_by_order(dump: ProcessDump) -> bool:
    """Its lines speak only of itself. An error that names another rank needs the job's own numbers."""
    is_interrupted = any(trace.is_interrupt for trace, _ in dump.stops) and dump.origin_value(
        "label", "place"
    )
    return bool(
        of_type(dump.facts, Mark)
        or (dump.stops and dump.stops[0][0].is_interrupt and dump.pid)
        or is_interrupted
    )


def number(dumps: list[ProcessDump], offsets: Offsets) -> list[str]:
    """Sets each dump's `rank` where the log allows. Returns notes for the user on how that was done."""
    notes: list[str] = []
    with_content = [dump for dump in dumps if dump.threads or dump.record]
    ranks = [dump for dump in with_content if dump.record or not dump.is_helper] or with_content
    members = set(_shares_its_prefix(dumps))
    speaking = [
        dump
        for dump in dumps
        if (dump.facts or dump.stops or dump.exception) and dump.origin[-1][0] != "agent"
    ]
    candidates = [
        *dict.fromkeys([*ranks, *(dump for dump in speaking if dump not in members and not dump.threads)])
    ]
    _by_prefix(candidates, dumps, offsets, notes)
    _by_pid(candidates)
    _by_own_word(candidates)
    _by_device(candidates, notes)
    _by_pid(candidates)
    _by_elimination(ranks, candidates)
    _by_inner_rank([dump for dump in dumps if dump in members], candidates, notes)
    has_errors = any(dump.rank is not None and not dump.exception for dump in speaking)
    has_waits = any(
        isinstance(fact, Waited | TimedOut) for dump in dumps if dump.rank is not None for fact in dump.facts
    )
    in_order = ranks if not has_waits else []
    in_order = in_order if ranks or has_errors else [*filter(_may_go_by_order, candidates)]
    if in_order and not any(dump.rank is not None for dump in with_content):
        for dump in dumps:
            dump.rank = None
        _in_order(in_order)
        if len(in_order) > 1:
            by = (
                "host and pid"
                if any(dump.pid for dump in in_order)
                else "host, file name and place in the log"
            )
            notes.append(f"the log names no ranks, so these numbers are not the job's: they go by {by}")
    for dump in dumps:
        if dump.rank is not None and not 0 <= dump.rank < MOST_RANKS:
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
