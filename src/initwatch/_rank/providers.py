"""The job's status providers, each called on a thread of its own so that one cannot spoil a report."""

from __future__ import annotations

import time

from .._base.formatting import clean
from .._base.masking import without_tokens
from .._base.threads import OwnThread, accept_signals, wait_for_end

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MOST_LINES = 50


def check_provider(provider: object) -> None:
    if not callable(provider):
        raise TypeError(f"a status provider is a function that returns a string, not {provider!r:.80}")


class _Provider:
    def __init__(self, function: Callable[[], object]) -> None:
        self.function = function
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.thread: OwnThread | None = None
        self.answer: str | None = None  # Written by `thread`, and cleared once it has been reported.

    def ask(self) -> None:
        if self.thread is None or not self.thread.is_alive():  # A hung one costs one thread, once.
            self.thread = OwnThread("provider", self._call)
            try:
                self.thread.start()
            except RuntimeError:
                self.thread = None

    def _call(self) -> None:
        try:
            accept_signals()
            status = self.function()
            self.answer = "" if status is None else str(status)
        except BaseException as error:
            self.answer = f"status provider {self.name} raised {error!r}"


class Providers:
    def __init__(self) -> None:
        self._providers: list[_Provider] = []

    def adopt(self, other: Providers) -> None:
        self._providers += other._providers

    def add(self, function: Callable[[], object]) -> None:
        self._providers.append(_Provider(function))

    def lines(self, patience: float) -> list[str]:
        """What they say within `patience` seconds. A late answer goes into the next report."""
        providers, give_up = list(self._providers), time.monotonic() + patience
        for provider in providers:
            provider.ask()
        lines: list[str] = []
        for provider in providers:
            wait_for_end(provider.thread, give_up - time.monotonic())
            answer, provider.answer = provider.answer, None
            if answer is None:
                answer = f"status provider {provider.name} has not answered"
            lines += [
                clean(line) for line in without_tokens(answer).split("\n")[:_MOST_LINES] if line.strip()
            ]
        return lines
