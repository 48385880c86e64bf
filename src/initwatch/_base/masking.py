"""Keeps secrets out of reports: the monitor's token, and anything else that looks like a credential."""

from __future__ import annotations

import re
from collections.abc import Mapping

_SECRET_NAME = r"TOKEN|SECRET|PASSW|PASS$|CRED|AUTH|(?<!_P)KEY"
_SECRET_VALUE = (
    r"\b(hf_|sk-|gh[pousr]_|xox[a-z]-|AKIA|nvapi-|eyJ)[\w.-]{8,}|(?<=://)[^/@\s]+(?=@)"
    r"|(?<![\w/.-])(?=[\w+-]*\d)(?=[\w+-]*[A-Za-z]{2})[A-Za-z0-9+_-]{32,}=*(?![\w/.-])"
)
_SECRET_OPTION = r"(?i)((?:token|secret|passw(?:or)?d|api[-_]?key)[= ])\S+"
_SHORTEST_TOKEN = 6  # Masking a shorter token would also mask ordinary words.
_tokens: tuple[str, ...] = ()  # Replaced whole, so any thread may read it.


def conceal(token: str) -> None:
    """Has `token` masked from now on. The job may put it on a command line, or in an error or a status."""
    global _tokens
    if len(token) >= _SHORTEST_TOKEN and token not in _tokens:
        _tokens = (*_tokens[-15:], token)


def without_tokens(text: str) -> str:
    for token in _tokens:
        text = text.replace(token, "***")
    return text


def mask(text: str) -> str:
    return re.sub(_SECRET_OPTION, r"\1***", re.sub(_SECRET_VALUE, "***", without_tokens(text)))


def masked(variables: Mapping[str, str]) -> dict[str, str]:
    """Environment variables, with a value hidden whole if its name suggests a secret."""
    return {
        name: "***" if re.search(_SECRET_NAME, name) else mask(value) for name, value in variables.items()
    }
