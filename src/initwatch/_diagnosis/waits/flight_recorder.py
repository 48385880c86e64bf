"""Reduces the entries of a rank's flight recorders to its ledger. Pure.

Groups go by their backend and name, since `pg_id` differs from rank to rank. Only `collective_seq_id` is compared,
since messages move the other counters. gloo's entries stay `scheduled`, and are `retired` when they end. NCCL
gives each part of a batch an entry that never ends, and then the whole batch one with the same numbers.

Making a group is a collective too, which the recorder leaves out. It is listed as the group `NEW_GROUPS`.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import groupby
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct, structs

from ..._base import rank_sets
from ..._base.formatting import clean
from ..._model.evidence import (
    NEW_GROUPS,
    NOT_A_MEMBER,
    GroupRecord,
    Ledger,
    Operation,
    Step,
    Thread,
    Unfinished,
)

if TYPE_CHECKING:
    from ..._inprocess.protocol import RawLedger

UNKNOWN_MEMBERS = "?"
_AROUND = 4  # How many collectives are kept on each side of the first unfinished one.
_MOST_GROUPS, _MOST_UNFINISHED, _MOST_STEPS = 32, 64, 16
# In the others, such as all_to_all and scatter, the members' inputs may rightly differ.
EQUAL_SIZES = re.compile(r"all_?reduce|broadcast|reduce|_?(all_?gather|reduce_scatter)(_base|_single)?")
_MESSAGE = re.compile(r"(send|recv) [0-9]+(?:->|<-)([0-9]{1,9})")


class Entry(Struct):
    process_group: tuple[str, str]
    profiling_name: str
    collective_seq_id: int
    p2p_seq_id: int = 0
    is_p2p: bool = False
    time_created_ns: int = 0
    retired: bool = False
    state: str = ""
    thread_id: str = ""
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []

    @property
    def group(self) -> str:
        return f"{self.profiling_name.partition(':')[0]}:{self.process_group[0]}"

    @property
    def name(self) -> str:
        return self.profiling_name.partition(":")[2]

    @property
    def ident(self) -> int:
        return int(self.thread_id) if self.thread_id.isdecimal() else 0

    @property
    def is_finished(self) -> bool:
        return self.retired or self.state == "completed"


class _Config(Struct):
    ranks: str = ""  # Such as `[0, 1]`. gloo leaves it out.


class Dump(Struct):
    entries: list[Entry] = []
    pg_config: dict[str, _Config] = {}


def _operation(batch: list[Entry]) -> Operation:
    first, size = batch[0], ""
    if len(batch) == 1 and EQUAL_SIZES.fullmatch(first.name):
        size = f"{sum(map(math.prod, first.input_sizes))} {' '.join(first.input_dtypes[:1])}".strip()
    name = "barrier" if first.name == "all_reduce_barrier" else first.name
    return Operation(first.collective_seq_id, clean(name, 60), clean(size, 60))


def _message(ident: int, name: str, group: str, peer: int, members: Sequence[int]) -> Iterator[Unfinished]:
    """`peer` counts within its group."""
    if 0 <= peer < (len(members) or math.inf):
        yield Unfinished(ident, Operation(0, name), group, members[peer] if members else peer)


def _unfinished(batch: list[Entry], members: Sequence[int]) -> Iterator[Unfinished]:
    if not batch[0].is_p2p:
        yield Unfinished(batch[0].ident, _operation(batch), batch[0].group)
    for entry in batch:
        if entry.is_p2p and (match := _MESSAGE.fullmatch(entry.name)):
            yield from _message(entry.ident, match[1], entry.group, int(match[2]), members)


def _title(entry: Entry) -> str:
    return "" if entry.process_group[1] == "undefined" else clean(entry.process_group[1], 60)


def _steps(batches: list[list[Entry]], total: int, groups: dict[str, list[int]]) -> Iterator[Step]:
    end = next((at + 1 for at, batch in enumerate(batches) if not batch[-1].is_finished), len(batches))
    for at in range(max(end - _MOST_STEPS, 0), end):
        members = groups[batches[at][0].process_group[0]]
        shape = len(members), members[1] - members[0] if members[1:] else 0
        yield Step(total - len(batches) + at + 1, _operation(batches[at]), _title(batches[at][0]), shape)


def _record(batches: list[list[Entry]], members: Sequence[int]) -> GroupRecord:
    last = batches[-1][0]
    at = next((at for at, batch in enumerate(batches) if not batch[-1].is_finished), len(batches))
    recent = tuple(map(_operation, batches[max(at - _AROUND, 0) : at + _AROUND]))
    return GroupRecord(last.group, _title(last), rank_sets.to_text(members), last.collective_seq_id, recent)


def _new_groups(raw: RawLedger, threads: Sequence[Thread]) -> tuple[GroupRecord, list[Unfinished]]:
    """torch names the groups 0, 1, 2 and so on, in the order in which each rank makes them."""
    members = {name: rank_sets.to_text(ranks) for name, ranks in raw["members"].items()}
    forming = [thread for thread in threads if thread.facts.get("new_group", "").isdecimal()]
    members |= {thread.facts["new_group"]: thread.facts.get("new_ranks", NOT_A_MEMBER) for thread in forming}

    def operation(number: int) -> Operation:
        return Operation(number, "new_group", members.get(str(number), NOT_A_MEMBER))

    recent = tuple(map(operation, range(max(raw["made"] - 16 * _AROUND, 1), raw["made"])))
    unfinished = [
        Unfinished(thread.ident, operation(int(thread.facts["new_group"])), NEW_GROUPS) for thread in forming
    ]
    return GroupRecord(NEW_GROUPS, "", "", raw["made"] - 1, recent), unfinished


def ledger_of(raw: RawLedger, threads: Sequence[Thread], nccl: Sequence[Entry] = ()) -> Ledger | None:
    """`nccl` has the entries that were read from the rank's memory. None if a dump has another format."""
    try:
        lists = [msgspec.json.decode(dump, type=Dump).entries for dump in raw["dumps"]]
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    entries = list(merge(*lists, nccl, key=lambda entry: entry.time_created_ns))
    made, unfinished = _new_groups(raw, threads)
    ledger = _reduced(entries, raw["members"])
    unfinished += ledger.unfinished
    for ident, name, group, peer in raw["messages"]:
        unfinished += (
            _message(ident, name, "gloo", peer, raw["members"][group]) if group in raw["members"] else ()
        )
    distinct = tuple(dict.fromkeys(unfinished))[:_MOST_UNFINISHED]
    return Ledger((made, *ledger.groups), distinct, ledger.steps, tuple(raw["unread"]))


