"""A report as text for a log. The first line is the answer, and the next four say who, why and what to do."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from .._base.formatting import clean, frame_line, phase_path, rank_list, seconds
from .._model.evidence import Snapshot, Stack, Thread
from .._model.report import CAUSES, Finding, Report
from .._waits.rules import is_idle

_DETAILED_FINDINGS = 3
_MOST_EVIDENCE = 7
_OTHER_STACKS, _OTHER_FRAMES = 3, 4
_MOST_THREADS = 12
_MACHINERY = re.compile(r"^<frozen (importlib|runpy)|threading\.py _bootstrap")  # Frames that say nothing.


def _labelled(label: str, text: str) -> str:
    return f"  {label:<8} {clean(text)}"


def headline(report: Report, news: str = "") -> str:
    elapsed = seconds(report.elapsed_sec)
    if report.state == "ready":
        return f"initwatch: initialization completed after {elapsed}.{news and ' '}{news}"
    first = f"initwatch: initialization has not completed after {elapsed}. {news}{news and ' '}"
    if not report.findings:
        ready = sum(seen.stage == "ready" for seen in report.snapshots)
        return first + clean(
            " ".join(report.notes)
            or f"{report.state.upper()}: {ready} of {report.world_size} ranks are ready"
        )
    gravest, others = report.findings[0], report.findings[1:]
    state = CAUSES[gravest.cause].upper() + (" (provisional)" if gravest.provisional else "")
    also = "".join(f"; also {each.cause}{_of(each)}" for each in others[:3])
    also += f"; and {len(others) - 3} more" if len(others) > 3 else ""
    return first + clean(f"{state}: {gravest.summary}{also}")


def _of(finding: Finding) -> str:
    return f", {rank_list(finding.culprits)}" if finding.culprits else ""


def _culprit(finding: Finding, by_rank: dict[int, Snapshot]) -> str:
    if not finding.culprits:
        return "none can be named"
    culprits = [
        by_rank[rank] for rank in finding.culprits if rank in by_rank and by_rank[rank].liveness != "unseen"
    ]
    text = rank_list(finding.culprits)
    if len(finding.culprits) == 1 and culprits:
        about = [culprits[0].host, f"pid {culprits[0].pid}" if culprits[0].pid else ""]
    else:
        hosts = list(dict.fromkeys(seen.host for seen in culprits if seen.host))
        about = hosts[:3] + [f"{len(hosts) - 3} more hosts"] * (len(hosts) > 3)
    text += f" ({', '.join(filter(None, about))})" if any(about) else ""
    if len(phases := {seen.phase for seen in culprits}) == 1 and (phase := phases.pop()):
        text += f", phase {phase_path(phase)}"
    if (
        CAUSES[finding.cause] == "stalled"
        and finding.idle_sec
        and culprits
        and culprits[0].liveness != "unreachable"
    ):
        text += f", no progress for {seconds(finding.idle_sec)}"
    return text


def _details(finding: Finding, by_rank: dict[int, Snapshot]) -> list[str]:
    lines = [
        _labelled("culprit", _culprit(finding, by_rank)),
        _labelled("cause", f"{finding.cause}: {(finding.evidence or [finding.summary])[0]}"),
    ]
    if finding.waiting:
        lines.append(_labelled("waiting", "; ".join(finding.waiting_in) or rank_list(finding.waiting)))
    lines.append(_labelled("next", finding.next_step))
    return lines + [_labelled("evidence", line) for line in finding.evidence[1 : 1 + _MOST_EVIDENCE]]


def stack_lines(frames: Stack, most: int | None = None) -> list[str]:
    frames = (
        tuple(frame for frame in frames if not _MACHINERY.search(f"{frame.file} {frame.function}")) or frames
    )
    shown = frames if most is None else frames[-most:]
    lines = [f"    ... {len(frames) - len(shown)} outer frames"] * (len(shown) < len(frames))
    for frame in shown:
        lines.append(f"    {frame_line(frame.file, frame.line, frame.function)}")
        if frame.code and most is None:
            lines.append(f"      {clean(frame.code)}")
    return lines


def _thread_title(thread: Thread, seen: Snapshot, ranks: str = "") -> str:
    age = f", as it was {seconds(seen.stacks_age)} ago" if seen.stacks_age else ""
    age = ", when last seen" if seen.liveness in ("dead", "unreachable") else age
    who = f"{ranks}, thread" if ranks else "Thread"
    return f'  {who} "{clean(thread.name)}"{age} (most recent call last):'


def all_threads(seen: Snapshot) -> list[str]:
    shown = [thread for thread in seen.threads if thread.frames]
    return [line for thread in shown for line in (_thread_title(thread, seen), *stack_lines(thread.frames))]


def _focus(seen: Snapshot, focus: dict[int, int]) -> Thread | None:
    index = focus.get(seen.rank, 0)
    return seen.threads[index] if index < len(seen.threads) and seen.threads[index].frames else None


def merged(snapshots: Sequence[Snapshot], focus: dict[int, int]) -> list[tuple[list[Snapshot], Thread]]:
    """Ranks whose telling thread has the same stack, the largest party first."""
    parties: dict[Stack, list[Snapshot]] = defaultdict(list)
    threads: dict[Stack, Thread] = {}
    for seen in snapshots:
        if (thread := _focus(seen, focus)) is not None:
            party = parties[thread.frames]
            if not party:
                threads[thread.frames] = thread
            party.append(seen)
    return sorted(
        ((party, threads[frames]) for frames, party in parties.items()), key=lambda pair: -len(pair[0])
    )


def _in_full(party: list[Snapshot], thread: Thread) -> list[str]:
    seen = party[0]
    lines = [_thread_title(thread, seen, rank_list(each.rank for each in party)), *stack_lines(thread.frames)]
    others = [each for each in seen.threads if each is not thread and each.frames]
    busy = [each for each in others if not is_idle(each.frames)][:_MOST_THREADS]
    for other in busy:
        lines += [_thread_title(other, seen, f"rank {seen.rank}"), *stack_lines(other.frames)]
    if folded := len(others) - len(busy):
        lines.append(f"  rank {seen.rank} has {folded} more thread{'s' * (folded > 1)}, idle or not shown")
    return lines + [_labelled("status", line) for line in seen.status]


def _in_short(party: list[Snapshot], thread: Thread, most: int = _OTHER_FRAMES) -> list[str]:
    title = _thread_title(thread, party[0], rank_list(each.rank for each in party))
    return [title, *stack_lines(thread.frames, most)]


def _traceback(seen: Snapshot) -> list[str]:
    if seen.failure is None:
        return []
    title = f"  rank {seen.rank}, Traceback (most recent call last):"
    return [title, *stack_lines(seen.failure.frames), f"    {clean(seen.failure.message)}"]


def _stacks(report: Report, by_rank: dict[int, Snapshot], every_stack: bool) -> list[str]:
    focus = {rank: index for each in report.findings for rank, index in each.focus.items()}
    lines: list[str] = []
    shown: set[int] = set()
    for finding in report.findings if every_stack else report.findings[:_DETAILED_FINDINGS]:
        culprits = [by_rank[rank] for rank in finding.culprits if rank in by_rank]
        if finding.cause == "failed" and culprits:
            lines += _traceback(culprits[0])
            shown.update(finding.culprits)
            continue
        most = None if every_stack else 4 if finding.cause == "deadlock" else 1
        for party, thread in merged(culprits, focus)[:most]:
            if CAUSES[finding.cause] == "progressing" and not every_stack:
                lines += _in_short(party, thread) + [_labelled("status", line) for line in party[0].status]
            else:
                lines += _in_full(party, thread)
            shown.update(seen.rank for seen in party)
    waiting = {rank for each in report.findings for rank in each.waiting}
    rest = [
        seen
        for seen in by_rank.values()
        if seen.rank not in shown and (seen.stage != "ready" or seen.rank in waiting)
    ]
    parties = merged(rest, focus)
    for at, (party, thread) in enumerate(parties if every_stack else parties[:_OTHER_STACKS]):
        if every_stack:
            lines += _in_full(party, thread)
        else:
            lines += _in_short(party, thread, 12 if not shown and not at else _OTHER_FRAMES)
    if len(parties) > _OTHER_STACKS and not every_stack:
        others = rank_list(seen.rank for party, _ in parties[_OTHER_STACKS:] for seen in party)
        lines.append(
            f"  {others}: {len(parties) - _OTHER_STACKS} other stacks; see `initwatch status --stacks`"
        )
    return lines


def render(report: Report, *, news: str = "", stacks: bool = True, every_stack: bool = False) -> str:
    by_rank = {seen.rank: seen for seen in reversed(report.snapshots)}
    lines = [headline(report, news)]
    for at, finding in enumerate(report.findings if every_stack else report.findings[:_DETAILED_FINDINGS]):
        lines += [_labelled("also", finding.summary)] * bool(at) + _details(finding, by_rank)
    if report.state != "ready" and (
        ready := [seen.rank for seen in report.snapshots if seen.stage == "ready"]
    ):
        lines.append(_labelled("ready", rank_list(ready)))
    lines += [_labelled("note", note) for note in report.notes if report.findings or report.state == "ready"]
    if stacks and report.state != "ready":
        lines += _stacks(report, by_rank, every_stack)
    return "\n".join(lines)


def own_finding(finding: Finding, seen: Snapshot) -> list[str]:
    """For a rank's own report: the end of its first line, and the lines that follow."""
    state = "WAITING" if finding.cause == "unknown" else CAUSES[finding.cause].upper()
    details = [
        line
        for line in _details(finding, {seen.rank: seen})
        if not line.startswith(("  culprit", "  waiting"))
    ]
    return [clean(f"{state}: {finding.summary}"), *details]
