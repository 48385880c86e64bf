"""The rules for when a startup is ready and when it has failed. Pure."""

from __future__ import annotations

from typing import Literal

from .._diagnosis import endings
from .._model.evidence import Snapshot
from .._model.report import Finding, Report

# The host program can always declare a world ready. This says what else makes it so:
#   ranks    every rank has said that it is ready, or was armed by a hook and has exited cleanly;
#   command  every rank has said so. A clean exit counts only once the whole command has ended well;
#   host     nothing else, as with --ready-url.
ReadyBy = Literal["ranks", "command", "host"]

# The first failure that we hear of may be the effect of another, so the verdict waits a little for more.
_GRACE_SEC = 0.2
_DOUBT_SEC = endings.DEATH_SHOWS_SEC + 0.05  # Long enough for a peer's death to show.
LONGEST_GRACE_SEC = 5.0
_AWAITED = {
    "host": "--ready-url does not answer",
    "command": "the command still runs",
    "ranks": "not every exit status could be seen",
}


def classify_exit(snapshot: Snapshot, ready_by: ReadyBy, *, is_stalled: bool) -> None:
    """Sets the stage of an exited rank that a hook armed. Such a rank never says ready, even if all went well."""
    if not snapshot.automatic or snapshot.stage != "starting" or snapshot.exit is None:
        return
    if snapshot.ended_by:
        # A parent also signals its workers to end after a good run. These are the signs that it gave up instead.
        gave_up = snapshot.phase or snapshot.exit.signal == "SIGKILL" or is_stalled
        if ready_by == "command" and not gave_up:
            snapshot.stage = "exited"
    elif (
        snapshot.exit.is_clean and ready_by == "ranks" and snapshot.pid != 1
    ):  # Pid 1's status is never seen.
        snapshot.stage, snapshot.ready_sec = "ready", snapshot.elapsed_sec - (snapshot.ending_sec or 0.0)
        snapshot.ending_sec = None
    elif snapshot.exit.is_clean:
        snapshot.stage = "exited"


def still_awaited(ready_by: ReadyBy, ready: int, exited: int) -> str:
    """The note on a world that is not ready, though none of its ranks is starting any more."""
    did = [words for words, count in (("are ready", ready), ("have exited", exited)) if count]
    return f"All ranks {' or '.join(did)}, but {_AWAITED[ready_by]}."


def grace(failure: Report, ready_by: ReadyBy, host_error: Finding | None) -> tuple[float, bool]:
    """How long to wait for more news of a failure, and whether it may be logged meanwhile."""
    culprits = failure.findings[0].culprits
    if not culprits:  # A culprit may yet be reported. An error from the host needs none.
        return _GRACE_SEC if host_error else _DOUBT_SEC, False
    if failure.findings[0].cause not in ("died", "failed"):  # Others timed out, and more samples are coming.
        return _DOUBT_SEC, False
    first = failure.snapshots[culprits[0]]
    if endings.was_killed(first) and ready_by == "ranks":
        return _GRACE_SEC, False
    if endings.was_killed(first):  # If several were killed, the command's exit status decides the blame.
        is_one_of_several = sum(map(endings.was_killed, failure.snapshots)) > 1
        return LONGEST_GRACE_SEC if is_one_of_several else _DOUBT_SEC, False
    return (_DOUBT_SEC, False) if endings.is_in_doubt(first) else (_GRACE_SEC, True)
