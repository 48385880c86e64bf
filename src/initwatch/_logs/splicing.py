"""Repairs lines that a launcher has torn apart.

faulthandler writes a line in many small pieces, and a launcher labels each piece as it arrives, so the pieces
of several ranks end up on one line: `[0] Thread 0x[1] Thread 0x[1] 00007f30...`.
"""

from __future__ import annotations

import re

from .formats import LONGEST_TEXT

_LABEL = re.compile(r"(\[(?:\d{1,6}\](?: |$)|default\d{1,4}\]:|[\w.@-]{1,200},\d{1,6}\]<std\w+>:))")
_MOST_WRITERS = 4096


class Splicer:
    def __init__(self) -> None:
        self.unfinished: dict[str, str] = {}  # The pieces so far of each writer's line, by label.

    def mend(self, line: str) -> str:
        """The line of the writer whose piece comes last, since the newline is that writer's. Other pieces are
        kept.
        """
        if not self.unfinished and "hread 0x" not in line and "File " not in line:
            return line
        outside, *parts = _LABEL.split(line)
        if outside or not parts:
            return line
        pieces = [(label.rstrip(), text) for label, text in zip(parts[::2], parts[1::2], strict=True)]
        if len(pieces) > 1 and pieces[0][1] == "" and pieces[0][0][-1] != pieces[1][0][-1]:
            return line  # These are the prefixes of one launcher inside another, and nothing is torn.
        # Some versions of Open MPI put a space after each label, which is no part of the text.
        gap = " " if parts[0].endswith(">:") and all(text[:1] in " " for _, text in pieces) else ""
        if len(self.unfinished) > _MOST_WRITERS:
            self.unfinished.clear()
        for label, text in pieces:
            self.unfinished[label] = (self.unfinished.get(label, "") + text.removeprefix(gap))[:LONGEST_TEXT]
        label = pieces[-1][0]
        return label + (" " if label.endswith("]") else "") + gap + self.unfinished.pop(label)
