"""checkpoint(), phase() and pause(): all that the job's own threads ever do, and so all stores.

None of them wakes a thread or makes a system call. They write to the armed board, or nowhere.
"""

from __future__ import annotations

import functools
from time import monotonic

from .._base.native import RLock, get_ident
from .._base.settings import Settings, parse_period
from .shared_state import DONE, DONE_AT, FIRST_SLOT, INHERIT, OPEN, OPEN_AT, PAUSES, RING, SharedState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    _F = TypeVar("_F", bound=Callable[..., Any])

_GENERATOR, _COROUTINE = 0x20, 0x80  # Code flags; `inspect` is too slow to import.
_open_into, _open_size, _done_into, _done_size = OPEN.pack_into, OPEN.size, DONE.pack_into, DONE.size

# Written by arm(), disarm() and the fork hook; read by every thread.
_board: SharedState | None = None
_cells: Any = [0.0]
_pausing = RLock()


def point_at(board: SharedState | None) -> None:
    global _board, _cells, _pausing
    _pausing = RLock()  # After a fork the old one may be held for ever.
    _board, _cells = board, [0.0] if board is None else board.cells


def checkpoint() -> None:
    """Says that the startup has made progress, which moves the deadline."""
    # The clock is read before `_cells` is, and no thread switch falls between that and the store.
    _cells[0] = monotonic()


def _period_of(value: object) -> float:
    try:
        return parse_period(value, "stall_warn_sec")
    except ValueError:
        if Settings().disabled():
            return INHERIT
        raise


class phase:
    """Names a step of the startup, as `with` or as a decorator. Phases nest; both ends are checkpoints.

    `stall_warn_sec` is the period inside it.
    """

    __slots__ = ("_entered", "_name", "_period")

    def __init__(self, name: str, *, stall_warn_sec: float | str | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f'phase() takes a name, as in phase("load_weights"), not {name!r:.80}')
        self._name = name.encode("utf-8", "backslashreplace")
        self._period = INHERIT if stall_warn_sec is None else _period_of(stall_warn_sec)
        self._entered: list[tuple[SharedState, int, float] | None] = []

    def __enter__(self) -> None:
        board, entry = _board, None
        if board is not None:
            try:
                board.cells[0] = now = monotonic()
                slot = board.free.pop()
                _open_into(
                    board.memory, OPEN_AT + slot * _open_size, now, self._period, get_ident(), self._name
                )
                board.cells[FIRST_SLOT + slot] = next(board.opened)
                entry = board, slot, now
            except (IndexError, ValueError, TypeError):
                pass  # No slot is free, or another thread has just disarmed.
        self._entered.append(entry)

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        _cells[0] = now = monotonic()
        entry = self._entered.pop() if self._entered else None
        if entry is not None and entry[0] is _board:
            board, slot, start = entry
            try:
                if error is not None and board.raised_in[0] != id(error):
                    board.raised_in = id(error), [name for name, *_ in board.open_phases()]
                serial = next(board.closed)
                _done_into(board.memory, DONE_AT + serial % RING * _done_size, start, now, self._name, serial)
                board.cells[FIRST_SLOT + slot] = 0.0
                board.free.append(slot)
            except (ValueError, TypeError):
                pass  # Another thread has just disarmed.

    def _twin(self) -> phase:
        """One for each call of a decorated function, since calls overlap."""
        twin = phase("")
        twin._name, twin._period = self._name, self._period
        return twin

    def __call__(self, function: _F) -> _F:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._twin():
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            with self._twin():
                return (yield from function(*args, **kwargs))

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with self._twin():
                return await function(*args, **kwargs)

        flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
        wrapper = wait if flags & _COROUTINE else generate if flags & _GENERATOR else call
        return functools.wraps(function)(wrapper)  # type: ignore[return-value]


class pause:
    """`with pause():` makes no stall report inside. It nests, and leaving it is a checkpoint."""

    __slots__ = ("_entered",)

    def __init__(self) -> None:
        self._entered: list[SharedState | None] = []

    def __enter__(self) -> None:
        board = _board
        self._entered.append(board)
        _count_pause(board, 1)

    def __exit__(self, *_: object) -> None:
        _cells[0] = monotonic()
        _count_pause(self._entered.pop() if self._entered else None, -1)


def _count_pause(board: SharedState | None, step: int) -> None:
    with _pausing:
        if board is not None and board is _board:
            try:
                board.cells[PAUSES] += step
            except ValueError:
                pass  # Another thread has just disarmed.
