"""Runs probes under a time limit, so that a hung mount costs one missing fact."""

from __future__ import annotations

from _queue import SimpleQueue  # gevent replaces the one in `queue`.
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any, TypeVar

from .._base.threads import Event, OwnThread, wait_for_end

_T = TypeVar("_T")
_MOST_HUNG = 24
_MOST_STRETCH = 8  # Times the limit, for a probe that is known to be slow.


class Unanswered(OSError):
    """The probe has not returned."""


class _Call:
    def __init__(self, probe: Callable[[], Any]) -> None:
        self.probe = probe
        self.done = Event()
        self.took = 0.0
        self.value: Any = None
        self.error: Exception | None = None


def _serve(calls: SimpleQueue[_Call | None]) -> None:
    while (call := calls.get()) is not None:
        began = monotonic()
        try:
            call.value = call.probe()
        except Exception as error:
            call.error = error
        call.took = monotonic() - began
        call.done.set()


class Limiter:
    """For one calling thread. A hung probe keeps its worker, and its key is not run again until it returns.

    What a probe returns late is about some earlier moment, and is dropped. The next call with that key
    is given more time instead, so that a probe which is always slow still answers.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._calls: SimpleQueue[_Call | None] | None = None
        self._worker: OwnThread | None = None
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
            self._dismiss()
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
        if self._calls is None:
            calls: SimpleQueue[_Call | None] = SimpleQueue()
            worker = OwnThread("probe", lambda: _serve(calls))
            try:
                worker.start()
            except RuntimeError as error:
                raise Unanswered("no thread could start") from error
            self._calls, self._worker = calls, worker
        call = _Call(probe)
        self._calls.put(call)
        return call

    def _dismiss(self) -> None:
        if self._calls is not None:
            self._calls.put(None)
        self._calls = self._worker = None

    def close(self) -> None:
        worker = self._worker
        self._dismiss()
        wait_for_end(worker, 0.2)
