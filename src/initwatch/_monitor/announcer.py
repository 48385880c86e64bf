"""When the monitor logs, and how much. Pure.

A record is logged once a period, and at once when the job fails, stalls or recovers. A report that says
nothing new is cut to its first line. Readiness is logged only if something was logged before it.
"""

from __future__ import annotations

from .._model.evidence import Snapshot
from .._model.report import Report
from .._render import text
from .._render.overview import finding_state

_LONG_PHASE_SEC = 30.0


def verdict_of(report: Report) -> tuple[object, ...]:
    """A key that differs when the verdict has changed. It leaves out who is slowest, which changes all the time."""
    findings = (finding for finding in report.findings if finding_state(finding, report) != "progressing")
    return report.state, *(
        (each.cause, *each.culprits, *each.processes, each.quotes_ras) for each in findings
    )


def _content(report: Report) -> object:
    """A key that differs when a report is worth logging in full again."""
    by_rank = {snapshot.rank: snapshot for snapshot in report.snapshots}
    key: list[object] = [report.state]
    for finding in report.findings:
        culprits = [by_rank[rank] for rank in finding.culprits[:8] if rank in by_rank]
        key += (
            finding.cause,
            finding.culprits,
            finding.processes,
            finding.waiting,
            finding.quotes_ras,
            [culprit.phase for culprit in culprits],
        )
        if finding_state(finding, report) != "progressing":  # The stack of a working rank always changes.
            key += (group.thread.frames for group in text.group_by_stack(culprits, finding.focus))
    return key


def _is_still_starting(snapshot: Snapshot) -> bool:
    """Whether the rank is surely still in its startup.

    One that a hook armed never says ready, so it counts only when it has been in a phase for long. A short
    phase may be a lazy import in the middle of training.
    """
    if not snapshot.automatic:
        return bool(snapshot.pid) and snapshot.stage == "starting"
    longest = max(
        (snapshot.elapsed_sec - span.start for span in snapshot.spans if span.end is None), default=0.0
    )
    return bool(snapshot.phase) and (
        0 < snapshot.period <= snapshot.quiet_sec or longest >= max(snapshot.period, _LONG_PHASE_SEC)
    )


def _matters_after_startup(report: Report) -> bool:
    """Whether to log for a job that may never say ready. An idle server or a long training run is normal."""
    if report.state == "failed" or any(map(_is_still_starting, report.snapshots)):
        return True
    have_left = any(snapshot.exit is not None for snapshot in report.snapshots)
    for finding in report.findings:
        if finding.cause == "busy" and finding.is_overdue:  # It may be an endless loop.
            return True
        # An idle server looks like a straggler or a network wait, but no other rank waits for it or has finished.
        could_be_idle = finding.cause in ("straggler", "network") and not (finding.waiting or have_left)
        is_real = finding.in_collective or finding.processes or (finding.culprits and not could_be_idle)
        if is_real and finding_state(finding, report) == "stalled":
            return True
    return False


class Announcer:
    def __init__(self, period: float, *, may_never_be_ready: bool = False) -> None:
        self._period = period
        self._may_never_be_ready = may_never_be_ready
        self.due = period or float("inf")  # The elapsed time at which the next periodic record is due.
        self._verdict: tuple[object, ...] | None = None  # As last logged.
        self._content: object = None

    def _is_about_to_stall(self, report: Report) -> bool:
        """Whether to hold the periodic record back for a moment.

        Ranks arm just after the monitor, so a stuck one passes its period just after the monitor does. A
        record at that time would say PROGRESSING, only to be followed by STALLED.
        """
        delay = min(self._period / 2, self._period / 10 + 1)
        return (
            report.state == "progressing"
            and report.elapsed_sec < self.due + delay
            and any(
                (finding.culprits or finding.processes) and finding.idle_sec >= self._period - delay
                for finding in report.findings
            )
        )

    def consider(self, report: Report, world: str = "") -> str | None:
        """The record to log now, if any. `world` names the world, where a job has several."""
        verdict, logged = verdict_of(report), self._verdict
        was_stalled = logged is not None and logged[0] == "stalled"
        cleared = was_stalled and report.state in ("progressing", "ready")
        news = "The stall has cleared." if cleared else ""
        if report.state == "ready":
            self._verdict, self.due = None, float("inf")
            return None if logged is None else text.headline(report, news, world=world)
        is_due = report.elapsed_sec >= self.due and report.state != "failed"
        periodic = is_due and not self._is_about_to_stall(report)
        if periodic:
            self.due = (report.elapsed_sec // self._period + 1) * self._period
        if self._may_never_be_ready and not _matters_after_startup(report):
            self._verdict = self._content = None
            return text.with_world("initwatch: the stall has cleared.", world) if was_stalled else None
        urgent = report.state == "failed" or (self._period and (report.state == "stalled" or cleared))
        if not periodic and not (urgent and verdict != logged):
            return None
        if self._period and self.due - report.elapsed_sec < self._period / 4:
            self.due += self._period  # Skip a periodic record that would closely follow this one.
        content = _content(report)
        unchanged, self._verdict, self._content = content == self._content, verdict, content
        if unchanged:
            return text.headline(report, world=world)
        return text.render(report, news=news, world=world)
