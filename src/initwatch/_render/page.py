"""A report as one self-contained page: the verdict, the timeline, where the time went, the merged stacks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import resources

from .._base.formatting import frame_line, phase_path, rank_list
from .._model.evidence import Snapshot, Stack, Thread
from .._model.report import CAUSES, Finding, Report
from .._waits.rules import is_idle
from . import text, timeline
from .chart import Chart, escaped
from .timeline import Timeline, duration

# Whatever a name in the report holds, the page can run nothing and fetch nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_FINDINGS, _MOST_STACKS, _MOST_THREADS, _OPEN_STACKS = 12, 60, 16, 3


def _prose(sentence: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped(sentence))


def _facts(finding: Finding, by_rank: dict[int, Snapshot]) -> str:
    first, *evidence = finding.evidence or [finding.summary]
    facts = [
        ("culprit", text._culprit(finding, by_rank)),
        ("cause", f"{finding.cause}: {first}"),
        *[("waiting", "; ".join(finding.waiting_in) or rank_list(finding.waiting))] * bool(finding.waiting),
        ("next", finding.next_step),
        *(("evidence", line) for line in evidence[:12]),
    ]
    return (
        "<dl>"
        + "".join(f'<dt>{label}</dt><dd class="{label}">{_prose(told)}</dd>' for label, told in facts)
        + "</dl>"
    )


def _title(report: Report) -> str:
    if report.findings:
        return report.findings[0].summary
    ready = sum(seen.stage == "ready" for seen in report.snapshots)
    if report.state == "ready":
        return f"Ready after {duration(report.elapsed_sec)}"
    return f"{ready:,} of {report.world_size:,} ranks are ready"


def _in_short(times: Timeline) -> Iterator[str]:
    def named(cost: timeline.Cost) -> str:
        return f"in <b>{escaped(cost.name, 200)}</b>" if cost.is_phase else f"<b>{cost.name}</b>"

    behind = timeline.laggard(times)
    if behind is not None:
        rest = f"where the median is {duration(behind.median)}"
        rest = rest if 2 * behind.ranks > len(times.lanes) else "which most ranks were never in"
        yield f"<p><b>Rank {behind.slowest}</b> was slowest: {duration(behind.longest)} {named(behind)}, {rest}.</p>"
    common = (cost for cost in times.costs if not cost.depth and 2 * cost.ranks > len(times.lanes))
    outermost = sorted(common, key=lambda cost: -cost.median)[:3]
    if outermost:
        yield f"<p>A typical rank spent {', '.join(f'{duration(c.median)} {named(c)}' for c in outermost)}.</p>"


def _verdict(report: Report, times: Timeline, by_rank: dict[int, Snapshot]) -> Iterator[str]:
    hosts = len({seen.host for seen in report.snapshots if seen.host})
    about = [
        f"after {duration(report.elapsed_sec)}" * (report.elapsed_sec > 0 and report.state != "ready"),
        f"{report.world_size:,} rank{'s' * (report.world_size != 1)}" * (report.world_size > 0),
        f"{hosts:,} host{'s' * (hosts != 1)}" * (hosts > 0),
        "provisional" * any(each.provisional for each in report.findings),
    ]
    yield f'<header class="{report.state}"><span class="badge">{report.state.upper()}</span>'
    yield f'<span class="dim">{" &middot; ".join(filter(None, about))}</span><h1>{escaped(_title(report))}</h1>'
    yield from [_facts(report.findings[0], by_rank)] if report.findings else _in_short(times)
    yield from (f'<p class="dim">Note: {_prose(note)}</p>' for note in report.notes[:12])
    yield "</header>"
    for each in report.findings[1:_MOST_FINDINGS]:
        yield f'<div class="also {CAUSES[each.cause]}"><h3>Also: {escaped(each.summary)}</h3>'
        yield f"{_facts(each, by_rank)}</div>"
    if left := report.findings[_MOST_FINDINGS:]:
        yield f'<p class="dim">{len(left)} more findings are left out; --json has them all.</p>'


def _roster(report: Report, by_rank: dict[int, Snapshot]) -> str:
    """In place of the timeline, for input that has no times."""
    roles = {rank: "waiting" for each in report.findings for rank in each.waiting}
    roles.update(
        {rank: f"culprit: {each.cause}" for each in reversed(report.findings) for rank in each.culprits}
    )
    parties: dict[tuple[str, tuple[str, ...]], list[Snapshot]] = defaultdict(list)
    for rank, seen in by_rank.items():
        standing = seen.liveness if seen.stage == "starting" else seen.stage
        parties[roles.get(rank, "not seen" if standing == "unseen" else standing), seen.phase].append(seen)
    rows = ""
    ordered = sorted(parties.items(), key=lambda item: (not item[0][0].startswith("culprit"), -len(item[1])))
    for (role, phase), party in ordered[:_MOST_STACKS]:
        hosts = sorted({seen.host for seen in party if seen.host})
        where = ", ".join(hosts[:3]) + f" and {len(hosts) - 3:,} more" * (len(hosts) > 3)
        cells = rank_list(seen.rank for seen in party), role, phase_path(phase), where
        marked = f' class="marked {report.state}"' * role.startswith("culprit")
        rows += f"<tr{marked}>{''.join(f'<td>{escaped(cell)}</td>' for cell in cells)}</tr>"
    return (
        '<section id="ranks"><h2>Ranks</h2><table><tr><th>ranks</th><th>standing</th><th>phase</th><th>hosts</th>'
        f'</tr>{rows}</table><p class="dim">This input has no times, so there is no timeline.</p></section>'
    )


def _frames(frames: Stack, last: str = "") -> str:
    lines = []
    for frame in frames:
        line = escaped(frame_line(frame.file, frame.line, frame.function))
        lines.append(line + f"\n    {escaped(frame.code)}" * bool(frame.code))
    lines += [escaped(last)] * bool(last)
    return "<pre>" + "\n".join([*lines[:-1], *(f"<b>{line}</b>" for line in lines[-1:])]) + "</pre>"


def _innermost(thread: Thread) -> str:
    frame = thread.frames[-1]
    where = f"{frame.function} ({frame.file.replace(chr(92), '/').rpartition('/')[2]}:{frame.line})"
    return f'<code>{escaped(where, 300)}</code> <span class="dim">thread "{escaped(thread.name, 200)}"</span>'


def _party(party: list[Snapshot], thread: Thread, state: str, is_open: bool) -> str:
    seen = party[0]
    about = [f"{len(party):,} ranks"] * (len(party) > 2)
    if seen.phase and all(each.phase == seen.phase for each in party):
        about.append(f"phase {phase_path(seen.phase)}")
    if seen.stacks_age or seen.liveness in ("dead", "unreachable"):
        about.append(
            f"as it was {duration(seen.stacks_age)} earlier" if seen.stacks_age else "when last seen"
        )
    others = [each for each in seen.threads if each is not thread and each.frames]
    others.sort(key=lambda each: is_idle(each.frames))
    inside = "".join(
        f"<details><summary>rank {seen.rank}: {_innermost(each)}{' (idle)' * is_idle(each.frames)}</summary>"
        f"{_frames(each.frames)}</details>"
        for each in others[:_MOST_THREADS]
    )
    status = "".join(f"<pre>status: {escaped(line)}</pre>" for line in seen.status)
    remarks = "".join(f' <span class="dim">&middot; {escaped(each)}</span>' for each in about)
    return (
        f'<details class="{state and "marked "}{state}"{" open" * is_open}>'
        f"<summary><b>{rank_list(each.rank for each in party)}</b> in {_innermost(thread)}{remarks}</summary>"
        f"{_frames(thread.frames)}{status}{inside}</details>"
    )


def _stacks(report: Report, by_rank: dict[int, Snapshot]) -> Iterator[str]:
    focus = {rank: index for each in report.findings for rank, index in each.focus.items()}
    rest = dict(by_rank)
    parties: list[tuple[list[Snapshot], Thread, str]] = []
    for each in report.findings:
        culprits = [rest.pop(rank) for rank in each.culprits if rank in rest]
        if each.cause == "failed" and culprits and (failure := culprits[0].failure) is not None:
            yield (
                f'<details class="marked failed" open><summary><b>{rank_list(each.culprits)}</b> raised</summary>'
                f"{_frames(failure.frames, failure.message)}</details>"
            )
        else:
            parties += [(*pair, CAUSES[each.cause]) for pair in text.merged(culprits, focus)]
    parties = parties[: _MOST_STACKS // 2] + [
        (*pair, "")
        for pair in text.merged(
            [*rest.values(), *(s for p, *_ in parties[_MOST_STACKS // 2 :] for s in p)], focus
        )
    ]
    for at, party in enumerate(parties[:_MOST_STACKS]):
        yield _party(*party, is_open=at < _OPEN_STACKS)
    if left := parties[_MOST_STACKS:]:
        ranks = rank_list(seen.rank for party, *_ in left for seen in party)
        yield f'<p class="dim">{len(left):,} more stacks, of {ranks}, are left out; --stacks prints them all.</p>'


def render(report: Report) -> str:
    times = timeline.of(report)
    by_rank = dict(sorted({seen.rank: seen for seen in reversed(report.snapshots)}.items()))
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>initwatch: {escaped(_title(report), 200)}</title><style>{style}</style></head><body>",
        *_verdict(report, times, by_rank),
    ]
    if times.lanes:
        chart = Chart(report, times)
        parts += ['<section id="timeline"><h2>Phases by rank</h2>', chart.phases(), "</section>"]
        parts += [f'<section id="time"><h2>Where the time went</h2>{chart.costs()}</section>'] * bool(
            times.costs
        )
    else:
        parts.append(_roster(report, by_rank))
    if stacks := [] if report.state == "ready" else list(_stacks(report, by_rank)):
        parts += [
            '<section id="stacks"><h2>Stacks <small class="dim">most recent call last</small></h2>',
            *stacks,
        ]
        parts.append("</section>")
    return "\n".join([*parts, "</body></html>\n"])
