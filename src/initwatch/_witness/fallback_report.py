"""What the witness says itself: its one-rank finding, and the report of a rank that cannot speak."""

from __future__ import annotations

from msgspec import structs

from .._base.background import BackgroundQueue
from .._base.formatting import clean, seconds, stall_line
from .._base.streams import write_stderr
from .._diagnosis.verdict import diagnose
from .._model.evidence import Snapshot
from .._render import text
from . import last_word


def own_finding(seen: Snapshot) -> list[str]:
    """What this rank alone shows, as it will stand when the deadline lapses: a headline, then details."""
    seen = structs.replace(
        seen, looked_sec=max(seen.looked_sec, seen.period), quiet_sec=max(seen.quiet_sec, seen.period)
    )
    findings = diagnose([seen], None, alone=True)
    return text.own_finding(findings[0], seen) if findings else []


class FallbackReport:
    def __init__(self, first_line_only: bool) -> None:
        self._first_line_only = first_line_only
        self._errands = BackgroundQueue("stderr", lambda _: None)  # stderr may be a full pipe.
        self._spoken_at = -float("inf")
        self._stacks: list[str] = []

    def say(self, line: str) -> None:
        self._errands.add(lambda: write_stderr(line))

    def speak_for(self, seen: Snapshot, now: float, finding: list[str]) -> bool:
        """Once a period while the rank is frozen or stopped past its deadline. True if it spoke."""
        if seen.liveness not in ("frozen", "stopped") or not 0 < seen.period <= seen.quiet_sec:
            self._stacks = []
            return False
        if now - self._spoken_at < seen.period:
            return False
        state = "is stopped" if seen.liveness == "stopped" else "holds the GIL"
        first = stall_line(seen.rank, seen.host, seen.pid, seen.elapsed_sec, seen.phase, seen.quiet_sec)
        first += f". {finding[0]}" if finding else f". It {state}, so its witness reports for it"
        stacks = text.all_threads(seen)
        missing = [] if finding else [f"  missing  {what}" for what in seen.missing]
        in_full = stacks != self._stacks or not self._stacks
        rest = [*finding[1:], *missing, *stacks] if in_full and not self._first_line_only else []
        self._spoken_at, self._stacks = now, stacks or [""]
        self.say("\n".join([first, *rest]))
        return True

    def announce_death(self, seen: Snapshot) -> None:
        """For a rank that has no monitor."""
        summary = diagnose([seen], None, alone=True)[0].summary
        self.say(
            f"initwatch: {summary} ({clean(seen.host)}, pid {seen.pid}, {seconds(seen.elapsed_sec)} after arming)"
        )

    def have_the_last_word(self, seen: Snapshot, report_dir: str) -> None:
        report = last_word.report_of(seen)
        self.say(text.render(report))
        if report_dir:
            self._errands.add(lambda: last_word.amend_folder(report_dir, report))

    def flush(self, timeout: float) -> None:
        self._errands.flush(timeout)
