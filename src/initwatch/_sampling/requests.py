"""Which threads wait for requests, and which have taken one and not finished it.

An idle server and a stuck one are both still. What tells them apart is that the stuck one's thread has left the
place where it waits for requests, while it is still inside the function that serves them.
"""

from __future__ import annotations

from collections.abc import Container

from .._diagnosis.summary import is_ready_for_input
from .._model.claims import Wait
from .._model.evidence import Snapshot, Stack, Thread
from .._waits.resolve import wait_of

_Calls = tuple[tuple[str, str], ...]  # A stack without its line numbers.


def _calls(frames: Stack) -> _Calls:
    return tuple((frame.file, frame.function) for frame in frames)


def _was_started_for_a_request(thread: Thread) -> bool:
    return any(
        frame.function == "finish_request" and frame.file.endswith("socketserver.py")
        for frame in thread.frames[:8]
    )


def _serving_calls(thread: Thread, wait: Wait, snapshot: Snapshot, reads_a_client: bool) -> _Calls | None:
    """If it waits for requests, the calls that it stays in while it serves one. An engine's serve for good."""
    if wait.kind in ("requests", "work"):
        return ()
    if reads_a_client or (wait.kind != "pipe" and is_ready_for_input(wait, snapshot, thread)):
        return _calls(thread.frames[:-1] or thread.frames)
    return None


class RequestWatch:
    def __init__(self) -> None:
        # By thread:
        self._serves_in: dict[int, _Calls] = {}
        self._taken_at: dict[int, float] = {}

    def mark(self, snapshot: Snapshot, reading_clients: Container[int], now: float) -> None:
        """Sets `awaits_requests` and `request_sec`. `reading_clients` are blocked on an accepted connection."""
        before, taken_at, self._serves_in, self._taken_at = self._serves_in, self._taken_at, {}, {}
        for thread in snapshot.threads:
            tid, wait = thread.tid, wait_of(thread)
            calls = _serving_calls(thread, wait, snapshot, tid in reading_clients)
            thread.awaits_requests, thread.request_sec = calls is not None, None
            # One accept() outside any loop does not make a server.
            is_once = wait.kind in ("accept", "socket") and not thread.is_in_loop
            known = [each for each in (before.get(tid), None if is_once else calls) if each is not None]
            if known:
                self._serves_in[tid] = min(known, key=len)
            serves_in = self._serves_in.get(tid)
            is_serving = serves_in is not None and _calls(thread.frames[: len(serves_in)]) == serves_in
            if calls is None and thread.frames and (is_serving or _was_started_for_a_request(thread)):
                self._taken_at[tid] = taken_at.get(tid, now)
                thread.request_sec = now - self._taken_at[tid]
