"""A report as text for a log: a headline with the answer, labelled fields (who, why, what to do), then stacks.

`render` joins the three parts. A view that arranges them differently calls them one by one.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._base.formatting import clean, frame_line, phase_path, rank_list, seconds
from .._model.evidence import Failure, NativeFrame, Snapshot, Stack, Thread
from .._model.report import CAUSES, Finding, Report
from .._waits.from_native import most_telling
from .._waits.rules import is_idle
from .overview import Overview, apparent_state, finding_state

Field = tuple[str, str]  # A label and its text, not yet escaped.

_DETAILED_FINDINGS = 3
_MOST_EVIDENCE = 7
_OTHER_STACKS, _OTHER_FRAMES = 3, 4  # For ranks that are not culprits.
_MOST_THREADS = 12
# Frames of the import system and of thread startup, which tell the reader nothing.
_MACHINERY = re.compile(r"^<frozen (importlib|runpy)|threading\.py _bootstrap")


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def labelled(fields: Iterable[Field]) -> list[str]:
    return [f"  {label:<8} {clean(text)}" for label, text in fields]


def with_world(line: str, world: str) -> str:
    """Ends a record's first line with the world that it is about, such as `[world 2, attempt 3]`."""
    return f"{line} [{world}]" if world else line


def is_idle_job(report: Report) -> bool:
    return bool(report.findings) and report.findings[0].cause == "idle"


def headline(report: Report, news: str = "", *, world: str = "", with_time: bool = True) -> str:
    """`news` is a sentence on what has changed since the last record."""
    if is_idle_job(report):  # It is past its startup.
        return with_world(
            clean(" ".join(filter(None, ("initwatch:", news, f"IDLE: {report.findings[0].summary}")))), world
        )
    outcome = "completed" if report.state == "ready" else "has not completed"
    timing = f"initialization {outcome} after {seconds(report.elapsed_sec)}." if with_time else ""
    verdict = "" if report.state == "ready" else clean(_verdict(report))
    return with_world(" ".join(filter(None, ("initwatch:", timing, news, verdict))), world)


def _is_timeout(later: Finding) -> bool:
    """After the finding that says whom they waited for, a failure with no culprit is that of those who timed out."""
    return later.cause == "failed" and not (later.culprits or later.processes)


def _verdict(report: Report) -> str:
    state = apparent_state(report).upper()
    if not report.findings:
        ready = sum(snapshot.stage == "ready" for snapshot in report.snapshots)
        return " ".join(report.notes) or f"{state}: {ready} of {report.world_size} ranks are ready"
    first, *others = report.findings
    parts = [f"{state}{' (provisional)' if first.provisional else ''}: {first.summary}"]
    for other in others[:3]:
        whom = (
            rank_list(other.culprits)
            if other.culprits
            else ", ".join(each.role for each in other.processes[:1])
        )
        parts.append(
            other.summary if _is_timeout(other) else f"also {other.cause}" + (f", {whom}" if whom else "")
        )
    if len(others) > 3:
        parts.append(f"and {len(others) - 3} more")
    return "; ".join(parts)


def _process(finding: Finding, overview: Overview) -> str:
    first, *rest = finding.processes
    host = f"{first.host}, " if first.host else ""
    text = f"{first.role} ({host}pid {first.pid})" + (f" and {len(rest)} more" if rest else "")
    if first.rank is None and (snapshot := overview.processes.get(first)) and snapshot.phase:
        text += f", phase {phase_path(snapshot.phase)}"
    if first.rank is None and finding.idle_sec and finding_state(finding, overview.report) == "stalled":
        text += f", no progress for {seconds(finding.idle_sec)}"
    return text


def _culprit(finding: Finding, overview: Overview) -> str:
    if not finding.culprits:
        return _process(finding, overview) if finding.processes else "none can be named"
    known = filter(None, map(overview.by_rank.get, finding.culprits))
    culprits = [snapshot for snapshot in known if snapshot.liveness != "unseen"]
    where = list(dict.fromkeys(snapshot.host for snapshot in culprits if snapshot.host))
    if len(where) > 3:
        where[3:] = [f"{len(where) - 3} more hosts"]
    if len(finding.culprits) == 1 and culprits and culprits[0].pid:
        where.append(f"pid {culprits[0].pid}")
    text = rank_list(finding.culprits) + (f" ({', '.join(where)})" if where else "")
    if len(phases := {snapshot.phase for snapshot in culprits}) == 1 and (phase := phases.pop()):
        text += f", phase {phase_path(phase)}"
    is_observed = culprits and culprits[0].liveness != "unreachable"
    if is_observed and finding.idle_sec and finding_state(finding, overview.report) == "stalled":
        text += f", no progress for {seconds(finding.idle_sec)}"
    return text


