"""Which of a job's Python processes are ranks, and which rank each is. Pure."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from .._base.settings import MOST_RANKS


class Candidate(Struct):
    pid: int
    ancestors: tuple[int, ...] = ()  # The parent first.
    command: str = ""
    named: bool = False  # The user gave this pid.
    launched: tuple[int, int | None] | None = None  # The rank and world size in the launcher's variables.
    claimed: tuple[int | None, int | None] = (None, None)  # The same, in the arguments on its stack.
    meeting: str = ""  # Where it meets its group, if known. Tells worlds apart.
    waits_for_peers: bool = False
    waits_for_child: bool = False
    serves: bool = False  # Its stack shows a launcher or a library's helper.


class Member(NamedTuple):
    rank: int
    world_size: int | None
    process: Candidate
    guessed: bool = False  # Numbered by the order of starting.


def _grouped(members: Iterable[Member], key: Callable[[Member], Hashable]) -> list[list[Member]]:
    groups: dict[Hashable, list[Member]] = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return list(groups.values())


def _families(processes: Sequence[Candidate]) -> list[list[Candidate]]:
    """Each process that a launcher numbered, followed by the descendants that only inherit its number."""
    by_pid = {each.pid: each for each in processes if each.launched}
    families: dict[int, list[Candidate]] = defaultdict(list)
    for each in sorted(by_pid.values(), key=lambda each: len(each.ancestors)):
        same = [pid for pid in each.ancestors if pid in by_pid and by_pid[pid].launched == each.launched]
        families[same[-1] if same else each.pid].append(each)
    # One whose descendants got numbers of their own is their launcher, as torchrun is under srun.
    above = {pid for head in families for pid in by_pid[head].ancestors}
    return [family for family in families.values() if not any(each.pid in above for each in family)]


def _spawns_ranks(family: list[Candidate]) -> bool:
    head, *rest = family
    claims = {each.claimed[0] for each in rest} - {None}
    return len(claims) > 1 and not head.waits_for_peers and any(each.waits_for_peers for each in rest)


def _by_launcher(processes: Sequence[Candidate]) -> list[Member]:
    families = _families(processes)
    if any(map(_spawns_ranks, families)):
        return []
    # Under a wrapper script the rank is the descendant that meets the others. A straggler lies as deep.
    meeting = [(family[0], next((e for e in family if e.waits_for_peers), None)) for family in families]
    depths = Counter(len(each.ancestors) - len(head.ancestors) for head, each in meeting if each)
    depth = depths.most_common(1)[0][0] if depths else 0
    members = []
    for family, (head, met) in zip(families, meeting, strict=True):
        alike = (each for each in family if len(each.ancestors) - len(head.ancestors) == depth)
        assert head.launched is not None
        members.append(Member(*head.launched, met or next(alike, head)))
    return members


def _workers(processes: Sequence[Candidate]) -> list[Candidate]:
    """For a job with no launcher's variables: those that show a rank's signs, and their like."""
    by_pid = {each.pid: each for each in processes}
    telling = [each for each in processes if each.claimed[0] is not None or each.waits_for_peers]

    def is_helper(each: Candidate) -> bool:
        above = (by_pid[pid] for pid in each.ancestors if pid in by_pid)
        return not each.waits_for_peers and any(
            other.claimed[0] == each.claimed[0] or (other.waits_for_peers and not other.named)
            for other in above
        )

    telling = [each for each in telling if not is_helper(each)]
    if not telling:
        named = [each for each in processes if each.named]
        parent, count = Counter(each.ancestors[:1] for each in processes).most_common(1)[0]
        siblings = [each for each in processes if each.ancestors[:1] == parent]
        return named if len(named) > 1 else siblings if count > 1 else [_last_wrapped(processes)]
    kinds = {(each.ancestors[:1], _shape(each.command)) for each in telling}
    parents = {pid for each in telling for pid in each.ancestors}
    pids = {each.pid for each in telling}
    return [
        each
        for each in processes
        if each.pid in pids
        or (each.pid not in parents and (each.named or (each.ancestors[:1], _shape(each.command)) in kinds))
    ]


def _last_wrapped(processes: Sequence[Candidate]) -> Candidate:
    ordered = sorted(processes, key=lambda each: len(each.ancestors))
    return next((each for each in ordered if not each.waits_for_child), ordered[0])


def _shape(command: str) -> str:
    return re.sub(r"\d+", "0", command)


def _from_commands(workers: Sequence[Candidate], size: int) -> Sequence[int | None] | None:
    """The one number that differs, as in `--rank 2` or a title such as `VLLM::Worker_TP2`."""
    if len({_shape(each.command) for each in workers}) > 1 or len(workers) < 2:
        return None
    for column in zip(*(re.findall(r"\d{1,9}", each.command) for each in workers), strict=False):
        ranks = [int(number) for number in column]
        fits = all(each.claimed[0] in (None, rank) for each, rank in zip(workers, ranks, strict=True))
        if fits and len(set(ranks)) == len(ranks) and max(ranks) < size:
            return ranks
    return None


def _by_stacks(processes: Sequence[Candidate]) -> list[Member]:
    workers = _workers(processes)
    sizes = Counter(each.claimed[1] for each in workers if each.claimed[1])
    size = sizes.most_common(1)[0][0] if sizes else 0
    claims = _from_commands(workers, max(size, len(workers))) or [each.claimed[0] for each in workers]
    free = (rank for rank in range(MOST_RANKS) if rank not in claims)
    certain = claims.count(None) == 1 and len(workers) in (1, size)  # Only one number is left.
    members = []
    for each, claim in zip(workers, claims, strict=True):
        if claim is not None:
            members.append(Member(claim, each.claimed[1], each))
        elif (rank := next(free)) < (size or MOST_RANKS) or each.waits_for_peers:
            members.append(Member(rank, each.claimed[1], each, guessed=not certain))
    return members


def _is_whole(world: list[Member]) -> bool:
    ranks = sorted(member.rank for member in world)
    return ranks == list(range(max(member.world_size or len(world) for member in world)))


def worlds(processes: Sequence[Candidate]) -> list[list[Member]]:
    """`processes`: in the order of starting. Several whole worlds are no fault; a rank claimed twice is."""
    working = [each for each in processes if not each.serves] or processes
    members = _by_launcher(working)
    if len(members) < 2 and not any(member.world_size != 1 for member in members):
        members = _by_stacks(working)  # A lone task of a launcher may start ranks of its own.
    # The proxy of an MPI pool is a world of one, beside the workers that it spawned.
    larger = [member for member in members if member.world_size != 1 or member.process.waits_for_peers]
    if len(larger) > 1 and _is_whole(larger):
        members = larger
    members = [member for member in members if member.rank < MOST_RANKS]
    if len({member.rank for member in members}) < len(members):
        keys: tuple[Callable[[Member], Hashable], ...] = (
            lambda member: member.process.meeting,
            lambda member: member.process.ancestors[:1],
        )
        for key in keys:
            parts = _grouped(members, key)
            distinct = all(len({member.rank for member in part}) == len(part) for part in parts)
            if distinct and all(_is_whole(part) or len(part) > 1 for part in parts):
                return parts
    return [members] if members else []
