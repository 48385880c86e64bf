"""`initwatch status`: asks a running job now, once or again and again."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator

from .._base.errors import UsageError
from .._model.report import Report
from . import sources
from .printing import add_form_arguments, as_json, gravest_first, print_reports

_PAUSE_SEC = 0.5
_RANKS_A_SECOND = 500  # Each question has every rank sampled, so a large job is asked less often.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For a monitor on another host or of another user, INITWATCH_TOKEN gives the secret."
    parser.add_argument(
        "target",
        nargs="?",
        metavar="ADDR|DIR",
        help="a monitor's tcp://HOST:PORT, or its report folder (default: your one monitor on this host)",
    )
    add_form_arguments(parser)
    parser.add_argument(
        "--watch", action="store_true", help="show a live table until the watching ends, or Ctrl-C"
    )
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 if the job is stalled or has failed"
    )


def _is_over(report: Report, source: object) -> bool:
    is_watched_on = report.ready_sec is not None and isinstance(source, sources.StatusClient)
    return report.job_state == "failed" or (report.state == "ready" and not is_watched_on)


def _readings(target: str | None, watch: bool) -> Iterator[list[Report]]:
    """A monitor often exits when its startup ends. The last reading then comes from its folder."""
    source, answered = sources.find(target), False
    try:
        with contextlib.closing(source):
            if watch:
                # A quick first question tells a wrong target, which is an error, from a monitor that ends later.
                source.read(fresh=False)
                answered = True
            while True:
                yield (reports := source.read())
                if not watch or all(_is_over(report, source) for report in reports):
                    return
                time.sleep(_PAUSE_SEC + sum(report.world_size for report in reports) / _RANKS_A_SECOND)
    except sources.NoAnswer as no_answer:
        last = None
        if source.report_dir is not None:
            with contextlib.suppress(UsageError):
                last = sources.FolderSource(source.report_dir).read()
        if last is None and not answered:
            raise
        if last is not None:
            yield last
        print(f"initwatch status: {no_answer}", file=sys.stderr)


def _content(report: Report) -> object:
    """The report without its times and rates, which change at every reading."""
    findings = [(finding.cause, finding.culprits) for finding in report.findings]
    return report.state, findings, [(rank.phase, rank.stage, rank.liveness) for rank in report.snapshots]


def _watch(readings: Iterator[list[Report]], with_stacks: bool) -> None:
    from rich.console import Console  # Only this needs rich, which is slow to import.
    from rich.live import Live

    from .._output.table import LiveView

    console = Console(highlight=False)
    if console.is_terminal and not console.is_dumb_terminal:
        with Live(
            "asking the ranks...", console=console, auto_refresh=False, vertical_overflow="crop"
        ) as live:
            live.refresh()
            for reports in readings:
                live.update(LiveView(gravest_first(reports), with_stacks, fit=True), refresh=True)
        return
    console.width, shown = max(console.width, 160), None
    for reports in readings:  # A file or a pipe cannot be redrawn, so print only when something changes.
        if (content := [_content(report) for report in reports]) != shown:
            console.print(LiveView(gravest_first(reports), with_stacks, fit=False), "")
            shown = content


def main(arguments: argparse.Namespace) -> int:
    if arguments.check and arguments.watch:
        raise UsageError("--check answers once, so it cannot go with --watch")
    readings = _readings(arguments.target, arguments.watch)
    if not arguments.watch:
        reports = list(readings)[-1]
        with contextlib.suppress(BrokenPipeError):  # The status counts under `| head` too.
            print_reports(reports, arguments)
        return int(arguments.check and any(report.is_alarm for report in reports))
    with contextlib.suppress(KeyboardInterrupt):  # The usual way to stop watching.
        if arguments.json:
            for reports in readings:
                print(as_json(reports), flush=True)
        else:
            _watch(readings, arguments.stacks)
    return 0
