"""The record that a server's startup has completed."""

from __future__ import annotations

from collections.abc import Sequence

from .._model.report import Report
from .cold_start import cold_start
from .text import headline

_LONG_START_SEC = 30.0


def _has_steps(report: Report) -> bool:
    """Whether a process that is not a rank has named a step, as an engine's do."""
    spans = (span for process in report.processes for span in process.spans)
    return any(not span.name.startswith("import ") for span in spans)


def _end_of_work(report: Report) -> float:
    """When its ranks left their last phase, in seconds from now."""
    ends = (each.armed_sec + (span.end or span.start) for each in report.snapshots for span in each.spans)
    return max(ends, default=0.0) - report.elapsed_sec


def completion(reports: Sequence[Report], *, has_logged: bool, was_stalled: bool) -> str:
    """One line for all of its worlds, with the critical path. Empty for a short, plain and silent start."""
    last = max(reports, key=_end_of_work)
    if not (has_logged or _has_steps(last) or last.elapsed_sec >= _LONG_START_SEC):
        return ""
    line = headline(last, "The stall has cleared." if was_stalled else "")
    return f"{line} Critical path: {path}" if (path := cold_start(last)) else line
