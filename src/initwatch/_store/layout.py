"""Earlier attempts in a report folder. A restarted job would otherwise overwrite why it was restarted.

When a monitor begins, what the last one wrote moves to earlier-attempts/N/, a report folder of its own.
Only files with initwatch's names are ever moved or deleted, since the folder may hold the user's too.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from .._base import files

FOLDER, WORLDS = "earlier-attempts", "worlds"
REPORT, DETAILS, EVENTS, OLDER_EVENTS = FILES = (
    "report.json",
    "details.json",
    "events.jsonl",
    "events.1.jsonl",
)
MOST_KEPT = 10
_START = b'{"event": "start"'


def numbered(folder: Path) -> list[Path]:
    """Its subfolders 1, 2, ..., in that order."""
    try:
        found = [each for each in folder.iterdir() if each.name.isascii() and each.name.isdigit()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(
        (each for each in found if each.is_dir() and not each.is_symlink()), key=lambda each: int(each.name)
    )


def put_aside(folder: Path) -> None:
    """Can hang."""
    if not any((folder / name).is_file() for name in (REPORT, DETAILS)):
        return
    earlier = numbered(folder / FOLDER)
    attempt = folder / FOLDER / str(int(earlier[-1].name) + 1 if earlier else 1)
    _move(folder, attempt, (REPORT, DETAILS))
    for world in numbered(folder / WORLDS):
        _move(world, attempt / WORLDS / world.name, FILES)
    _remove_if_empty(*numbered(folder / WORLDS), folder / WORLDS)
    _drop_surplus([*earlier, attempt])
    # Programs may follow events.jsonl from run to run, so it stays, and the attempt gets its own part.
    events = b"".join(
        (folder / name).read_bytes() for name in (OLDER_EVENTS, EVENTS) if (folder / name).is_file()
    )
    if events:
        files.replace(str(attempt / EVENTS), events[max(events.rfind(_START), 0) :])


def _move(source: Path, target: Path, names: tuple[str, ...]) -> None:
    for name in names:
        if (source / name).is_file():
            for each in (target.parent, target):
                each.mkdir(mode=0o700, exist_ok=True)
            os.replace(source / name, target / name)


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _was_stalled(attempt: Path) -> bool:
    try:
        return bool(json.loads((attempt / REPORT).read_bytes())["state"] == "stalled")
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def _drop_surplus(attempts: list[Path]) -> None:
    """The oldest go, but for the latest stall: a loop of quick failures must not push out how it began."""
    if len(attempts) <= MOST_KEPT:
        return
    stall = next(filter(_was_stalled, reversed(attempts)), None)
    for attempt in [each for each in attempts if each != stall][: len(attempts) - MOST_KEPT]:
        worlds = numbered(attempt / WORLDS)
        for folder in (*worlds, attempt):
            for name in FILES:
                (folder / name).unlink(missing_ok=True)
        _remove_if_empty(*worlds, attempt / WORLDS, attempt)
