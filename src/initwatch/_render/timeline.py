"""Phases by rank on one clock, and where the time went. The page and the trace both draw this."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from .._base.formatting import clean, seconds
from .._model.evidence import Snapshot
from .._model.report import Report

BEFORE_ARMING, NO_PHASE = "before arm()", "in no known phase"


class Bar(NamedTuple):
    name: str
    start: float
    end: float
    depth: int  # Bars of one depth never overlap.
    running: bool


class Lane(NamedTuple):
    seen: Snapshot
    start: float
    end: float
    bars: list[Bar]  # By start, the outer first.


class Cost(NamedTuple):
    """One phase's time, over the ranks that were in it."""

    name: str
    depth: int
    is_phase: bool
    ranks: int
    median: float
    longest: float
    slowest: int
    delay: float  # How much the slowest lost here to the rest. Not so for the first to arrive at a barrier.


class Timeline(NamedTuple):
    lanes: list[Lane]  # Of the ranks whose times are known.
    length: float
    costs: list[Cost]  # In the order of the startup.


def duration(value: float) -> str:
    if value < 0.0995:
        return f"{max(value, 0.0) * 1000:.0f} ms"
    if value < 119.5:
        return seconds(value)
    minutes, rest = divmod(round(value), 60)
    if minutes < 120:
        return f"{minutes} min" + f" {rest} s" * bool(rest)
    return f"{minutes // 60} h" + f" {minutes % 60} min" * bool(minutes % 60)


def _lane(seen: Snapshot, now: float, origin: float) -> Lane:
    if seen.ready_sec is not None:
        last = seen.ready_sec
    elif seen.liveness == "dead" or seen.stage != "starting":
        last = min(seen.elapsed_sec, now - seen.armed_sec - (seen.ending_sec or 0.0))
    else:
        last = now - seen.armed_sec
    last = max(last, 0.0, *(span.start if span.end is None else span.end for span in seen.spans))
    start = seen.armed_sec - origin
    bars: list[Bar] = []
    busy_until: list[float] = []
    for span in sorted(seen.spans, key=lambda each: (each.start, -(last if each.end is None else each.end))):
        began = max(span.start, 0.0)
        end = max(last if span.end is None else span.end, began)
        while busy_until and busy_until[-1] <= began + 3e-4 and busy_until[-1] < end:  # Events round times.
            busy_until.pop()
        died_in_it = seen.stage != "ready" and span.name in seen.phase and end >= last - 0.01
        bars.append(
            Bar(span.name, start + began, start + end, len(busy_until), span.end is None or died_in_it)
        )
        busy_until.append(end)
    return Lane(seen, start, start + last, bars)


def _lateness(moments: dict[int, float], rank: int) -> float:
    """Against the median rank."""
    return moments[rank] - sorted(moments.values())[(len(moments) - 1) // 2] if rank in moments else 0.0


def _costs(lanes: list[Lane], length: float) -> list[Cost]:
    spent: dict[tuple[str, bool], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    first: dict[tuple[str, bool], tuple[float, int]] = {}
    left_at: dict[tuple[str, bool], dict[int, float]] = defaultdict(dict)
    entered_at: dict[str, dict[int, float]] = defaultdict(dict)
    for lane in lanes:
        rank, reached, covered = lane.seen.rank, lane.start, 0.0
        counted_until: dict[str, float] = {}  # A phase may nest in itself, or run on two threads.
        for bar in lane.bars:
            key = bar.name, True
            entered_at[bar.name].setdefault(rank, bar.start)
            spent[key][rank] += max(bar.end - max(bar.start, counted_until.get(bar.name, 0.0)), 0.0)
            left_at[key][rank] = counted_until[bar.name] = max(bar.end, counted_until.get(bar.name, 0.0))
            first[key] = min(first.get(key, (bar.start, bar.depth)), (bar.start, bar.depth))
            covered += max(bar.end - max(bar.start, reached), 0.0)
            reached = max(reached, bar.end)
        spent[BEFORE_ARMING, False][rank] = left_at[BEFORE_ARMING, False][rank] = lane.start
        left_at[NO_PHASE, False][rank] = lane.end
        spent[NO_PHASE, False][rank] = max(lane.end - lane.start - covered, 0.0)
    first[BEFORE_ARMING, False], first[NO_PHASE, False] = (-1.0, 0), (float("inf"), 0)
    costs = []
    for key in sorted(spent, key=first.__getitem__):
        times = sorted(spent[key].values())
        slowest = max(spent[key], key=spent[key].__getitem__)
        if key[1] or times[-1] > length / 100:
            median = times[(len(times) - 1) // 2]
            # Time between phases shows as a late entry into the next, even if all then leave that together.
            entries = entered_at.values() if key == (NO_PHASE, False) else ()
            later = max(_lateness(moments, slowest) for moments in (left_at[key], *entries))
            delay = times[-1] if 2 * len(times) <= len(lanes) else min(times[-1] - median, later)
            costs.append(Cost(key[0], first[key][1], key[1], len(times), median, times[-1], slowest, delay))
    return costs


def of(report: Report) -> Timeline:
    timed = {
        seen.rank: seen
        for seen in reversed(report.snapshots)
        if seen.liveness != "unseen" and (seen.spans or seen.elapsed_sec or seen.armed_sec)
    }
    # A rank may arm before its monitor starts.
    origin = min([0.0, *(seen.armed_sec for seen in timed.values())])
    lanes = [_lane(timed[rank], report.elapsed_sec, origin) for rank in sorted(timed)]
    length = max([report.elapsed_sec - origin, 1e-3, *(lane.end for lane in lanes)])
    return Timeline(lanes, length, _costs(lanes, length))


def laggard(timeline: Timeline) -> Cost | None:
    """The phase in which one rank fell furthest behind most, if that is a good part of the whole."""
    worst = max(timeline.costs, key=lambda cost: cost.delay, default=None)
    return worst if worst and worst.delay > timeline.length / 10 else None


def _where(cost: Cost) -> str:
    return f"in {clean(cost.name)}" if cost.is_phase else cost.name


def summary_lines(timeline: Timeline, most: int = 6) -> list[str]:
    lines: list[str] = []
    for cost in sorted(timeline.costs, key=lambda each: -each.longest)[:most]:
        spread = f" on rank {cost.slowest}, median {duration(cost.median)}" * (cost.ranks > 1)
        lines.append(f"  {'' if lines else 'time':<8} {_where(cost)}: {duration(cost.longest)}{spread}")
    if behind := laggard(timeline):
        lines.insert(
            0, f"  {'slowest':<8} rank {behind.slowest}, by {duration(behind.delay)} {_where(behind)}"
        )
    return lines
