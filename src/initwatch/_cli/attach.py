"""`initwatch attach`: the verdict on a job that was never armed. `_witness.attach` does the work."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from collections.abc import Sequence

from .._base.errors import UsageError
from .._base.settings import parse_period
from .._witness.attach.observation import attach
from .printing import add_form_arguments, print_reports

_DEFAULT_SEC, _LEAST_SEC, _MOST_SEC = 3.0, 1.0, 3600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pids", nargs="+", metavar="PID", help="the launcher, or the ranks; children are included"
    )
    parser.add_argument(
        "--seconds",
        metavar="S",
        default=_DEFAULT_SEC,
        help="how long to watch, as in 10 or 2m: a rank with no progress for this long is stuck (default: 3)",
    )
    add_form_arguments(parser)


def _pids(words: Sequence[str]) -> list[int]:
    """Accepts commas and white space within one argument, as `pgrep -d,` and a quoted `$(pgrep ...)` give."""
    parts = [part for word in words for part in re.split(r"[\s,]+", word) if part]
    for part in parts or [""]:
        if not re.fullmatch(r"[0-9]{1,9}", part) or not int(part):
            raise UsageError(f"{part!r:.80} is not a pid: give the number that `ps` shows for the launcher")
    return list(dict.fromkeys(map(int, parts)))


def _period(value: object) -> float:
    with contextlib.suppress(ValueError):
        if _LEAST_SEC <= (period := parse_period(value, "--seconds")) <= _MOST_SEC:
            return period
    raise UsageError(f"--seconds {value!r:.80} is not a time from 1 s to 1 h, as in 10 or 2m")


def main(arguments: argparse.Namespace) -> int:
    pids, period = _pids(arguments.pids), _period(arguments.seconds)
    if sys.platform != "linux":
        raise UsageError("it reads /proc, so it needs Linux; elsewhere start the job under `initwatch run`")
    print_reports(attach(pids, period), arguments)
    return 0
