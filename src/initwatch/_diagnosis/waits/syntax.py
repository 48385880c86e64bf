"""Reads the calls in one line of source. Comments and the insides of strings never count.

It works on tokens and not on a syntax tree, since a line from a log may be any fragment of a statement.
"""

from __future__ import annotations

import contextlib
import functools
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


class Call(NamedTuple):
    name: str
    owner: str  # The expression before the dot, or "" for a plain function.
    positional: tuple[str, ...]
    keywords: dict[str, str]
    is_whole: bool  # False: the line ends among its arguments, or it unpacks some.


def without_escapes(source: str) -> str:
    """The same code at the same columns, without the escapes that make Python print a warning."""
    return re.sub(r"\\(.)", lambda match: match[0] if match[1] in "\\'\"\r" else f"/{match[1]}", source)


def statement_tokens(lines: Iterable[str]) -> Iterator[tokenize.TokenInfo]:
    """The tokens of the statement that begins on the first line, as far as they can be read."""
    readline = (without_escapes(line) + "\n" for line in lines).__next__
    depth = 0
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError, SystemError):
        for token in tokenize.generate_tokens(readline):
            is_open_string = token.type == tokenize.ERRORTOKEN and token.string in ("'", '"')
            if is_open_string or (token.type in (tokenize.NEWLINE, tokenize.NL) and depth <= 0):
                return
            depth += _DEPTH.get(token.string, 0) if token.type == tokenize.OP else 0
            if token.type != tokenize.COMMENT and token.string.strip():
                yield token


@functools.lru_cache(maxsize=1 << 12)
def words_of(code: str) -> tuple[str, ...]:
    """Names, numbers and operators. The rest, such as a string or a part of one, becomes a pair of quotes."""
    kept = (tokenize.NAME, tokenize.NUMBER, tokenize.OP)
    return tuple(token.string if token.type in kept else '""' for token in statement_tokens([code.strip()]))


def split_at_commas(words: Sequence[str], end: str) -> tuple[list[list[str]], bool]:
    """The items before `end`, and whether `end` came."""
    items: list[list[str]] = [[]]
    depth = 0
    for word in words:
        if depth == 0 and word == end:
            return [item for item in items if item], True
        if depth == 0 and word == ",":
            items.append([])
        else:
            items[-1].append(word)
            depth += _DEPTH.get(word, 0)
    return [item for item in items if item], False


def _expression_before(words: Sequence[str], dot: int) -> str:
    start, depth = dot, 0
    while start > 0:
        start -= 1
        depth += _DEPTH.get(words[start], 0)
        if depth == 0 and words[start].isidentifier() and words[start - 1 : start] != (".",):
            break
    return "".join(words[start:dot])


@functools.lru_cache(maxsize=1 << 12)
def calls_in(code: str) -> tuple[Call, ...]:
    words, calls = words_of(code), []
    for at, name in enumerate(words[:-1]):
        if name.isidentifier() and words[at + 1] == "(":
            arguments, is_closed = split_at_commas(words[at + 2 :], ")")
            calls.append(
                Call(
                    name,
                    _expression_before(words, at - 1) if words[at - 1 : at] == (".",) else "",
                    tuple("".join(argument) for argument in arguments if argument[1:2] != ["="]),
                    {argument[0]: "".join(argument[2:]) for argument in arguments if argument[1:2] == ["="]},
                    is_closed and not any(argument[0] in ("*", "**") for argument in arguments),
                )
            )
    return tuple(calls)
