"""The job's status providers. Each is called on a thread of its own, so one that hangs cannot spoil a report."""

from __future__ import annotations

import time
from collections.abc import Callable

from .._base.formatting import clean
from .._base.masking import mask
from .._base.threads import OwnThread, accept_signals, try_thread, wait_for_end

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

    def call(self) -> None:
        try:
            accept_signals()
            status = self.function()
            self.answer = "" if status is None else str(status)
        except BaseException as error:
            self.answer = f"status provider {self.name} raised {error!r}"


class Providers:
    def __init__(self) -> None:
        self._providers: list[_Provider] = []

    def add(self, function: Callable[[], object]) -> None:
        self._providers.append(_Provider(function))

    def lines(self, timeout: float) -> list[str]:
        """What they return within `timeout` seconds. A late answer goes into the next report."""
        providers, give_up = list(self._providers), time.monotonic() + timeout
        for provider in providers:
            # A provider that still hangs is not called again, so it costs only one thread.
            if provider.thread is None or not provider.thread.is_alive():
                provider.thread = try_thread("provider", provider.call)
        lines: list[str] = []
        for provider in providers:
            wait_for_end(provider.thread, give_up - time.monotonic())
            answer, provider.answer = provider.answer, None
            if answer is None:
                answer = f"status provider {provider.name} has not answered"
            lines += mask(answer[:20_000]).split("\n")[:_MOST_LINES]
        return [clean(line) for line in lines if line.strip()]
