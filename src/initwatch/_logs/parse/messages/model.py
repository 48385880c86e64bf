"""A row of a table of messages, and the line that it is given."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from ...._model.logged import LogLine
from ..facts import Fact
from ..prefixes import LineOrigin
from ..processes import LoggedProcess, LoggedProcesses

N = r"\d{1,9}"
AGENT: LineOrigin = (("agent", ""),)
# The kinds of origin that belong to one process. A launcher's task, or a host, may have many.
_OF_ONE_PROCESS = ("rank", "local", "named", "grid", "pid", "logged pid")


class Message(NamedTuple):
    match: re.Match[str]
    whole: str  # The line with its prefixes.
    line: LogLine
    origin: LineOrigin
    processes: LoggedProcesses

    def number(self, group: str) -> int:
        return int(self.match[group])

    def process(self, more: LineOrigin = ()) -> LoggedProcess:
        return self.processes.get(self.origin + more, dumping=False)

    def add(self, fact: Fact, more: LineOrigin = ()) -> None:
        self.processes.add_fact(self.process(more), fact)

    def add_for_member(self, fact: Fact, inner: int) -> None:
        """For a line that has its writer's rank in a group. That tells processes apart where no prefix does."""
        is_known = any(kind in _OF_ONE_PROCESS for kind, _ in self.origin)
        self.add(fact, () if is_known else (("inner", str(inner)),))


class MessageRow(NamedTuple):
    keyword: str
    pattern: re.Pattern[str]  # What it matches is what a report quotes.
    take: Callable[[Message], None]


def row(keyword: str, pattern: str, take: Callable[[Message], None]) -> MessageRow:
    return MessageRow(keyword, re.compile(pattern), take)
