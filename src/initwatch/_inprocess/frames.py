"""Gets at the frames of other threads, in the two situations where that could crash the process.

Before Python 3.12 any allocation can start a garbage collection. A finalizer can then release the GIL while
another thread's frame is half read, which deadlocks or crashes. So the collector is off during each such read.
The job must never see it off: a job that saves and restores the collector's state would keep ours for good.

`sys._current_frames()` also reads the threads of subinterpreters. From Python 3.12 those may run meanwhile, under a GIL
and with a heap of their own. So there it is not called while a subinterpreter exists.

Both need a check and a call with no thread switch in between. Python switches threads only between bytecodes, so
the steps are chained as built-in iterators, and one `next()` runs them all.
"""

from __future__ import annotations

import gc
import sys
from itertools import starmap, takewhile
from operator import attrgetter

from .._base import c_api

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

_caller_of = attrgetter("f_back")
# A function that gives the newest interpreter, and what it gives while there is only the main one.
_newest_interpreter: Callable[[], object] = int
_main_interpreter: object = 0


def prepare() -> None:
    """For one of the job's threads, before any of ours reads frames."""
    global _newest_interpreter, _main_interpreter
    if sys.version_info < (3, 12):
        return
    try:
        _main_interpreter = c_api.function("PyInterpreterState_Main", "P")()
        _newest_interpreter = c_api.function("PyInterpreterState_Head", "P")
    except c_api.UNAVAILABLE:
        _newest_interpreter, _main_interpreter = int, 0


def _choose(
    ask: Callable[[], object], answer: object, then: Iterator[Any], otherwise: Iterator[Any]
) -> Iterator[Any]:
    """An iterator that advances `then` if `ask()` gives `answer`, and else `otherwise`."""
    return map(next, map({answer: then}.get, iter(ask, None), [otherwise]))


def without_collection(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a built-in function that runs no Python code."""
    if sys.version_info >= (3, 12):
        return function(*arguments)
    call, not_yet_off = starmap(function, [arguments]), iter([()])
    off_and_on = zip(starmap(gc.disable, not_yet_off), call, starmap(gc.enable, [()]), strict=False)
    try:
        return next(_choose(gc.isenabled, True, off_and_on, zip([None], call, strict=False)))[1]
    except BaseException:
        if next(not_yet_off, None) is None:
            gc.enable()
        raise


def innermost() -> dict[int, FrameType]:
    """Each thread's innermost frame, by Python's id. Empty where a subinterpreter forbids that."""
    read = _choose(_newest_interpreter, _main_interpreter, iter(sys._current_frames, None), iter([{}]))
    return without_collection(next, read)  # type: ignore[no-any-return]


def outward(frame: FrameType) -> list[FrameType]:
    """This frame and its callers. The caller must not keep them: a frame keeps its locals alive, tensors included."""
    frames = [frame]
    without_collection(frames.extend, takewhile(bool, map(_caller_of, frames)))
    return frames


def locals_of(frame: FrameType) -> Any:
    return without_collection(getattr, frame, "f_locals")
