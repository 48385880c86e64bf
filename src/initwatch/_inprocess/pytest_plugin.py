"""The pytest plugin's entry point. Every pytest run loads it, so it only adds options until it is switched on."""

from __future__ import annotations

import pytest

_HELP = "watch the ranks that tests start, and print the verdict just before pytest-timeout ends a test"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("initwatch").addoption("--initwatch", action="store_true", help=_HELP)
    parser.addini("initwatch", _HELP, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    try:
        wanted = config.getoption("initwatch") or config.getini("initwatch")
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"the ini option initwatch takes true or false: {error}") from None
    if wanted:
        from .pytest_watch import WatchPlugin

        config.pluginmanager.register(WatchPlugin(), "initwatch-watch")
