"""Finds which of the ranks' NCCL communicators are one and the same. Their addresses differ from rank to rank."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from . import groups
from .facts import Communicator
from .roster import Roster

_ByRank = dict[int, list[Communicator]]


class Shared(NamedTuple):
    """One communicator, on all the ranks that have logged it."""

    name: str
    members: range | None
    of_ranks: dict[int, Communicator]


class Matching(NamedTuple):
    shared: list[Shared]
    begins_midway: bool


def _begins_midway(by_rank: _ByRank) -> bool:
    """Whether some communicator lacks the first line that others have. Older NCCL logs no `Init START`,
    and with `NCCL_DEBUG_SUBSYS=COLL` alone there is no line on initialization.
    """
    logged = [each for own in by_rank.values() for each in own]
    if any(each.has_start for each in logged):
        return not all(each.has_start for each in logged)
    if any(each.inner is not None for each in logged):
        return any(each.inner is None for each in logged)
    return any(each.first_count for each in logged)


def _matched(by_rank: _ByRank, world: int) -> Iterator[Shared]:
    """Ranks make their communicators in one order, so the nth of a size is alike on all of them.

    Where all have a name, they are matched by that. Splits of two parents may have one name, so repeats are numbered.
    """
    alike: dict[tuple[int, int], dict[int, tuple[Communicator, str]]] = defaultdict(dict)
    named: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for rank, own in by_rank.items():
        of_size, of_name = Counter[int](), Counter[str]()
        for each in sorted(own, key=lambda each: each.first_number):
            of_size[each.size] += 1
            of_name[each.name] += 1
            name = each.name if of_name[each.name] == 1 else f"{each.name} ({of_name[each.name]})"
            alike[each.size, of_size[each.size]][rank] = each, name
            if each.name and each.inner is not None:
                named[each.size, name][rank] = each.inner
    by_name = {key: groups.members(inner, world, key[0], is_one=True) for key, inner in named.items()}
    found: dict[tuple[str, range | None], dict[int, Communicator]] = defaultdict(dict)
    for (size, nth), of_ranks in alike.items():
        inner = {rank: rank if each.inner is None else each.inner for rank, (each, _) in of_ranks.items()}
        is_known = size == world or all(each.inner is not None for each, _ in of_ranks.values())
        members = groups.members(inner, world, size) if is_known else {}
        are_named = all(each.name for each, _ in of_ranks.values())
        for rank, (each, name) in of_ranks.items():
            ranks = by_name.get((size, name), {}).get(rank) or members.get(rank)
            found[name if are_named else f"{nth} of size {size}", ranks][rank] = each
    return (Shared(name, ranks, of_ranks) for (name, ranks), of_ranks in found.items())


def _lacks_a_logged_rank(found: Shared, by_rank: _ByRank) -> bool:
    members = found.members or range(0)
    fewer = members if len(members) < len(by_rank) else by_rank
    return any(rank in members and rank in by_rank and rank not in found.of_ranks for rank in fewer)


def _has_enough_lines(older: Shared, by_rank: _ByRank) -> bool:
    """Whether the ranks are seen to have used one communicator, and a missing line is not just before the log."""
    own = older.of_ranks.values()
    has_all = len(own) == len(older.members or ())
    if has_all and all(each.inner is not None for each in own):
        return True
    if not all(each.recent for each in own) or _lacks_a_logged_rank(older, by_rank):
        return False
    overlap = max(each.first_count or 0 for each in own) <= min(each.recent[-1][1].number for each in own)
    return overlap and (has_all or any(each.collectives > 1 for each in own))


def _matched_midway(by_rank: _ByRank, world: int) -> Iterator[Shared]:
    """For a log that begins midway, in which newer and older communicators are matched apart.

    A newer one has some rank's `Init START` in the log. No rank completes it before all have started, so the log
    has every `Init COMPLETE` too. The older ones began before the log, which does not show their order.
    """
    logged = [each for own in by_rank.values() for each in own]
    started = {(each.size, each.name) for each in logged if each.has_start}
    # With no name, a lone `Init COMPLETE` may be of a newer one or of an older one.
    unclear = {each.size for each in logged if each.inner is not None and not (each.has_start or each.name)}
    unclear &= {size for size, _ in started}
    newer: _ByRank = defaultdict(list)
    older: _ByRank = defaultdict(list)
    for rank, own in by_rank.items():
        for each in own:
            if each.size not in unclear:
                is_newer = each.inner is not None and (each.size, each.name) in started
                (newer if is_newer else older)[rank].append(each)
            elif not each.is_complete:
                yield Shared("", None, {rank: each})  # The rank waits there, whoever its peers are.
    yield from _matched(newer, world)
    repeated = {
        size
        for own in older.values()
        for size, count in Counter(each.size for each in own).items()
        if count > 1
    }
    single = {rank: [each for each in own if each.size not in repeated] for rank, own in older.items()}
    for found in _matched(single, world):
        if found.members and _has_enough_lines(found, by_rank):
            yield found._replace(name=f"older {found.name}")


def _has_lost_lines(found: Shared, by_rank: _ByRank) -> bool:
    """All members have started a communicator that one has completed. One host's log may begin later than another's."""
    has_formed = any(each.inner is not None and each.is_complete for each in found.of_ranks.values())
    return has_formed and _lacks_a_logged_rank(found, by_rank)


def match(roster: Roster) -> Matching:
    """Leaves out the communicators that cannot be told apart, that have lost lines, or that have one rank."""
    by_rank = dict(roster.having(Communicator))
    begins_midway = _begins_midway(by_rank)
    found = (_matched_midway if begins_midway else _matched)(by_rank, roster.size)
    shared = [
        each
        for each in found
        if (each.members is None or each.members[1:]) and not _has_lost_lines(each, by_rank)
    ]
    return Matching(shared, begins_midway)
