"""Finds the ranks of which a log holds only a part of a dump.

A paste may begin or end in the middle of a stack. What is left of a waiting rank's stack then looks like a rank
that is somewhere else, and that would make it the culprit. So a stack that is the beginning or the end of
another rank's counts as not seen.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from itertools import islice

from .._diagnosis.waits.places import is_native, positions
from .._diagnosis.waits.resolve import wait_of
from .._diagnosis.waits.rules import is_idle
from .._model.claims import PEER_KINDS
from .._model.evidence import Snapshot, Stack, Thread

_MOST_COMPARED = 256
_NATIVE_ROOT = re.compile(r"^(main|_start|start_thread)$|Py")
# Where threads other than the main one begin: Python's own, and initwatch's.
_THREAD_STARTS = ("threading.py", "_base/threads.py")


def _is_background(frames: Stack) -> bool:
    return bool(frames) and frames[0].file.endswith(_THREAD_STARTS)


def _lacks_its_root(frames: Stack) -> bool:
    """For a debugger's stack, which lists the outermost frames last."""
    return (
        bool(frames)
        and is_native(frames[0])
        and not any(_NATIVE_ROOT.search(each.function) for each in frames)
    )


def cut_off(snapshots: Collection[Snapshot], may_lack_top: Callable[[Thread], bool]) -> set[int]:
    waiting: dict[Stack, None] = {}
    others = []
    for snapshot in snapshots:
        found = [thread.frames for thread in snapshot.threads if wait_of(thread).kind in PEER_KINDS]
        waiting.update(dict.fromkeys(found))
        if snapshot.threads and not found:
            others.append(snapshot)
    threads = [thread for snapshot in snapshots for thread in snapshot.threads]
    background = {thread.frames: None for thread in threads if _is_background(thread.frames)}
    whole = [
        [positions(frames) for frames in islice(stacks, _MOST_COMPARED)] for stacks in (waiting, background)
    ]
    lengths = {len(thread.frames) for snapshot in others for thread in snapshot.threads}
    outer_parts = {stack[:length] for stack in whole[0] for length in lengths}
    inner_parts = {stack[-length:] for stack in whole[0] + whole[1] for length in lengths}

    def is_part(thread: Thread) -> bool:
        if _lacks_its_root(thread.frames) and not all(map(_lacks_its_root, waiting)):
            return True
        if thread.native:  # Its innermost frames are there, and they show no wait for other ranks.
            return False
        # torch's decorator does nothing but call on, so a stack that ends there has lost a line.
        ends_early = may_lack_top(thread) or any(
            each.file.endswith("c10d_logger.py") for each in thread.frames[-1:]
        )
        is_unfinished = ends_early and wait_of(thread).kind == "unknown"
        return positions(thread.frames) in inner_parts or (
            is_unfinished and positions(thread.frames) in outer_parts
        )

    def is_secondary(thread: Thread) -> bool:
        return not thread.lead and (
            _is_background(thread.frames) or is_idle(thread.frames) or is_part(thread)
        )

    shows_main_threads = any(thread.lead for thread in threads)
    return {
        snapshot.rank
        for snapshot in others
        if is_part(snapshot.threads[0]) or (shows_main_threads and all(map(is_secondary, snapshot.threads)))
    }
