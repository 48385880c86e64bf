"""A thread's stack as plain data: what the rank sends to its witness, and what py-spy's output is turned into."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    RawFrames = list[tuple[str, int, str]]  # File, line and function, outermost first.

    class RawThread(TypedDict):
        name: str
        ident: int  # Python's id, or 0.
        tid: int  # The kernel's id, or 0.
        daemon: bool
        cpu: float | None  # Its CPU time by its own clock.
        frames: RawFrames
        facts: dict[str, str]  # As in `Thread.facts`.


MOST_THREADS = 512
_OUTERMOST, _INNERMOST = 40, 160  # Frames kept of a deeper stack.


def shortened(frames: RawFrames) -> RawFrames:
    cut = len(frames) - _OUTERMOST - _INNERMOST
    if cut <= 1:
        return frames
    return [*frames[:_OUTERMOST], ("...", 0, f"({cut} frames left out)"), *frames[-_INNERMOST:]]
