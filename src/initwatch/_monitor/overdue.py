"""The stall that is logged before the period has passed. Pure.

NCCL's timeout, an engine's and a startup probe's are as long as our default period, or shorter. So a verdict that
waited for the period would come after the job had been ended.
"""

from __future__ import annotations

from collections.abc import Callable

from .._base.settings import OVERDUE_SEC
from .._model.report import CAUSES, Finding, Report

# With nobody waiting, any of these may be a healthy job that has nothing to do.
_NEED_A_WAITER = ("straggler", "network", "never_started", "unreachable", "unknown")


def _is_waited_for(finding: Finding) -> bool:
    if finding.cause not in _NEED_A_WAITER:
        return True
    # Ranks that all stand still in some wait that is not known wait for nobody in particular.
    is_awaited_otherwise = (
        bool(finding.waiting_in) and not finding.in_collective and finding.cause != "unknown"
    )
    return finding.is_overdue or is_awaited_otherwise


def findings(report: Report, period: float, diagnose: Callable[[float], list[Finding]]) -> list[Finding]:
    """The provisional findings, if they are worth a record. `diagnose` takes the time that counts as a stall."""
    everyone = (*report.snapshots, *report.processes)
    if period <= OVERDUE_SEC or all(max(each.looked_sec, each.silent_sec) < OVERDUE_SEC for each in everyone):
        return []
    found = diagnose(OVERDUE_SEC)
    if not found or CAUSES[found[0].cause] != "stalled" or not _is_waited_for(found[0]):
        return []
    # A phase with a longer period of its own is one that the job expects to be long.
    culprits = set(found[0].culprits)
    return [] if any(each.period > period and each.rank in culprits for each in report.snapshots) else found
