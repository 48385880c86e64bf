"""Follows the worlds of one monitor, and feeds the outputs that were asked for."""

from __future__ import annotations

from ..._base.safe_log import SafeLog
from ..._model.report import Report
from ..._monitor.world import World
from ..overview import severity
from .hook import StallHook
from .termination_log import TerminationLog


def _trouble(report: Report) -> object:
    """A key that differs for a new stall or failure. None if there is neither."""
    if report.state not in ("stalled", "failed"):
        return None
    first = report.findings[0]
    return "failed" if report.state == "failed" else (first.cause, first.culprits, first.processes)


class Outputs:
    def __init__(self, on_stall: str, termination_log: str, log: SafeLog) -> None:
        self._log = log
        self._hook = StallHook(on_stall, log) if on_stall else None
        self._termination_log = TerminationLog(termination_log, log) if termination_log else None
        # The current worlds, each with the trouble that it was last in. It is replaced, never changed.
        self._worlds: dict[World, object] = {}

    @property
    def is_watching(self) -> bool:
        current = [world for world in self._worlds if not world.superseded]
        return not current or any(world.is_watched for world in current)

    def reports(self) -> list[Report]:
        """The gravest first. Any thread may call it."""
        reports = [world.report for world in self._worlds if not world.superseded]
        return sorted(
            reports, key=lambda report: (report.state not in ("stalled", "failed"), severity(report))
        )

    def take(self, world: World) -> None:
        """Called under the monitor's lock."""
        report, known = world.report, self._worlds.get(world)
        # A failure's cause may still change until its world is over.
        is_open = (report.state == "failed" and not world.over) or world.is_repeated
        trouble = known if is_open else _trouble(report)
        if world not in self._worlds or trouble != known:
            self._worlds = {each: its for each, its in self._worlds.items() if not each.superseded} | {
                world: trouble
            }
        if self._hook is not None and trouble not in (None, known):
            self._hook.run(report)
        if self._termination_log is not None and (reports := self.reports()):
            self._termination_log.keep(reports[0])

    def close(self) -> None:
        for each in (self._termination_log, self._hook):
            if each is not None:
                each.close()
        self._log.flush(1.0)
