"""The live picture for `initwatch status --watch`: the verdict, then the ranks grouped by phase.

Users' text goes in only as `Text`, which rich never reads as markup.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs
from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from .._base.formatting import phase_path, rank_list, seconds, size
from .._model.evidence import Snapshot
from .._model.report import CAUSES, Report
from . import text

_STYLES = {"failed": "bold red", "stalled": "bold red", "progressing": "bold yellow", "ready": "bold green"}
_VERBS = {"read": "reads", "mapped": "maps", "written": "writes", "received": "receives"}
_FRESH_SEC = 5.0  # An older rate is no longer shown.
_MOST_ROWS = 40
_LEAST_ROWS = 6
_TABLE_FRAME = 3  # A blank line, the titles, and the rule under them.


class Row(NamedTuple):
    ranks: str
    number: int
    standing: str
    phase: str
    time: str
    rate: str
    style: str = ""


def _time_in_phase(seen: Snapshot, report: Report) -> float | None:
    """Outside any phase, the time since the last one ended."""
    if seen.liveness == "unseen" or seen.stage != "starting" or seen.exit is not None:
        return None
    running = [span.start for span in seen.spans if span.end is None]
    since = max(running or (span.end or 0.0 for span in seen.spans), default=0.0)
    return report.elapsed_sec - seen.armed_sec - since


def _range(values: Sequence[str]) -> str:
    """`3 s`, `3-20 s`, `900 kB-2.0 MB`"""
    if not values or values[0] == values[-1]:
        return "".join(values[:1])
    (number, _, unit), last = values[0].partition(" "), values[-1]
    return f"{number if last.endswith(f' {unit}') else values[0]}-{last}"


def _rate(group: Sequence[Snapshot]) -> str:
    """Bytes where any move, or else processor time. Each rank's own, from the slowest to the fastest."""
    rates: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for seen in group:
        for each in seen.progress if seen.stage == "starting" and seen.exit is None else ():
            if each.age < _FRESH_SEC and each.rate:
                rates[each.kind][seen.rank] += each.rate
    if moving := [kind for kind in _VERBS if kind in rates]:
        kind = max(moving, key=lambda kind: sum(rates[kind].values()))
        ends = min(rates[kind].values()), max(rates[kind].values())
        return f"{_VERBS[kind]} {_range([size(rate) for rate in ends])}/s"
    for kind, name in (("child", "child CPU"), ("cpu", "CPU")):
        if kind in rates:
            ends = min(rates[kind].values()), max(rates[kind].values())
            return f"{name} {_range([f'{rate:.0%}' for rate in ends])}"
    return ""


def rows(report: Report) -> list[Row]:
    """The culprits first, then the largest groups, and the ready last."""
    blamed = {rank: each.cause for each in reversed(report.findings) for rank in each.culprits}
    waiting = {rank for each in report.findings for rank in each.waiting}
    groups: dict[tuple[int, str, tuple[str, ...]], list[Snapshot]] = defaultdict(list)
    for seen in report.snapshots[: report.world_size]:
        if seen.rank in blamed:
            order, standing = list(CAUSES).index(blamed[seen.rank]), blamed[seen.rank]
        elif seen.stage == "ready":
            order, standing = len(CAUSES) + 1, "ready"
        else:
            plain = seen.stage if seen.liveness == "alive" else seen.liveness
            order, standing = len(CAUSES), "waiting" if seen.rank in waiting else plain
        groups[order, standing, seen.phase].append(seen)
    found = []
    for (_, standing, phase), group in sorted(groups.items(), key=lambda item: (item[0][0], -len(item[1]))):
        times = sorted(time for seen in group if (time := _time_in_phase(seen, report)) is not None)
        found.append(
            Row(
                rank_list((seen.rank for seen in group), most=3).partition(" ")[2],
                len(group),
                standing,
                phase_path(phase) or "-",
                _range([seconds(time) for time in (*times[:1], *times[-1:])]),
                _rate(group),
                _STYLES[CAUSES[standing]] if group[0].rank in blamed else "green" * (standing == "ready"),
            )
        )
    return found


def _table(found: list[Row], most: int, width: int) -> Table:
    if len(found) > most:
        rest = found[most - 1 :]
        found = [
            *found[: most - 1],
            Row("...", sum(row.number for row in rest), "", f"{len(rest)} more groups", "", ""),
        ]
    titles = ("ranks", "count", "state", "phase", "in phase", "rate")
    cells = [[row.ranks, str(row.number), row.standing, row.phase, row.time, row.rate] for row in found]
    widths = [max(Text(cell).cell_len for cell in column) for column in zip(titles, *cells, strict=True)]
    # On a narrow terminal the ranks and the phase give way, and the figures stay whole.
    widths[3] = min(widths[3], width)
    while sum(widths) + 2 * len(widths) > width and widths[at := max((0, 3), key=widths.__getitem__)] > 5:
        widths[at] -= 1
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title, room in zip(titles, widths, strict=True):
        right = title in ("count", "in phase")
        table.add_column(title, width=room, no_wrap=True, justify="right" if right else "left")
    for row, line in zip(found, cells, strict=True):
        if len(row.phase) > widths[3]:  # The innermost phase, which comes last, says the most.
            line[3] = f"…{row.phase[1 - widths[3] :]}"
        table.add_row(*map(Text, line), style=row.style)
    return table


def _verdict(report: Report) -> Group:
    """The headline names every finding. Only the gravest is spelled out, to leave room for the table."""
    state = CAUSES[report.findings[0].cause] if report.findings else report.state
    details = Table.grid(padding=(0, 1))
    details.add_column(width=10, style="dim")
    details.add_column(overflow="fold")
    gravest = structs.replace(report, findings=report.findings[:1])
    for line in text.render(gravest, stacks=False).split("\n")[1:]:
        label, _, words = line.strip().partition(" ")
        details.add_row(Text(f"  {label}"), Text(words.strip()))
    return Group(Text(text.headline(report), _STYLES.get(state, "bold")), details)


class Picture:
    """`fit`: to the terminal's height, at the cost of the verdict's last lines and the smallest groups."""

    def __init__(self, reports: Sequence[Report], with_stacks: bool, *, fit: bool) -> None:
        self._reports, self._with_stacks, self._fit = reports, with_stacks, fit

    def __rich_console__(
        self, console: Console, options: ConsoleOptions
    ) -> Iterator[RenderableType | Segment]:
        report, *others = self._reports
        found, height = rows(report), options.size.height - 1 - min(len(others), 3)
        lines = console.render_lines(_verdict(report), options.update(height=None), pad=False, new_lines=True)
        if self._fit:
            lines = lines[: max(height - _TABLE_FRAME - min(len(found), _LEAST_ROWS), 2)]
        yield from (segment for line in lines for segment in line)
        yield Text()
        room = max(height - len(lines) - _TABLE_FRAME, 1) if self._fit else _MOST_ROWS
        yield _table(found, room, options.max_width)
        for other in others[:3] if self._fit else others:
            yield Text(text.headline(other), no_wrap=self._fit, overflow="ellipsis")
        if self._with_stacks:
            yield Text(text.render(report).removeprefix(text.render(report, stacks=False)))
