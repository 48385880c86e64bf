"""Chooses the command, and turns errors into one line and an exit status."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from importlib import metadata

from .._base.errors import UsageError
from .._base.formatting import clean

# Only the chosen command's module is imported.
COMMANDS = {
    "run": "run a command with every Python rank under it watched",
    "status": "ask a running job now",
    "attach": "look at a hung job that was never armed",
    "explain": "read a report folder, or stack dumps in logs",
    "monitor": "run a monitor on its own",
    "demo": "make a real hang, and show what initwatch says of it",
}


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="initwatch", description="Names the rank that holds up a many-rank startup, and why."
    )
    if chosen is None:
        parser.add_argument("--version", action="version", version=metadata.version("initwatch"))
    commands = parser.add_subparsers(dest="command_name", metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if name == chosen:
            module = importlib.import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = _parser(argv[0] if argv and argv[0] in COMMANDS else None).parse_args(argv)
    status = 0
    try:
        status = arguments.main(arguments)
        if sys.stdout is not None:
            sys.stdout.flush()
    except UsageError as error:
        print("\n".join(map(clean, f"initwatch {argv[0]}: {error}".split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. The redirect keeps Python's flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return status
