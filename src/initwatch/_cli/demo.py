"""initwatch demo: makes a real hang with four small processes, and prints the monitor's report."""

from __future__ import annotations

import argparse
import random
import signal
import sys

from .._base.errors import UsageError
from .._base.settings import Settings
from .._demo.hangs import HANGS
from .._demo.runner import run
from .._output import text

_PERIOD = 2.0


def _catalogue() -> str:
    return "\n".join(f"  {hang.name:<10} {hang.about}" for hang in HANGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = f"hangs:\n{_catalogue()}"
    parser.add_argument("name", metavar="NAME", nargs="?", help="the hang to make (default: straggler)")


def main(arguments: argparse.Namespace) -> int:
    name = (arguments.name or HANGS[0].name).strip().lower().replace("-", "_")
    named = [hang for hang in HANGS if hang.name.replace("-", "_") == name]
    named += [hang for hang in HANGS if hang.cause == name]  # A cause stands for its first hang.
    if not named:
        raise UsageError(f"there is no hang called {arguments.name!r}. Choose one of:\n{_catalogue()}")
    if sys.platform != "linux":
        raise UsageError("the demo needs Linux")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the ranks are ended with it.
    try:
        if Settings().disabled():
            raise UsageError("INITWATCH_DISABLE is set, so there would be nothing to see")
        print(f"{named[0].about}. Starting 4 ranks, with a period of {_PERIOD:.0f} s ...", file=sys.stderr)
        outcome = run(named[0], seed=random.randrange(1000), period=_PERIOD)
    except ValueError as error:
        raise UsageError(str(error)) from None
    print(text.render(outcome.reports[-1]))
    if arguments.name is None:
        others = ",".join(hang.name for hang in HANGS[1:])
        print(f"\nOther hangs: initwatch demo {{{others}}}", file=sys.stderr)
    return 0
