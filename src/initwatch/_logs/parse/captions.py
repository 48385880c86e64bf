"""The headings, and the sentences typed by hand, that say whose stack comes next."""

from __future__ import annotations

import re

from .formats import MOST_RANKS
from .prefixes import LineOrigin, named_in

OTHERS = "others"
_LONGEST = 300
_NOUN = r"(?:ranks?|workers?|TP|GPUs?)[ _:=#]{0,3}"
_NUMBER = r"\d{1,5}(?!\d|\.\d)"
_TO = r"-|\u2013|\.\.|to|through"
_JOINT = rf"(?: ?(?:, and|,|and|&|{_TO}|/(?={_NOUN}|\d+/)|(?<=/\d)/) ?)"  # "rank 3/4" is one of four.
_RANKS = rf"(?<![a-z])(?<!local[_ ])(?<!node[_ ]){_NOUN}{_NUMBER}(?:{_JOINT}(?:{_NOUN})?{_NUMBER})*"
_COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7}
_OTHERS = (
    rf"\b(?:others?|rest|remaining|every(?:one|body) else|(?:all|every)[ a-z]{{0,20}}? (?:except|but) {_RANKS})\b"
    rf"(?: (?P<count>{'|'.join(_COUNTS)}|\d{{1,5}})\b)?(?: ranks| workers)?(?: \((?P<listed>[\d, and-]+)\))?"
)
_WHOSE = re.compile(rf"(?i)(?P<others>{_OTHERS})|{_RANKS}")
# These name ranks that the stack is not of.
_ASIDE = re.compile(
    rf"(?i)\b(?:unlike|like|than|as|(?:wait|look)\w* (?:for|on)|from|with) (?:the )?(?:{_RANKS}|others?)"
)
_BRACKETS = re.compile(r"\((?![\d, and-]+\))[^()]*\)")
_FILE = re.compile(r"==> (?P<file>.*) <==")  # As `tail FILE...` writes.
_SPAWNED = re.compile(r"-- Process (\d{1,5}) terminated with the following error:")  # torch.multiprocessing
_HEADING = re.compile(r"[=#*~-]|.*:[*_]*$")
_POINTS_BACK = re.compile(r"^\^|\babove\b")
_RUN = re.compile(rf"(\d+)(?: ?(?:{_TO}) ?[A-Za-z_ ]{{0,8}}(\d+))?")


def _subject(text: str) -> re.Match[str] | None:
    """In "rank 2 is late, and the others are here:" the last is meant, and in "rank 2 on gpu01" the rank."""
    plain = _ASIDE.sub("", text)
    found = [*_WHOSE.finditer(_BRACKETS.sub("", plain))] or [*_WHOSE.finditer(plain)]
    ranks = [match for match in found if match["others"] or match[0].lower().startswith("rank")]
    return next(reversed(ranks or found), None)


def whose(text: str, *, is_above_a_fence: bool = False) -> LineOrigin:
    """What the line says of the next stack. Empty if it is no caption, as a log's own "starting rank 2" is not."""
    text = text.strip()
    if len(text) > _LONGEST:
        return ()
    if match := _FILE.fullmatch(text):
        return (("file", match["file"]),)
    if match := _SPAWNED.fullmatch(text):
        return (("local", match[1]),)
    subject = None if _POINTS_BACK.search(text) else _subject(text)
    if subject is None or not (is_above_a_fence or _HEADING.match(text) or subject[0] == text):
        return ()
    if subject["others"] and not subject["listed"]:
        count = subject["count"] or ""
        return ((OTHERS, str(min(_COUNTS.get(count.lower()) or int(count or 0), MOST_RANKS))),)
    runs = _RUN.findall(subject["listed"] or subject[0])
    ranks = ",".join(f"{first}-{last}" if last else first for first, last in runs)
    if not ranks.isdecimal():
        return (("ranks", ranks),)
    has_stages = subject[0].startswith("TP") and re.search(r"[DP]P_?\d", text)
    return named_in(text)[:1] if has_stages else (("named", str(int(ranks))),)