def _cause(finding: Finding) -> Field:
    return "cause", f"{finding.cause}: {(finding.evidence or [finding.summary])[0]}"


def _advice(finding: Finding, most_evidence: int) -> list[Field]:
    """The next step, and the evidence after the first line, which `_cause` shows."""
    evidence = [("evidence", line) for line in finding.evidence[1 : 1 + most_evidence]]
    return [("next", finding.next_step), *evidence]


def finding_fields(finding: Finding, overview: Overview, most_evidence: int = _MOST_EVIDENCE) -> list[Field]:
    found = [] if finding.cause == "idle" else [("culprit", _culprit(finding, overview))]
    if finding.culprits and finding.processes:
        found.append(("process", _process(finding, overview)))
    found.append(_cause(finding))
    if finding.waiting or finding.waiting_in:
        found.append(("waiting", "; ".join(finding.waiting_in) or rank_list(finding.waiting)))
    return found + _advice(finding, most_evidence)


def fields(overview: Overview, most_findings: int | None) -> Iterator[Field]:
    report = overview.report
    for at, finding in enumerate(report.findings[:most_findings]):
        if at:
            yield "also", finding.summary
        own = finding_fields(finding, overview)
        yield from own[1:2] if at and _is_timeout(finding) else own
    ready = [snapshot.rank for snapshot in report.snapshots if snapshot.stage == "ready"]
    if ready and report.state != "ready":
        yield "ready", rank_list(ready)
    if report.findings or report.state == "ready":  # Otherwise the notes are the headline.
        yield from (("note", note) for note in report.notes)


class StackGroup(NamedTuple):
    """Ranks whose most relevant thread has the same stack. `thread` is that of the first of them."""

    snapshots: list[Snapshot]
    thread: Thread

    @property
    def ranks(self) -> list[int]:
        return [snapshot.rank for snapshot in self.snapshots]

    @property
    def other_threads(self) -> list[Thread]:
        return [other for other in self.snapshots[0].threads if other is not self.thread and other.frames]


def group_by_stack(snapshots: Iterable[Snapshot], focus: dict[int, int]) -> list[StackGroup]:
    """The largest group first. `focus` is as in a finding."""
    groups: dict[Stack, StackGroup] = {}
    for snapshot in snapshots:
        index = focus.get(snapshot.rank, 0)
        if index < len(snapshot.threads) and (thread := snapshot.threads[index]).frames:
            groups.setdefault(thread.frames, StackGroup([], thread)).snapshots.append(snapshot)
    return sorted(groups.values(), key=lambda group: -len(group.snapshots))


def _frame_lines(frames: Stack, most: int | None = None) -> Iterator[str]:
    """The innermost `most` frames, or else all of them with their source lines."""
    telling = [frame for frame in frames if not _MACHINERY.search(f"{frame.file} {frame.function}")] or frames
    shown = telling if most is None else telling[-most:]
    if len(shown) < len(telling):
        yield f"    ... {len(telling) - len(shown)} outer frames"
    for frame in shown:
        yield f"    {frame_line(frame.file, frame.line, frame.function)}"
        if frame.code and most is None:
            yield f"      {clean(frame.code)}"


def native_line(frame: NativeFrame) -> str:
    return clean(f"Native {frame.function or 'code'}, in {frame.library}")


def _thread_lines(
    thread: Thread, snapshot: Snapshot, ranks: Sequence[int], most: int | None = None
) -> list[str]:
    age = f", as it was {seconds(snapshot.stacks_age)} ago" if snapshot.stacks_age else ""
    if snapshot.liveness in ("dead", "unreachable"):
        age = ", when last seen"
    who = f"{rank_list(ranks)}, thread" if ranks else "Thread"
    if snapshot.role:
        who = f"{clean(snapshot.role, 80)} (pid {snapshot.pid}), thread"
    title = f'  {who} "{clean(thread.name)}"{age} (most recent call last):'
    native = thread.native if most is None else most_telling(thread.native)
    return [title, *_frame_lines(thread.frames, most), *(f"    {native_line(frame)}" for frame in native)]


def all_threads(snapshot: Snapshot) -> list[str]:
    """For a rank's own report, whose first line has already named the rank."""
    threads = (thread for thread in snapshot.threads if thread.frames)
    return [line for thread in threads for line in _thread_lines(thread, snapshot, ())]


def _group_lines(group: StackGroup, most_frames: int | None = None) -> list[str]:
    """With no limit on frames, the first rank's other threads and its status follow."""
    first = group.snapshots[0]
    lines = _thread_lines(group.thread, first, group.ranks, most_frames)
    if most_frames is not None:
        return lines
    busy = [other for other in group.other_threads if not is_idle(other.frames)][:_MOST_THREADS]
    for other in busy:
        lines += _thread_lines(other, first, [first.rank])
    if hidden := len(group.other_threads) - len(busy):
        name = f"pid {first.pid}" if first.role else f"rank {first.rank}"
        lines.append(f"  {name} has {hidden} more {plural('thread', hidden)}, idle or not shown")
    return lines + _status(first)


