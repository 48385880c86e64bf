"""Earlier attempts in a report folder. Without them, a restarted job would overwrite why it was restarted.

When a monitor begins, what the last one wrote moves to earlier-attempts/N/, a report folder of its own.
Only files with initwatch's names are ever moved or deleted, since the folder may hold the user's files too.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._base import files
from ..._model.report import Report
from . import reader
from .layout import ATTEMPTS, DETAILS, EVENTS, FILES, OLDER_EVENTS, REPORT, START_LINE, WORLDS, holds_report

MOST_KEPT = 10
_MOST_LISTED = 16  # Of earlier attempts, and again of worlds.


def _numbered(folder: Path) -> list[Path]:
    """Its subfolders 1, 2, ..., in that order."""
    try:
        named = [path for path in folder.iterdir() if path.name.isascii() and path.name.isdigit()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    folders = (path for path in named if path.is_dir() and not path.is_symlink())
    return sorted(folders, key=lambda path: int(path.name))


def _verdicts(folders: list[Path], on_unusable: Callable[[Exception], None]) -> Iterator[tuple[Path, Report]]:
    """The newest first."""
    for folder in reversed(folders):
        try:
            if holds_report(folder):
                yield folder, reader.read_verdict(folder)
        except (reader.UnusableReport, OSError) as error:
            on_unusable(error)


def earlier(folder: Path, shown: Report, on_unusable: Callable[[Exception], None]) -> dict[Path, Report]:
    """The newest first: this run's worlds that failed or stalled, other than `shown`, and then earlier runs."""
    found, shown_ranks = {}, shown.to_dict()["ranks"]
    with contextlib.suppress(OSError):
        for path, report in _verdicts(_numbered(folder / WORLDS)[-_MOST_LISTED:], on_unusable):
            if report.state in ("failed", "stalled") and report.to_dict()["ranks"] != shown_ranks:
                found[path] = report
        found.update(_verdicts(_numbered(folder / ATTEMPTS)[-_MOST_LISTED:], on_unusable))
    return found


def put_aside(folder: Path) -> None:
    """Makes the folder's report its newest earlier attempt. This can hang, if the folder's mount does."""
    if not any((folder / name).is_file() for name in (REPORT, DETAILS)):
        return
    kept = _numbered(folder / ATTEMPTS)
    attempt = folder / ATTEMPTS / str(int(kept[-1].name) + 1 if kept else 1)
    _move(folder, attempt, (REPORT, DETAILS))
    for world in _numbered(folder / WORLDS):
        _move(world, attempt / WORLDS / world.name, FILES)
    _remove_if_empty(*_numbered(folder / WORLDS), folder / WORLDS)
    _drop_surplus([*kept, attempt])
    # Programs may follow events.jsonl from run to run. So it stays, and the attempt gets a copy of the last run.
    paths = filter(Path.is_file, (folder / OLDER_EVENTS, folder / EVENTS))
    if events := b"".join(path.read_bytes() for path in paths):
        files.replace(str(attempt / EVENTS), events[max(events.rfind(START_LINE), 0) :])


def _move(source: Path, target: Path, names: tuple[str, ...]) -> None:
    for name in names:
        if (source / name).is_file():
            for folder in (target.parent, target):  # With parents=True, the parent would not be private.
                folder.mkdir(mode=0o700, exist_ok=True)
            os.replace(source / name, target / name)


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _drop_surplus(attempts: list[Path]) -> None:
    """Deletes the oldest, but keeps the latest stall: a loop of quick failures must not push out its cause."""
    if len(attempts) <= MOST_KEPT:
        return
    verdicts = _verdicts(attempts, lambda _: None)
    stall = next((path for path, report in verdicts if report.state == "stalled"), None)
    for attempt in [path for path in attempts if path != stall][: len(attempts) - MOST_KEPT]:
        worlds = _numbered(attempt / WORLDS)
        for folder in (*worlds, attempt):
            for name in FILES:
                (folder / name).unlink(missing_ok=True)
        _remove_if_empty(*worlds, attempt / WORLDS, attempt)
