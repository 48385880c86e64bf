"""When the monitor logs, and how much. Pure."""

from __future__ import annotations

from .._model.evidence import Snapshot
from .._model.report import CAUSES, Finding, Report
from .._render import text

_LONG_PHASE_SEC = 30.0


def verdict_of(report: Report) -> tuple[object, ...]:
    """What must differ for the verdict to have changed. Who is slowest changes all the time, and is no news."""
    grave = [
        (each.cause, tuple(each.culprits)) for each in report.findings if CAUSES[each.cause] != "progressing"
    ]
    return report.state, *grave


def _picture(report: Report) -> object:
    """What must differ for a report to be worth giving in full again."""
    by_rank = {seen.rank: seen for seen in report.snapshots}

    def details(finding: Finding) -> object:
        culprits = [by_rank[rank] for rank in finding.culprits[:8] if rank in by_rank]
        moving = CAUSES[finding.cause] == "progressing"
        stacks = [] if moving else [thread.frames for _, thread in text.merged(culprits, finding.focus)]
        return finding.cause, finding.culprits, finding.waiting, [seen.phase for seen in culprits], stacks

    return report.state, [details(finding) for finding in report.findings]


def _is_still_starting(seen: Snapshot) -> bool:
    """It called arm() itself, or is long in a phase. A lazy import in the middle of training is neither."""
    if not seen.automatic:
        return bool(seen.pid) and seen.stage == "starting"
    longest = max((seen.elapsed_sec - span.start for span in seen.spans if span.end is None), default=0.0)
    return bool(seen.phase) and (
        0 < seen.period <= seen.quiet_sec or longest >= max(seen.period, _LONG_PHASE_SEC)
    )


def _matters_after_startup(report: Report) -> bool:
    """For a job that may never say ready: an idle server or a long training run is no news."""
    if report.state == "failed" or any(map(_is_still_starting, report.snapshots)):
        return True
    return any(
        CAUSES[each.cause] == "stalled"
        and (
            each.in_collective
            or (each.culprits and (each.waiting or each.cause not in ("straggler", "network")))
        )
        for each in report.findings
    )


class Announcer:
    def __init__(self, period: float, *, may_never_be_ready: bool = False) -> None:
        self._period = period
        self._may_never_be_ready = may_never_be_ready
        self.due = period or float("inf")  # In elapsed seconds.
        self._verdict: tuple[object, ...] | None = None  # As last logged.
        self._picture: object = None

    def _is_about_to_stall(self, report: Report) -> bool:
        """Ranks arm a moment after the monitor, so a wedged one lapses a moment after its first period.

        To say "wait" just before that would put the wrong answer first.
        """
        delay = min(self._period / 2, self._period / 10 + 1)
        return (
            report.state == "progressing"
            and report.elapsed_sec < self.due + delay
            and any(each.culprits and each.idle_sec >= self._period - delay for each in report.findings)
        )

    def consider(self, report: Report) -> str | None:
        """The record to log now, if any."""
        verdict, logged = verdict_of(report), self._verdict
        cleared = logged is not None and logged[0] == "stalled" and report.state in ("progressing", "ready")
        news = "The stall has cleared." if cleared else ""
        if report.state == "ready":
            self._verdict, self.due = None, float("inf")
            return None if logged is None else text.headline(report, news)
        periodic = (
            report.elapsed_sec >= self.due
            and report.state != "failed"
            and not self._is_about_to_stall(report)
        )
        if periodic:
            self.due = (report.elapsed_sec // self._period + 1) * self._period
        if self._may_never_be_ready and not _matters_after_startup(report):
            self._verdict = self._picture = None
            return (
                "initwatch: the stall has cleared." if logged is not None and logged[0] == "stalled" else None
            )
        grave = report.state == "failed" or (self._period and (report.state == "stalled" or cleared))
        if not periodic and not (grave and verdict != logged):
            return None
        if self._period and self.due - report.elapsed_sec < self._period / 4:
            self.due += self._period  # It has only just been said.
        picture = _picture(report)
        unchanged, self._verdict, self._picture = picture == self._picture, verdict, picture
        return text.headline(report) if unchanged else text.render(report, news=news)
