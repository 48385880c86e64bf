"""The report folder: report.json, details.json and events.jsonl. docs/report-folder.md has the format.

All writing is done on a thread of its own, since the folder may be full, or on the mount that hangs.
"""

from __future__ import annotations

import json
import os
from collections import deque
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from .._base import files
from .._base.background import BackgroundQueue
from .._base.safe_log import SafeLog
from .._model.evidence import Stack
from .._model.report import FORMAT, Report
from . import layout
from .backlog import Backlog

_LARGEST_EVENTS = 16 << 20  # Then it becomes events.1.jsonl, in place of the one before.
_CHUNK = 1 << 16


class Details(Struct):
    """The whole report, with each distinct stack once."""

    format: int
    report: Report
    stacks: list[Stack]
    stack_of_thread: list[list[int]]  # By snapshot, then by thread.

    @staticmethod
    def of(report: Report) -> Details:
        stacks: dict[Stack, int] = {}
        indexes = [
            [stacks.setdefault(t.frames, len(stacks)) for t in seen.threads] for seen in report.snapshots
        ]
        bare = [
            structs.replace(
                seen, threads=tuple(structs.replace(thread, frames=()) for thread in seen.threads)
            )
            for seen in report.snapshots
        ]
        return Details(FORMAT, structs.replace(report, snapshots=bare), list(stacks), indexes)

    def whole(self) -> Report:
        for seen, indexes in zip(self.report.snapshots, self.stack_of_thread, strict=True):
            for thread, index in zip(seen.threads, indexes, strict=True):
                thread.frames = self.stacks[index]
        return self.report


class Folder:
    def __init__(self, path: str, voice: SafeLog) -> None:
        """What an earlier monitor has left there is put aside first."""
        self.path = os.path.abspath(path)
        self._voice = voice
        self._errands = BackgroundQueue("report-folder", self._fault, most=2)
        self._events = Backlog()
        self._report: deque[Report] = deque(maxlen=1)  # Only the newest is worth writing.
        mistakes: list[OSError] = []

        def create() -> None:
            try:
                os.makedirs(self.path, mode=0o700, exist_ok=True)
            except (FileExistsError, NotADirectoryError) as error:
                mistakes.append(error)
            else:
                layout.put_aside(Path(self.path))

        self._errands.add(create)
        self._errands.flush(1.0)
        if mistakes:
            raise ValueError(f"the report folder {path!r} is a file, or lies under one: name a folder")

    def _fault(self, error: BaseException | str) -> None:
        self._voice.fault(f"the report folder {self.path} cannot be written; the log is unaffected", error)

    def write(self, report: Report | None, events: list[bytes]) -> None:
        self._events.add(events)
        if report is not None:
            self._report.append(report)
        self._errands.add(self._write)

    def flush(self, timeout: float) -> None:
        if not self._errands.flush(timeout) and timeout >= 1.0:
            self._fault("it does not answer")

    def _write(self) -> None:
        report = self._report.pop() if self._report else None
        if report is not None:
            self._replace(layout.REPORT, json.dumps(report.to_dict()).encode() + b"\n")
        try:
            while lines := self._events.oldest(_CHUNK):
                self._append(b"".join(lines))
                self._events.remove(lines)  # Only now: the disk may have room again next time.
        finally:
            if report is not None:
                self._replace(layout.DETAILS, msgspec.json.encode(Details.of(report)))

    def _replace(self, name: str, data: bytes) -> None:
        files.replace(os.path.join(self.path, name), data)

    def _append(self, data: bytes) -> None:
        path = os.path.join(self.path, layout.EVENTS)
        if files.append_lines(path, data) > _LARGEST_EVENTS:
            os.replace(path, os.path.join(self.path, layout.OLDER_EVENTS))
