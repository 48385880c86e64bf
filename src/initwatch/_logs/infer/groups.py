"""Finds the members of a group from the few that a log shows, each with its global rank and its rank in the group.

Jobs lay their groups out on a grid, so that a rank's number in its group is `rank // stride % size`. The smallest
size that fits is taken. On such a grid that may leave members out, but adds none. A group of any other shape may
get members past its last.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping


def _divisors(number: int) -> list[int]:
    low = [divisor for divisor in range(1, int(number**0.5) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})


def _stride_of(inner: Mapping[int, int]) -> int:
    """If all are in one group with evenly spaced ranks, that spacing. Otherwise 0."""
    (first, its_inner), (last, last_inner) = min(inner.items()), max(inner.items())
    stride = (last - first) // (last_inner - its_inner) if last_inner > its_inner else 0
    return stride if all(rank - first == stride * (at - its_inner) for rank, at in inner.items()) else 0


def _grids(inner: Mapping[int, int], size: int, world: int, is_one: bool) -> Iterator[tuple[int, int]]:
    least, stride = max(max(inner.values()) + 1, 2), _stride_of(inner)
    for step in dict.fromkeys(filter(None, (stride,) if is_one else (stride, *_divisors(world)))):
        sizes = _divisors(world // step) if world % step == 0 else []
        yield from ((step, count) for count in sizes if count >= least and size in (0, count))


def members(inner: Mapping[int, int], world: int, size: int = 0, *, is_one: bool = False) -> dict[int, range]:
    """By global rank, the members of its group. `inner` has each rank's number in its group, for several
    groups alike, or with `is_one` for one. Empty if they cannot be told.
    """
    if size == world and all(rank == at for rank, at in inner.items()):
        return dict.fromkeys(inner, range(world))
    if len(inner) < 2:
        return {}
    fitting = (
        grid
        for grid in _grids(inner, size, world, is_one)
        if all(r // grid[0] % grid[1] == at for r, at in inner.items())
    )
    stride, count = next(fitting, (_stride_of(inner), size or max(inner.values()) + 1))
    starts = {rank: rank - stride * at for rank, at in inner.items()}
    if not stride or min(starts.values()) < 0:
        return {}
    return {rank: range(start, start + stride * count, stride) for rank, start in starts.items()}


def as_text(ranks: range) -> str:
    """As in `rank_sets`."""
    return f"{ranks[0]}-{ranks[-1]}" + (f"/{ranks.step}" if ranks.step > 1 else "")