def ledger_of_dump(dump: Dump) -> Ledger:
    """For a dump from a file. A subgroup whose members it does not list has `UNKNOWN_MEMBERS`."""
    listed = {
        name: [*map(int, re.findall("[0-9]{1,9}", config.ranks))] for name, config in dump.pg_config.items()
    }
    names = dict(entry.process_group for entry in dump.entries)
    ledger = _reduced(dump.entries, {name: listed.get(name, []) for name in names})
    unknown = {name for name, title in names.items() if title != "default_pg" and not listed.get(name)}
    ledger.groups = tuple(
        structs.replace(record, members=UNKNOWN_MEMBERS)
        if record.name.partition(":")[2] in unknown
        else record
        for record in ledger.groups
    )
    ledger.steps = () if unknown else ledger.steps
    return ledger


def _reduced(entries: list[Entry], members: dict[str, list[int]]) -> Ledger:
    """`members` is by group, and empty for all ranks. The entries of other groups are passed over."""
    unfinished: list[Unfinished] = []
    collectives: dict[str, list[list[Entry]]] = defaultdict(list)
    in_order: list[list[Entry]] = []
    seen: set[tuple[str, int]] = set()
    live = (entry for entry in entries if entry.process_group[0] in members)
    for _, parts in groupby(live, lambda entry: (entry.group, entry.collective_seq_id, entry.p2p_seq_id)):
        first = (batch := list(parts))[0]
        if not first.is_p2p:
            collectives[first.group].append(batch)
            in_order.append(batch)
        if not batch[-1].is_finished and (first.group, first.ident) not in seen:
            seen.add((first.group, first.ident))
            unfinished += _unfinished(batch, members[first.process_group[0]])
    records = [_record(issued, members[issued[0][0].process_group[0]]) for issued in collectives.values()]
    records.sort(key=lambda record: all(entry.group != record.name for entry in unfinished))
    steps = tuple(_steps(in_order, sum(record.issued for record in records), members))
    return Ledger(tuple(records[:_MOST_GROUPS]), tuple(unfinished[:_MOST_UNFINISHED]), steps)
