"""Ranks that died or raised, told apart from those that only followed.

The first to go is the cause, unless it followed something. A rank followed if its own parent or launcher
ended it, or if it raised over a lost peer and some peer did go first. A killed rank's sockets close a
moment before its death shows, so a death counts as first if it is seen up to `DEATH_SHOWS_SEC` later.
To keep that apart from the deaths that the error itself brings, as when the launcher ends the job, such
a rank stays in `fail()` for longer than that.
"""

from __future__ import annotations

from collections import defaultdict

from .._model.evidence import Exit, Snapshot
from .._model.report import CAUSES
from .._waits.errors import error_kind
from .model import Diagnosis, Group, JobState, ProcessState, blame

DEATH_SHOWS_SEC = 0.6
CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")
REQUESTS_TO_END = ("SIGTERM", "SIGINT", "SIGHUP")
_LINGER_SEC = 5.0  # A teardown that takes longer is stuck.
_MOST_FINDINGS = 20


def has_gone_wrong(snapshot: Snapshot) -> bool:
    if snapshot.stage == "failed":
        return True
    if snapshot.exit is None:
        return (
            snapshot.stage == "starting"
            and not snapshot.automatic
            and (snapshot.ending_sec or 0.0) > _LINGER_SEC
        )
    if snapshot.stage == "ready":
        # Before Linux 6.15 the status is often lost to the launcher. A clean exit would have run the exit
        # hook, which gives status 0, unless it was os._exit(), and that comes straight after disarm().
        lived_on = (
            snapshot.elapsed_sec - (snapshot.ending_sec or 0.0) - (snapshot.ready_sec or 0.0) > _LINGER_SEC
        )
        return bool(snapshot.exit.signal) or (snapshot.exit.status is None and lived_on)
    return snapshot.stage == "starting"


def ago(snapshot: Snapshot) -> float:
    """An ending with no time came before the watching began, and so before any that was seen."""
    return 1e9 if snapshot.ending_sec is None else snapshot.ending_sec


def points_at_another_rank(snapshot: Snapshot) -> bool:
    return error_kind(snapshot.failure) in ("lost_rank", "timed_out")


def may_be_second_hand(snapshot: Snapshot) -> bool:
    """Its error is one that the end of a peer could have caused."""
    return error_kind(snapshot.failure) != "own"


def _was_asked_to_end(snapshot: Snapshot) -> bool:
    return snapshot.failure is None and snapshot.exit is not None and snapshot.exit.signal in REQUESTS_TO_END


def was_killed(snapshot: Snapshot) -> bool:
    """As a launcher kills every rank when one has gone, or has called MPI_Abort."""
    return snapshot.failure is None and snapshot.exit == Exit(signal="SIGKILL")


def is_in_doubt(snapshot: Snapshot) -> bool:
    """News of the other ranks may yet clear this one."""
    return may_be_second_hand(snapshot) or _was_asked_to_end(snapshot)


def _suspects(ranks: Group, gone: Group) -> list[ProcessState]:
    """Ranks that are leaving or have left with no error. Their sockets have closed all the same.

    One that a hook armed may simply have finished. It is suspected only if all that went wrong is that
    others then missed a rank, and if it was early: when most have finished, the odd ones are those that went on.
    """
    ending = (
        state
        for state in ranks
        if state.snapshot.ending_sec is not None and not has_gone_wrong(state.snapshot)
    )
    leaving = [state for state in ending if state.snapshot.stage in ("starting", "exited")]
    suspects = [state for state in leaving if not state.snapshot.automatic]
    complaints = [
        ago(state.snapshot)
        for state in gone
        if error_kind(state.snapshot.failure) in ("lost_rank", "lost_pipe")
    ]
    if not complaints or any(_is_first_hand(state.snapshot) for state in gone):
        return suspects
    hooked, first_complaint = [state for state in leaving if state.snapshot.automatic], max(complaints)
    # A rank notes for itself when it begins to exit. Only a death is seen late.
    early = [
        state
        for state in hooked
        if not state.snapshot.ended_by
        and ago(state.snapshot) + (DEATH_SHOWS_SEC if state.snapshot.exit else 0.0) > first_complaint
    ]
    return (
        suspects
        + [state for state in hooked if state.snapshot.ended_by]
        + (early if 2 * len(early) <= len(ranks) else [])
    )


def _is_first_hand(snapshot: Snapshot) -> bool:
    return not snapshot.ended_by and not may_be_second_hand(snapshot)


def _origin(snapshot: Snapshot) -> object:
    """The type of its exception, and where that was raised."""
    return snapshot.failure and (snapshot.failure.message.partition(":")[0], snapshot.failure.frames[-1:])


def _has_crashed(snapshot: Snapshot) -> bool:
    """No launcher ends a rank this way, so each such death is a fault of its own."""
    return (
        snapshot.failure is None
        and snapshot.exit is not None
        and (snapshot.exit.oom or snapshot.exit.signal in CRASHES)
    )


def _own_faults(first: ProcessState, first_hand: Group) -> list[Diagnosis]:
    snapshot = first.snapshot
    crashes = [
        blame("died", [state]) for state in first_hand[1:_MOST_FINDINGS] if _has_crashed(state.snapshot)
    ]
    if snapshot.failure is None and (snapshot.exit is not None or not has_gone_wrong(snapshot)):
        return [blame("died", [first]), *crashes]
    raised = defaultdict(list)
    for state in first_hand or [first]:
        # Once the first has exited, other errors may come from that, unless they are the same as its own.
        is_own = snapshot.exit is None or _origin(state.snapshot) == _origin(snapshot)
        if state is first or (state.snapshot.failure is not None and is_own):
            raised[_origin(state.snapshot)].append(state)
    return (
        crashes
        + [blame("raised" if origin else "lingers", group) for origin, group in raised.items()][
            :_MOST_FINDINGS
        ]
    )


def first_to_go(job: JobState) -> list[Diagnosis]:
    """The first rank to go, and those that failed by themselves. Empty if none has gone wrong."""
    ranks = list(job.ranks.values())
    if not job.coverage.kernel:  # A log shows no ending but those that witnesses have logged.
        return [
            blame("quoted", [state])
            for state in ranks
            if state.quote and CAUSES[state.quote.cause] == "failed"
        ]
    gone = [state for state in ranks if has_gone_wrong(state.snapshot)]
    if not gone:
        return []
    gone = sorted(gone + _suspects(ranks, gone), key=lambda state: -ago(state.snapshot))
    first_hand = [state for state in gone if _is_first_hand(state.snapshot)]
    if first_hand[:1] != gone[:1]:
        first_hand = [
            state for state in first_hand if ago(gone[0].snapshot) - ago(state.snapshot) < DEATH_SHOWS_SEC
        ]
    first = (first_hand or gone)[0]
    snapshot = first.snapshot
    if snapshot.ended_by:
        return [Diagnosis("ended_by_parent", gone, [])]
    together = [
        state
        for state in first_hand
        if state.snapshot.exit == snapshot.exit and ago(snapshot) - ago(state.snapshot) < DEATH_SHOWS_SEC
    ]
    # When one rank is killed, the launcher kills the rest and says SIGKILL in its own status. Otherwise it killed all.
    if len(together) > 1 and (
        _was_asked_to_end(snapshot) or (was_killed(snapshot) and snapshot.kill_unreported)
    ):
        return [Diagnosis("ended_together", together, [])]
    found = _own_faults(first, first_hand)
    blamed = {rank for each in found for rank in each.culprits}
    found[0].related = [state for state in gone if state.rank not in blamed]
    return found
