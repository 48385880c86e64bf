"""The timeline in Chrome's trace format, for Perfetto: one process for each rank."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from .._base.formatting import clean
from .._model.report import Report
from . import timeline
from .text import headline


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def _slices(lane: timeline.Lane) -> Iterator[dict[str, Any]]:
    """Slices of one track must nest, so phases that only overlap, as on two threads, get further tracks."""
    tracks: list[list[int]] = []  # The ends of the slices that are open on each.
    for bar in lane.bars:
        start, end = _microseconds(bar.start), _microseconds(bar.end)
        for ends in tracks:
            while ends and ends[-1] <= start + 300 and ends[-1] < end:  # Events round times.
                start = max(start, ends.pop())
        at = next((at for at, ends in enumerate(tracks) if not ends or end <= ends[-1] + 300), len(tracks))
        tracks += [[]] * (at == len(tracks))
        end = max(min([end, *tracks[at][-1:]]), start)
        tracks[at].append(end)
        arguments = {"rank": lane.seen.rank, "finished": not bar.running}
        name = clean(bar.name)
        yield {
            "ph": "X",
            "cat": "phase",
            "name": name,
            "ts": start,
            "dur": end - start,
            "tid": at + 1,
            "args": arguments,
        }


def render(report: Report) -> str:
    causes = {rank: each.cause for each in reversed(report.findings) for rank in each.culprits}
    lanes = {lane.seen.rank: lane for lane in timeline.of(report).lanes}
    events: list[dict[str, Any]] = []
    for rank, seen in sorted({seen.rank: seen for seen in reversed(report.snapshots)}.items()):
        about = ", ".join(filter(None, (seen.host, f"culprit: {causes[rank]}" if rank in causes else "")))
        own: list[dict[str, Any]] = [
            {
                "ph": "M",
                "name": "process_name",
                "args": {"name": clean(f"rank {rank} ({about})".removesuffix(" ()"))},
            },
            {"ph": "M", "name": "process_sort_index", "args": {"sort_index": rank}},
        ]
        if (lane := lanes.get(rank)) is not None:
            ending = seen.stage if seen.stage != "starting" else "died" if seen.liveness == "dead" else ""
            marks = [("armed", lane.start), (ending, lane.end)][: 1 + bool(ending)]
            own += [{"ph": "i", "s": "t", "name": name, "ts": _microseconds(at)} for name, at in marks]
            own += _slices(lane)
        events += [{"pid": rank, "tid": 1, "ts": 0, **event} for event in own]
    return json.dumps(
        {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"verdict": headline(report)}}
    )
