"""Runs probes under a time limit, so that a hung mount costs one missing fact."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any, TypeVar

from ..._base.threads import Event
from ..._base.worker import Worker

_T = TypeVar("_T")
_MOST_HUNG = 24
_MOST_STRETCH = 8  # A probe that is known to be slow gets up to this many times the limit.


class Unanswered(OSError):
    """The probe has not returned."""


class _Call:
    def __init__(self, probe: Callable[[], Any]) -> None:
        self.probe = probe
        self.done = Event()
        self.took = 0.0
        self.value: Any = None
        self.error: Exception | None = None

    def run(self) -> None:
        began = monotonic()
        try:
            self.value = self.probe()
        except Exception as error:
            self.error = error
        self.took = monotonic() - began
        self.done.set()


class Limiter:
    """Calls probes on a worker thread, and raises Unanswered after `seconds`. For one calling thread.

    A hung probe keeps its worker, and later probes get a new one. No probe with the same key runs until
    the hung one returns, so a hung mount costs one thread and not one for each call.

    A late result describes some earlier moment, so it is dropped. The next call with that key is given
    more time instead, so that a probe which is always slow still answers.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._worker = Worker("probe")
        self._late: dict[Hashable, _Call] = {}

    def __call__(self, key: Hashable, probe: Callable[[], _T]) -> _T:
        allowed = self.seconds
        if (late := self._late.get(key)) is not None:
            if not late.done.is_set():
                raise Unanswered("it did not answer in time")
            allowed = min(2 * self._late.pop(key).took, _MOST_STRETCH * allowed)
        call = self._start(probe)
        if not call.done.wait(max(allowed, self.seconds)):
            self._late[key] = call
            self._replace_worker(0.0)
            raise Unanswered("it did not answer in time")
        if call.took > self.seconds:
            self._late[key] = call
        if call.error is not None:
            raise call.error
        return call.value  # type: ignore[no-any-return]

    def _start(self, probe: Callable[[], Any]) -> _Call:
        if len(self._late) >= _MOST_HUNG:
            self._late = {key: call for key, call in self._late.items() if not call.done.is_set()}
        if len(self._late) >= _MOST_HUNG:
            raise Unanswered("too many probes are hung")
        call = _Call(probe)
        try:
            self._worker.add(call.run)
        except RuntimeError as error:
            raise Unanswered("no thread could start") from error
        return call

    def _replace_worker(self, timeout: float) -> None:
        """The new worker starts no thread until it has a probe to run."""
        old, self._worker = self._worker, Worker("probe")
        old.close(timeout)

    def close(self) -> None:
        self._replace_worker(0.2)
