"""Puts together lines that a launcher has torn.

faulthandler writes a line in many small pieces, and a launcher labels each piece as it comes:
`[0] Thread 0x[1] Thread 0x[1] 00007f30...`.
"""

from __future__ import annotations

import re

from .formats import LONGEST_TEXT

_LABEL = re.compile(r"(\[(?:\d{1,6}\](?: |$)|default\d{1,4}\]:|[\w.@-]{1,200},\d{1,6}\]<std\w+>:))")
_MOST_WRITERS = 4096


class Splicer:
    def __init__(self) -> None:
        self.unfinished: dict[str, str] = {}  # By label.

    def mend(self, line: str) -> str:
        """Only the last piece of a line is ended by it, so at most one line comes of it."""
        if not self.unfinished and "hread 0x" not in line and "File " not in line:
            return line
        outside, *parts = _LABEL.split(line)
        if outside or not parts:
            return line
        pieces = [(label.rstrip(), text) for label, text in zip(parts[::2], parts[1::2], strict=True)]
        if len(pieces) > 1 and pieces[0][1] == "" and pieces[0][0][-1] != pieces[1][0][-1]:
            return line  # One launcher inside another.
        gap = " " if parts[0].endswith(">:") and all(text[:1] in " " for _, text in pieces) else ""
        if len(self.unfinished) > _MOST_WRITERS:
            self.unfinished.clear()
        for label, text in pieces:
            self.unfinished[label] = (self.unfinished.get(label, "") + text.removeprefix(gap))[:LONGEST_TEXT]
        label = pieces[-1][0]
        return label + " " * label.endswith("]") + gap + self.unfinished.pop(label)
