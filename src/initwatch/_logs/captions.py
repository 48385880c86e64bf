"""The headings, and the sentences typed by hand, that say whose stack comes next."""

from __future__ import annotations

import re

from .prefixes import LineOrigin
from .records import MOST_RANKS

OTHERS = "others"
_LONGEST = 300
_NOUN = r"(?:ranks?|workers?|TP|GPUs?)[ _:=#]{0,3}"
_NUMBER = r"\d{1,5}(?!\d|\.\d)"
_JOINT = r"(?: ?(?:, and|,|and|&|/|-|\u2013|\.\.|to|through) ?)"
_RANKS = rf"(?<![a-z])(?<!local[_ ])(?<!node[_ ]){_NOUN}{_NUMBER}(?:{_JOINT}(?:{_NOUN})?{_NUMBER})*"
_COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7}
_OTHERS = (
    rf"\b(?:others?|rest|remaining|every(?:one|body) else|(?:all|every)[ a-z]{{0,20}}? (?:except|but) {_RANKS})\b"
    rf"(?: (?P<count>{'|'.join(_COUNTS)}|\d{{1,5}})\b)?(?: ranks| workers)?(?: \((?P<listed>[\d, and-]+)\))?"
)
_WHOSE = re.compile(rf"(?i)(?P<others>{_OTHERS})|{_RANKS}")
_FILE = re.compile(r"==> (?P<file>.*) <==")  # As `tail FILE...` writes.
_SPAWNED = re.compile(r"-- Process (\d{1,5}) terminated with the following error:")  # torch.multiprocessing
_HEADING = re.compile(r"[=#*~-]|.*:[*_]*$")
_RUN = re.compile(r"(\d+)(?: ?(?:-|\u2013|\.\.|to|through) ?[A-Za-z_ ]{0,8}(\d+))?")


def _listed(text: str) -> str:
    """`0-1,3`"""
    return ",".join(f"{first}-{last}" if last else first for first, last in _RUN.findall(text))


def whose(text: str, *, is_above_a_fence: bool = False) -> LineOrigin:
    """What the line says of the next stack. Empty if it is no caption, as a log's own "starting rank 2" is not."""
    text = text.strip()
    if len(text) > _LONGEST:
        return ()
    if match := _FILE.fullmatch(text):
        return (("file", match["file"]),)
    if match := _SPAWNED.fullmatch(text):
        return (("local", match[1]),)
    # In "rank 2 is late, and the others are here:" the last to be named is meant.
    *_, last = None, *_WHOSE.finditer(text)
    if last is None or not (is_above_a_fence or _HEADING.match(text) or last[0] == text):
        return ()
    if last["others"] and not last["listed"]:
        count = last["count"] or ""
        return ((OTHERS, str(min(_COUNTS.get(count.lower()) or int(count or 0), MOST_RANKS))),)
    ranks = _listed(last["listed"] or last[0])
    return (("named", str(int(ranks))),) if ranks.isdecimal() else (("ranks", ranks),)
