"""libzmq aborts the whole process when it finds no descriptor or no thread, so make sure of some first."""

from __future__ import annotations

import os

from .._base.threads import Event, OwnThread, wait_until

_DESCRIPTORS = 16
_THREADS = 4  # It takes two, and its owner one.


class Exhausted(OSError):
    pass


def _try_descriptors() -> None:
    spare: list[int] = []
    try:
        while len(spare) < _DESCRIPTORS:
            spare.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        raise Exhausted(f"too few file descriptors are left: {error.strerror}") from None
    finally:
        for descriptor in spare:
            os.close(descriptor)


def _try_threads() -> None:
    spare: dict[OwnThread, Event] = {}
    try:
        while len(spare) < _THREADS:
            done = Event()
            thread = OwnThread("headroom", done.wait)
            thread.start()
            spare[thread] = done
    except RuntimeError:
        raise Exhausted("too few threads can start") from None
    finally:
        for done in spare.values():
            done.set()
        wait_until(lambda: not any(map(_is_counted, spare)), 1.0)


def _is_counted(thread: OwnThread) -> bool:
    """The kernel counts a thread for a moment after its last line."""
    return thread.is_alive() or os.path.exists(f"/proc/self/task/{thread.native_id}")


def make_sure_of_headroom() -> None:
    _try_descriptors()
    _try_threads()
