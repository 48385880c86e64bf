"""Where each rank stood by NCCL's own lines: in the start of a communicator, or in one of its collectives.

These lines tell of what a rank has begun, and not of a wait. So they count only where the log has nothing better.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec import structs

from .._model.claims import Basis, Wait
from .._model.evidence import GroupRecord, Ledger, Operation
from .._model.logged import LogLine
from .._waits.from_native import NCCL_INIT
from . import groups, ledgers
from .facts import DEFAULT_GROUP, Communicator
from .roster import Roster


class _Shared(NamedTuple):
    """One communicator, on all the ranks that have logged it."""

    name: str
    members: range | None
    of_ranks: dict[int, Communicator]


def _sizes_of_unknown_order(roster: Roster) -> set[int]:
    """The sizes of which a rank has several communicators, if the log does not show which came first.

    It shows that by the initialization of each, or where none is logged, by the first collective of each.
    """
    repeated: set[int] = set()
    by_size: dict[int, list[Communicator]] = defaultdict(list)
    for _, own in roster.having(Communicator):
        repeated |= {size for size, count in Counter(each.size for each in own).items() if count > 1}
        for each in own:
            by_size[each.size].append(each)
    return {
        size
        for size in repeated
        if not all(each.inner is not None for each in by_size[size])
        and not all(each.inner is None and not each.first_count for each in by_size[size])
    }


def _shared(roster: Roster, is_wanted: Callable[[Communicator], bool]) -> Iterator[_Shared]:
    """Ranks make their communicators in one order, so the nth of a size is alike on all of them."""
    alike: dict[tuple[int, int], dict[int, Communicator]] = defaultdict(dict)
    named: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for rank, own in roster.having(Communicator):
        made = Counter[int]()
        for each in sorted(filter(is_wanted, own), key=lambda each: each.first_number):
            made[each.size] += 1
            alike[each.size, made[each.size]][rank] = each
            if each.name.startswith("commId") and each.inner is not None:
                named[each.size, each.name][rank] = each.inner
    by_name = {key: groups.members(inner, roster.size, key[0], is_one=True) for key, inner in named.items()}
    found: dict[tuple[str, range | None], dict[int, Communicator]] = defaultdict(dict)
    for (size, nth), of_ranks in alike.items():
        inner = {rank: rank if each.inner is None else each.inner for rank, each in of_ranks.items()}
        is_known = size == roster.size or all(each.inner is not None for each in of_ranks.values())
        members = groups.members(inner, roster.size, size) if is_known else {}
        are_named = all(each.name.startswith("commId") for each in of_ranks.values())
        for rank, each in of_ranks.items():
            ranks = by_name.get((size, each.name), {}).get(rank) or members.get(rank)
            found[each.name if are_named else f"{nth} of size {size}", ranks][rank] = each
    return (
        _Shared(name, ranks, of_ranks)
        for (name, ranks), of_ranks in found.items()
        if ranks is None or ranks[1:]
    )


def take_initializations(roster: Roster) -> bool:
    """False if every communicator that was begun is complete."""
    is_open, unordered = False, _sizes_of_unknown_order(roster)
    for _, members, of_ranks in _shared(
        roster, lambda each: each.inner is not None or each.size not in unordered
    ):
        starting = {rank for rank, each in of_ranks.items() if not each.is_complete}
        is_open |= bool(starting)
        for rank, each in of_ranks.items() if starting else ():
            logged = roster.logged(rank)
            if rank in starting and len(starting) <= len(of_ranks) - len(starting):
                roster.snapshot(rank).phase = ("initializing NCCL",)
                logged.lines, logged.wait, logged.absence = [each.line], None, "unended"
            elif rank in starting:
                wait = Wait(
                    "collective", Basis.DECLARED, NCCL_INIT, members=(members,) if members else "unknown"
                )
                logged.lines, logged.wait = [each.line], wait
            elif logged.wait is None and not logged.absence:
                logged.lines, logged.wait = (
                    [each.line],
                    Wait("peers", Basis.NAME, "a later step"),
                )
    return is_open


def _numbered(of_ranks: dict[int, Communicator]) -> dict[int, dict[int, tuple[Operation, LogLine]]]:
    """By rank, its latest collectives under numbers that mean the same on all ranks. Empty if there are none such.

    NCCL's own count moves with sends and receives too, and on one host it may stay at 0. Counting lines is right
    only if the log has them all.
    """
    own = of_ranks.values()
    has_all_lines = all(each.inner is not None and not each.first_count for each in own)
    is_counted = any(operation.number for each in own for _, operation, _ in each.recent[-1:])
    if not has_all_lines and (not is_counted or any(each.has_messages for each in own)):
        return {}
    found: dict[int, dict[int, tuple[Operation, LogLine]]] = {rank: {} for rank in of_ranks}
    for rank, each in of_ranks.items():
        for nth, operation, line in each.recent:
            number = nth if has_all_lines else operation.number + 1
            found[rank].setdefault(number, (structs.replace(operation, number=number), line))
    return found


def take_collectives(roster: Roster) -> bool:
    """False if all members have issued the same."""
    records: dict[int, list[GroupRecord]] = defaultdict(list)
    lines: dict[tuple[int, str, int], LogLine] = {}
    unordered = _sizes_of_unknown_order(roster)
    for name, members, of_ranks in _shared(roster, lambda each: each.size not in unordered):
        for rank, recent in _numbered(of_ranks).items() if members else ():
            assert members is not None
            title = DEFAULT_GROUP if len(members) == roster.size else ""
            operations = tuple(operation for operation, _ in recent.values())
            record = GroupRecord(
                f"nccl:{name}", title, groups.as_text(members), max(recent, default=0), operations
            )
            records[rank].append(record)
            lines.update({(rank, record.name, number): line for number, (_, line) in recent.items()})
    by_rank = {rank: Ledger(tuple(own)) for rank, own in records.items()}
    open_ones = ledgers.unfinishable(by_rank)
    for rank, ledger in by_rank.items() if open_ones else ():
        begun = {
            each: lines.get((rank, each.group, each.operation.number)) for each in open_ones.get(rank, ())
        }
        in_order = sorted(begun, key=lambda each: line.number if (line := begun[each]) else 0)
        ledger.unfinished = tuple(in_order)
        first = begun[in_order[0]] if in_order else None
        ledgers.take_ledger(roster, rank, ledger, [first or roster.facts[rank][-1].line])
    if open_ones:
        roster.log.notes.append(
            "collectives are numbered from 1 here; NCCL's opCount is hexadecimal, and from 0"
        )
    return bool(open_ones)


def take_last_collectives(roster: Roster) -> None:
    """For a log in which nobody is behind: each rank is in the last collective that it has begun, or past it."""
    for rank, own in roster.having(Communicator):
        if last := max(
            (each.recent[-1] for each in own if each.recent), key=lambda each: each[2].number, default=None
        ):
            logged = roster.logged(rank)
            logged.lines, logged.wait = [last[2]], Wait("peers", Basis.DECLARED, last[1].name)