def _status(snapshot: Snapshot) -> list[str]:
    return labelled(("status", line) for line in snapshot.status)


def _traceback(who: str, failure: Failure | None) -> list[str]:
    if failure is None:
        return []
    title = f"  {who}, Traceback (most recent call last):"
    return [title, *_frame_lines(failure.frames), f"    {clean(failure.message)}"]


def _process_stacks(finding: Finding, overview: Overview, every_stack: bool) -> list[str]:
    """Of the processes at fault that are not ranks."""
    if (
        finding.cause == "failed"
        and finding.processes
        and (first := overview.processes.get(finding.processes[0]))
    ):
        return _traceback(f"{clean(first.role, 80)} (pid {first.pid})", first.failure)
    groups: dict[Stack, StackGroup] = {}
    for name, index in zip(finding.processes, finding.process_focus, strict=False):
        if (snapshot := overview.processes.get(name)) and 0 <= index < len(snapshot.threads):
            groups.setdefault(snapshot.threads[index].frames, StackGroup([snapshot], snapshot.threads[index]))
    is_brief = not every_stack and finding_state(finding, overview.report) == "progressing"
    shown = [group for group in groups.values() if group.thread.frames][: None if every_stack else 1]
    return [line for group in shown for line in _group_lines(group, _OTHER_FRAMES if is_brief else None)]


def _culprit_stacks(finding: Finding, overview: Overview, every_stack: bool) -> tuple[list[str], list[int]]:
    """The lines, and the ranks that they account for."""
    culprits = list(filter(None, map(overview.by_rank.get, finding.culprits)))
    lines: list[str] = []
    if finding.cause == "failed" and culprits:
        return _traceback(f"rank {culprits[0].rank}", culprits[0].failure), finding.culprits
    groups = group_by_stack(culprits, overview.focus)
    if not every_stack:
        del groups[4 if finding.cause == "deadlock" else 1 :]
    for group in groups:
        if every_stack or finding_state(finding, overview.report) != "progressing":
            lines += _group_lines(group)
        else:
            lines += _group_lines(group, _OTHER_FRAMES) + _status(group.snapshots[0])
    return lines, [rank for group in groups for rank in group.ranks]


def stack_lines(
    overview: Overview, every_stack: bool = False, hint: str = "see `initwatch status --stacks`"
) -> list[str]:
    """The culprits' stacks in full, then the commonest others in short. `hint` says how to get the rest."""
    if overview.report.state == "ready" or (is_idle_job(overview.report) and not every_stack):
        return []
    lines: list[str] = []
    shown: set[int] = set()
    for finding in overview.report.findings[: most_findings(every_stack)]:
        if of_processes := _process_stacks(finding, overview, every_stack):
            lines += of_processes  # A helper's rank only waits for it, and is shown with the rest.
            continue
        more, ranks = _culprit_stacks(finding, overview, every_stack)
        lines += more
        shown.update(ranks)
    others = (
        snapshot
        for rank, snapshot in overview.by_rank.items()
        if rank not in shown and (snapshot.stage != "ready" or rank in overview.waiting)
    )
    groups = group_by_stack(others, overview.focus)
    if every_stack:
        return lines + [line for group in groups for line in _group_lines(group)]
    for at, group in enumerate(groups[:_OTHER_STACKS]):
        # With no culprit's stack to read, the commonest one is given more room.
        lines += _group_lines(group, _OTHER_FRAMES if shown or at else 12)
    if left := groups[_OTHER_STACKS:]:
        left_out = rank_list(rank for group in left for rank in group.ranks)
        lines.append(f"  {left_out}: {len(left)} other stacks; {hint}")
    return lines


def most_findings(every_stack: bool) -> int | None:
    return None if every_stack else _DETAILED_FINDINGS


def render(
    report: Report, *, news: str = "", world: str = "", stacks: bool = True, every_stack: bool = False
) -> str:
    overview = Overview(report)
    lines = [headline(report, news, world=world), *labelled(fields(overview, most_findings(every_stack)))]
    return "\n".join(lines + stack_lines(overview, every_stack) if stacks else lines)


def own_finding(finding: Finding, snapshot: Snapshot) -> list[str]:
    """For a rank's own report: the end of its first line, then the fields that need no other rank."""
    state = "WAITING" if finding.cause == "unknown" else CAUSES[finding.cause].upper()
    details = labelled([_cause(finding), *_advice(finding, _MOST_EVIDENCE)])
    return [clean(f"{state}: {finding.summary}"), *details]
