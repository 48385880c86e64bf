"""The rules for when a startup is ready and when it has failed. Pure."""

from __future__ import annotations

from typing import Literal

from .._diagnosis import endings
from .._model.evidence import Snapshot
from .._model.report import Report

# Beside the host's own word, what makes a world ready:
#   ranks    each has said so, or was armed by a hook and has exited cleanly;
#   command  each has said so. A clean exit counts only once the command that started it has ended well;
#   host     nothing.
ReadyBy = Literal["ranks", "command", "host"]

_GRACE_SEC = 0.2  # After a failure, for the news of what caused it.
_DOUBT_SEC = endings.DEATH_SHOWS_SEC + 0.05
LONGEST_GRACE_SEC = 5.0


def classify_exit(seen: Snapshot, ready_by: ReadyBy, *, is_stalled: bool) -> None:
    """Sets the stage of a rank that a hook armed. It never says ready, so it may end with nothing wrong."""
    if not seen.automatic or seen.stage != "starting" or seen.exit is None:
        return
    if seen.ended_by:
        # A program ends its workers when all has gone well, too. These are signs that it gave up.
        gave_up = seen.phase or seen.exit.signal == "SIGKILL" or is_stalled
        if ready_by == "command" and not gave_up:
            seen.stage = "exited"
    elif seen.exit.is_clean and ready_by == "ranks":
        seen.stage, seen.ready_sec = "ready", seen.elapsed_sec - (seen.ending_sec or 0.0)
        seen.ending_sec = None
    elif seen.exit.is_clean:
        seen.stage = "exited"


def still_awaited(ready_by: ReadyBy, *, ready: int, exited: int) -> str:
    """The note on a world that is not ready, though none of its ranks is starting any more."""
    did = [words for words, count in (("are ready", ready), ("have exited", exited)) if count]
    awaited = "--ready-url does not answer" if ready_by == "host" else "the command still runs"
    return f"All ranks {' or '.join(did)}, but {awaited}."


def grace(failure: Report, ready_by: ReadyBy, *, is_the_hosts: bool) -> tuple[float, bool]:
    """How long to wait for more news of a failure, and whether it may be logged meanwhile."""
    culprits = failure.findings[0].culprits
    if not culprits:  # News of one may be on its way. The host's error stands by itself.
        return _GRACE_SEC if is_the_hosts else _DOUBT_SEC, False
    first = failure.snapshots[culprits[0]]
    if endings.was_killed(first) and ready_by == "ranks":
        return _GRACE_SEC, False
    if endings.was_killed(first):  # If others go the same way, the command's status will tell more.
        is_one_of_several = sum(map(endings.was_killed, failure.snapshots)) > 1
        return LONGEST_GRACE_SEC if is_one_of_several else _DOUBT_SEC, False
    return (_DOUBT_SEC, False) if endings.is_in_doubt(first) else (_GRACE_SEC, True)
