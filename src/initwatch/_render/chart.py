"""The page's pictures: phases by rank, and where the time went. Plain markup, with no script."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator

from .._base.formatting import clean, rank_list
from .._model.report import CAUSES, Report
from .timeline import Bar, Cost, Lane, Timeline, duration, laggard

_MOST_ROWS = 32  # Past this many ranks, a few get a row and all are drawn as one crowd.
_MOST_BANDS, _BAND_HEIGHT = 100, 3
_MOST_DEPTH, _ROW_HEIGHT = 4, 22
_MOST_BARS, _MOST_COSTS, _COLOURS = 300, 24, 10
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)


def escaped(text: str, limit: int = 2000) -> str:
    return html.escape(clean(text, limit))


class Chart:
    def __init__(self, report: Report, timeline: Timeline) -> None:
        self._report, self._timeline = report, timeline
        self._lanes = {lane.seen.rank: lane for lane in timeline.lanes}
        phases = [cost for cost in timeline.costs if cost.is_phase]
        longest = set(sorted(phases, key=lambda cost: -cost.longest)[:_COLOURS])
        self._colours = {cost.name: at for at, cost in enumerate(each for each in phases if each in longest)}
        self._waiting = {rank for each in report.findings for rank in each.waiting}
        # By rank: the class that colours its row, and the word at its end.
        self._marks: dict[int, tuple[str, str]] = {}
        for each in report.findings:
            for rank in each.culprits:
                self._marks.setdefault(rank, (CAUSES[each.cause], each.cause))
        self._laggard = None if report.findings else laggard(timeline)
        if self._laggard is not None:
            self._marks[self._laggard.slowest] = "lagging", "slowest"

    def _colour(self, name: str) -> str:
        return f"--c:var(--c{self._colours.get(name, 'x')})"

    def _percent(self, seconds: float) -> float:
        return 100 * seconds / self._timeline.length

    def _place(self, start: float, end: float) -> str:
        return f"left:{self._percent(start):.2f}%;width:{self._percent(end - start):.2f}%"

    def _visible(self, lane: Lane, least: float, most: int) -> list[Bar]:
        """Runs of short bars with one name are drawn as one."""
        bars: list[Bar] = []
        latest: dict[int, int] = {}
        for bar in lane.bars:
            last = bars[latest[bar.depth]] if bar.depth in latest else None
            if (
                last
                and last.name == bar.name
                and self._percent(bar.end - last.end) < least
                and not bar.running
            ):
                bars[latest[bar.depth]] = last._replace(end=bar.end)
            elif bar.depth < _MOST_DEPTH:
                latest[bar.depth] = len(bars)
                bars.append(bar)
        kept = set(sorted(bars, key=lambda bar: (not bar.running, bar.start - bar.end))[:most])
        return [bar for bar in bars if bar in kept]

    def _axis(self) -> str:
        length = self._timeline.length
        scale = 10 ** math.floor(math.log10(length / 7))
        steps = _STEPS if 7 <= length <= 7 * _STEPS[-1] else [scale * each for each in (1, 2, 5, 10)]
        step = next((each for each in steps if length / each <= 7), steps[-1])
        times = [at * step for at in range(int(length * 0.96 / step) + 1)]
        labels = {at: duration(at).replace(".0 s", " s") if at else "0" for at in times}
        ticks = "".join(f'<span style="left:{self._percent(at):.2f}%">{labels[at]}</span>' for at in times)
        return f'<div class="row axis"><div></div><div class="track">{ticks}</div></div>'

    def _ending(self, rank: int) -> str:
        lane, mark = self._lanes.get(rank), self._marks.get(rank)
        if mark is not None:
            return f"\u25c0 {mark[1]}"
        if lane is None:
            return "not seen"
        if lane.seen.stage == "ready":
            return f"ready at {duration(lane.end)}"
        if lane.seen.stage == "failed" or lane.seen.liveness in ("dead", "stopped", "unreachable"):
            return "failed" if lane.seen.stage == "failed" else lane.seen.liveness
        return (
            "waiting" if rank in self._waiting else "ready" if self._report.state == "ready" else "starting"
        )

    def _row(self, rank: int, remark: str = "") -> str:
        lane, mark = self._lanes.get(rank), self._marks.get(rank)
        bars = self._visible(lane, 0.2, _MOST_BARS) if lane else []
        drawn = f'<div class="life" style="{self._place(lane.start, lane.end)}"></div>' if lane else ""
        for bar in bars:
            name, took = escaped(bar.name, 200), duration(bar.end - bar.start)
            wide = self._percent(bar.end - bar.start)
            label = f"{name} \u00b7 {took}" if wide > len(bar.name) + 12 else name
            label *= wide > min(len(bar.name), 6) * 0.9 + 0.8  # Otherwise the legend and the tooltip name it.
            drawn += (
                f'<div class="bar{" running" * bar.running}" title="{name}: {took}{", unfinished" * bar.running}" '
                f'style="{self._place(bar.start, bar.end)};top:{bar.depth * _ROW_HEIGHT}px;{self._colour(bar.name)}">'
                f"{label}</div>"
            )
        height = (1 + max((bar.depth for bar in bars), default=0)) * _ROW_HEIGHT - 2
        host = escaped(lane.seen.host, 200) if lane else ""
        return (
            f'<div class="row{f" marked {mark[0]}" if mark else ""}" data-rank="{rank}">'
            f'<div class="who" title="{host}">rank {rank} <small>{host}</small></div>'
            f'<div class="track" style="height:{height}px">{drawn}</div>'
            f'<div class="end">{remark or self._ending(rank)}</div></div>'
        )

    def _lateness(self, rank: int) -> float:
        """When it began its last phase: the ranks that reach a final barrier late are the slow ones."""
        lane = self._lanes.get(rank)
        if lane is None:
            return math.inf
        return max((bar.start for bar in lane.bars if not bar.depth), default=lane.end)

    def _crowd(self, ranks: list[int]) -> str:
        each = math.ceil(len(ranks) / _MOST_BANDS)
        bands = [ranks[at : at + each] for at in range(0, len(ranks), each)]
        plain_height = max(_BAND_HEIGHT, 200 // len(bands))
        singled_out = len(self._marks) < len(ranks) / 2
        shapes, outlines, labels, flags = [], [], [], []
        flagged, total = -math.inf, 0
        for at, band in enumerate(bands):
            marked = [rank for rank in band if rank in self._marks]
            rank = marked[0] if marked else max(band, key=self._lateness)
            height = 12 if marked and len(self._marks) <= 8 else plain_height
            top, total = total, total + height
            if (lane := self._lanes.get(rank)) is not None:
                spans = [("--c:var(--idle)", lane.start, lane.end)]
                spans += [
                    (self._colour(bar.name), bar.start, bar.end) for bar in self._visible(lane, 0.5, 40)
                ]
                rects = "".join(
                    f'<rect x="{self._percent(start):.2f}" width="{self._percent(end - start):.2f}" y="{top}" '
                    f'height="{height}" style="{colour}"/>'
                    for colour, start, end in spans
                )
                shapes.append(f"<g><title>{rank_list(band)}; drawn: rank {rank}</title>{rects}</g>")
            if marked and singled_out:
                state = self._marks[rank][0]
                outlines.append(
                    f'<rect class="outline {state}" x="0" width="100" y="{top}" height="{height}"/>'
                )
                if top - flagged >= 16:
                    flagged = top
                    who = escaped(rank_list(marked, most=1))
                    flags.append(
                        f'<span class="flag {state}" style="top:{top + height // 2}px">\u25c0 {who}</span>'
                    )
            if at % math.ceil(len(bands) / 5) == 0:
                labels.append(f'<span style="top:{top + 6}px">rank {band[0]}</span>')
        told = f"each line is the slowest of {each} ranks" if each > 1 else "one line for each"
        return (
            f'<h3>All {len(ranks):,} ranks <span class="dim">\u00b7 {told}</span></h3>{self._axis()}'
            f'<div class="row crowd"><div class="track">{"".join(labels)}</div><div style="height:{total}px">'
            f'<svg viewBox="0 0 100 {total}" preserveAspectRatio="none" role="img" aria-label="phases of all ranks">'
            f'{"".join(shapes + outlines)}</svg></div><div class="track">{"".join(flags)}</div></div>'
        )

    def _chosen(self, ranks: list[int]) -> Iterator[str]:
        marked = list(self._marks)
        yield from map(self._row, marked[:6])
        if marked[6:]:
            yield f'<p class="dim">Also at fault: {rank_list(marked[6:])}.</p>'
        others = sorted(
            (rank for rank in ranks if rank in self._lanes and rank not in self._marks), key=self._lateness
        )
        if others:
            late = "next slowest" if marked else "slowest"
            shown = {others[-1]: late, others[len(others) // 2]: "typical", others[0]: "fastest"}
            yield from (self._row(rank, remark) for rank, remark in shown.items())

    def phases(self) -> str:
        ranks = sorted({seen.rank for seen in self._report.snapshots})
        legend = [
            f'<span><i class="swatch" style="{self._colour(name)}"></i>{escaped(name, 200)}</span>'
            for name in self._colours
        ]
        if sum(cost.is_phase for cost in self._timeline.costs) > _COLOURS:
            legend.append('<span><i class="swatch" style="--c:var(--cx)"></i>other phases</span>')
        legend.append(
            '<span class="dim"><i class="swatch" style="--c:var(--idle)"></i>in no known phase</span>'
        )
        if any(bar.running for lane in self._timeline.lanes for bar in lane.bars):
            legend.append(
                '<span class="dim"><i class="swatch running" style="--c:var(--cx)"></i>unfinished</span>'
            )
        head = f'<div class="legend">{"".join(legend)}</div>{self._axis()}'
        if len(ranks) <= _MOST_ROWS:
            return head + "".join(map(self._row, ranks))
        return head + "".join(self._chosen(ranks)) + self._crowd(ranks)

    def _cost(self, cost: Cost) -> str:
        colour = self._colour(cost.name) if cost.is_phase else "--c:var(--idle)"
        bars = "".join(
            f'<div class="bar" style="{self._place(0, took)};{colour}"></div>'
            for took in (cost.longest, cost.median)
        )
        marked = ' class="lagging"' * (cost is self._laggard)
        return (
            f'<tr{marked}><td style="padding-left:{8 + 16 * min(cost.depth, _MOST_DEPTH)}px">'
            f'<i class="swatch" style="{colour}"></i>{escaped(cost.name, 200)}</td>'
            f'<td class="share"><div class="track">{bars}</div></td><td class="n">{duration(cost.median)}</td>'
            f'<td class="n">{duration(cost.longest)}</td><td class="n">rank {cost.slowest}</td>'
            f'<td class="n">{cost.ranks:,}</td></tr>'
        )

    def costs(self) -> str:
        costs = self._timeline.costs
        longest = set(sorted(costs, key=lambda cost: -cost.longest)[:_MOST_COSTS])
        rows = "".join(self._cost(cost) for cost in costs if cost in longest)
        left = f'<p class="dim">{len(costs) - len(longest)} shorter phases are left out; --trace has them all.</p>'
        return (
            '<table><tr><th>phase</th><th class="share">share of the whole</th><th class="n">median</th>'
            f'<th class="n">longest</th><th class="n">on</th><th class="n">ranks</th></tr>{rows}</table>'
            + left
            * (len(costs) > len(longest))
        )
