"""The report folder of a job. Its top level is that of the world that matters now.

From the second world on, each also has a folder of its own under worlds/.
"""

from __future__ import annotations

import os
from time import monotonic

from .._base.safe_log import SafeLog
from .._model.report import Report
from .backlog import Backlog
from .layout import WORLDS
from .writer import Folder

_MOST_FOLDERS = 256


class Share:
    """What one world has written."""

    def __init__(self, path: str) -> None:
        self.path = path  # The job's.
        self.folders: list[Folder] = []
        self._start: list[bytes] = []
        self._events = Backlog()  # To be written again, should it come to lead.
        self._report: Report | None = None

    def write(self, report: Report, events: list[bytes]) -> None:
        first = not self._start
        self._start = self._start or events[:1]
        self._events.add(events[first:])
        self._report = report
        for folder in self.folders:
            folder.write(report, events)

    def copy_to(self, folder: Folder, *, begun: bool = False) -> None:
        self.folders.append(folder)
        folder.write(self._report, [*([] if begun else self._start), *self._events.oldest()])


class JobFolder:
    def __init__(self, path: str, voice: SafeLog) -> None:
        self._voice = voice
        self._top = Folder(path, voice)
        self._shares: dict[int, Share] = {}
        self._leader: int | None = None

    def of_world(self, number: int) -> Share:
        self._shares[number] = Share(self._top.path)
        if 1 < number <= _MOST_FOLDERS:
            for each in (1, 2) if number == 2 else (number,):
                try:
                    folder = Folder(os.path.join(self._top.path, WORLDS, str(each)), self._voice)
                except ValueError as error:
                    self._voice.fault("only the gravest world's report is written", error)
                else:
                    self._shares[each].copy_to(folder)
        return self._shares[number]

    def lead(self, number: int) -> None:
        if number != self._leader and number in self._shares:
            if self._leader in self._shares:
                self._shares[self._leader].folders.remove(self._top)
            # The first world carries on from the one that stood in for it.
            self._shares[number].copy_to(self._top, begun=(self._leader, number) == (0, 1))
            self._leader = number

    def release(self, number: int) -> None:
        self._shares.pop(number, None)

    def flush(self, timeout: float) -> None:
        give_up = monotonic() + timeout
        self._top.flush(timeout)
        for share in self._shares.values():
            for folder in share.folders:
                folder.flush(max(give_up - monotonic(), 0.0))
