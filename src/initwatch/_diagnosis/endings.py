"""Ranks that died or raised, told apart from those that only followed.

The first to go is the cause, unless it followed something. A rank followed if its own parent or launcher
ended it, or if it raised over a lost peer and some peer did go first. A killed rank's sockets close a
moment before its death shows, so a death counts as first if it is seen up to `DEATH_SHOWS_SEC` later.
To keep that apart from the deaths that the error itself brings, as when the launcher ends the job, such
a rank stays in `fail()` for longer than that.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from .._base.formatting import phase_path, rank_list, seconds
from .._model.evidence import Exit, Snapshot
from .._model.report import Finding
from .._waits.resolve import place
from .wording import finding, says

DEATH_SHOWS_SEC = 0.6

_CONNECTION_LOST = re.compile(
    r"(?i)(connection|socket|pipe) (was )?(likely )?(closed|reset|aborted)|broken ?pipe|by (the )?(remote )?peer"
    r"|remote process exited|failed to recv|BrokenBarrier|ConnectionResetError|MPI_ERR_PROC_FAILED"
    r"|nccl(Remote|System)Error|communicator was aborted|^SignalException|DistNetworkError(?!.*(in use|listen))"
)
# The libraries whose connections lead to other ranks. Any other connection may lead anywhere.
_BETWEEN_RANKS = r"(?i)(gloo|nccl|Dist\w+Error|c10d|monitoredBarrier|MPI_ERR|BrokenBarrier)"
_GAVE_UP_WAITING = re.compile(rf"{_BETWEEN_RANKS}.*(timed? ?out|failed to pass)")
_LINGER_SEC = 5.0  # A teardown that takes longer is stuck.
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")
REQUESTS_TO_END = ("SIGTERM", "SIGINT", "SIGHUP")


def has_gone_wrong(seen: Snapshot) -> bool:
    if seen.stage == "failed":
        return True
    if seen.exit is None:
        return seen.stage == "starting" and not seen.automatic and (seen.ending_sec or 0.0) > _LINGER_SEC
    if seen.stage == "ready":
        # Before Linux 6.15 the status is often lost to the launcher. A clean exit would have run the exit
        # hook, which gives status 0, unless it was os._exit(), and that comes straight after disarm().
        lived_on = seen.elapsed_sec - (seen.ending_sec or 0.0) - (seen.ready_sec or 0.0) > _LINGER_SEC
        return bool(seen.exit.signal) or (seen.exit.status is None and lived_on)
    return seen.stage == "starting"


def _errors(seen: Snapshot) -> tuple[str, ...]:
    return () if seen.failure is None else (seen.failure.message, *seen.failure.causes)


def _lost_a_rank(seen: Snapshot) -> bool:
    return any(_CONNECTION_LOST.search(text) and re.search(_BETWEEN_RANKS, text) for text in _errors(seen))


def _lost_a_pipe(seen: Snapshot) -> bool:
    """Known by where it raised, since the end of a file gives EOFError too."""
    frames = seen.failure.frames if seen.failure else ()
    return bool(frames) and frames[-1].file.endswith("multiprocessing/connection.py")


def points_at_another_rank(seen: Snapshot) -> bool:
    """Its error says that another rank has gone, or never came."""
    return _lost_a_rank(seen) or any(map(_GAVE_UP_WAITING.search, _errors(seen)))


def may_be_second_hand(seen: Snapshot) -> bool:
    """Its error is one that a peer's going could have caused."""
    return (
        _lost_a_pipe(seen) or points_at_another_rank(seen) or any(map(_CONNECTION_LOST.search, _errors(seen)))
    )


def _was_asked_to_end(seen: Snapshot) -> bool:
    return seen.failure is None and seen.exit is not None and seen.exit.signal in REQUESTS_TO_END


def was_killed(seen: Snapshot) -> bool:
    """As a launcher kills every rank when one has gone, or has called MPI_Abort."""
    return seen.failure is None and seen.exit == Exit(signal="SIGKILL")


def is_in_doubt(seen: Snapshot) -> bool:
    """News of the other ranks may yet clear this one."""
    return may_be_second_hand(seen) or _was_asked_to_end(seen)


def how(end: Exit | None) -> str:
    if end is None:
        return "began to exit"
    if end.signal:
        return f"killed by {end.signal}" + (", out of memory (OOM)" if end.oom else "")
    return "ended, with an unknown status" if end.status is None else f"exited with status {end.status}"


def ended(end: Exit | None) -> str:
    """`was killed by SIGKILL`, `exited with status 1`"""
    return f"was {how(end)}" if end and end.signal else how(end)


def death(seen: Snapshot) -> Finding:
    end = seen.exit
    when = "after it was ready, but before the others were" if seen.stage == "ready" else "while it was armed"
    if end is not None and end.oom:
        step = "give it more memory, or load less at once; `dmesg` has the kernel's OOM report"
    elif end is not None and end.signal == "SIGKILL":
        step = f"find who sent SIGKILL on {seen.host}: the OOM killer (`dmesg`), the scheduler, or a person"
    elif end is not None and end.signal in (*_CRASHES, "SIGABRT"):
        step = "read this rank's stderr or core dump: native code crashed"
    elif end is not None and end.status == 0 and not seen.automatic and not seen.never_armed:
        step = "find why it left early; if it had finished starting, call initwatch.disarm() first"
    else:
        step = "read the last lines of this rank's own output, and the launcher's"
    summary = f"rank {seen.rank} died: {how(end)}"
    if seen.never_armed:
        when = "before it had armed"
        summary += f", {when}"
    evidence = [f"pid {seen.pid} on {seen.host} {ended(end)}, {when}"]
    if end is not None and end.oom:
        evidence.append("the kernel's count of OOM kills rose at that moment")
    return finding("died", [seen.rank], summary, evidence, step)


def _failure(group: list[Snapshot]) -> Finding:
    ranks, failure = [seen.rank for seen in group], group[0].failure
    if failure is None:
        summary = f"{says(ranks, 'is', 'are')} exiting without having finished initialization"
        evidence = ["it began to exit while armed, and its process lingers, as in MPI_Finalize"]
        return finding("failed", ranks, summary, evidence, "read this rank's own output, then end the job")
    last = failure.frames[-1] if failure.frames else None
    evidence = [
        f"{failure.message[:500]}" + (f", raised in {last.function} ({place(last)})" if last else ""),
        *(f"caused by {cause[:300]}" for cause in failure.causes[:2]),
    ]
    if failure.frames:
        evidence.append(
            "traceback: " + " > ".join(f"{each.function} ({place(each)})" for each in failure.frames[-8:])
        )
    step = "mend what the traceback shows; the other ranks cannot finish without this one"
    if points_at_another_rank(group[0]):
        step = "this error points at another rank, but none was seen to fail; read the other ranks' output"
    return finding("failed", ranks, f"{rank_list(ranks)} raised {failure.message[:200]}", evidence, step)


def _ago(seen: Snapshot) -> float:
    return seen.ending_sec or 0.0


def clean_exits(snapshots: Sequence[Snapshot]) -> list[str]:
    """Evidence for a failure that has no culprit."""
    left = sorted((seen for seen in snapshots if seen.stage == "exited"), key=_ago, reverse=True)
    by_themselves = [seen for seen in left if not seen.ended_by]
    lines = []
    if by_themselves:
        ranks = [seen.rank for seen in by_themselves]
        lead = _ago(by_themselves[0]) - _ago(left[1]) if left[1:] and left[0] is by_themselves[0] else 0.0
        first = f", rank {ranks[0]} first by {seconds(lead)}" if lead >= DEATH_SHOWS_SEC else ""
        lines.append(
            f"{rank_list(ranks)} had exited with no error{first}; so does a worker that catches its own"
        )
    if sent_away := [seen for seen in left if seen.ended_by]:
        lines.append(f"{says([s.rank for s in sent_away], 'was', 'were')} ended by {sent_away[0].ended_by}")
    return lines


def _ended_from_above(gone: list[Snapshot], snapshots: Sequence[Snapshot]) -> Finding:
    ranks, sender = [seen.rank for seen in gone if seen.ended_by], gone[0].ended_by
    summary = f"{says(ranks, 'was', 'were')} ended by the job itself, from {sender}"
    evidence = [f"{sender}, a parent or launcher, sent the signal before any rank had failed"]
    phases = {seen.phase for seen in gone if seen.ended_by and seen.phase}
    for phase in sorted(phases)[:3]:
        inside = [seen.rank for seen in gone if seen.phase == phase]
        evidence.append(f"{says(inside, 'was', 'were')} still in phase {phase_path(phase)}")
    step = "read that process's output for why it gave up"
    return finding("failed", [], summary, evidence + clean_exits(snapshots), step)


def _ended_together(group: list[Snapshot]) -> Finding:
    ranks, end = [seen.rank for seen in group], how(group[0].exit)
    spread_ms = max(round(1000 * (_ago(group[0]) - _ago(group[-1]))), 1)
    evidence = [f"they got the same signal within {spread_ms} ms, and no rank had failed before"]
    step = "read the launcher's output, which names a rank that called MPI_Abort; then the scheduler's"
    return finding("failed", [], f"{rank_list(ranks)} were ended together: {end}", evidence, step)


def _suspects(snapshots: Sequence[Snapshot], gone: list[Snapshot]) -> list[Snapshot]:
    """Ranks that are leaving or have left with no error. Their sockets have closed all the same.

    One that a hook armed may simply have finished. It is suspected only if all that went wrong is that
    others then missed a rank, and if it was early: when most have finished, the odd ones are those that went on.
    """
    leaving = [
        seen
        for seen in snapshots
        if seen.stage in ("starting", "exited") and seen.ending_sec is not None and not has_gone_wrong(seen)
    ]
    suspects = [seen for seen in leaving if not seen.automatic]
    complaints = [seen for seen in gone if _lost_a_rank(seen) or _lost_a_pipe(seen)]
    if complaints and all(may_be_second_hand(seen) or seen.ended_by for seen in gone):
        suspects += [seen for seen in leaving if seen.automatic and seen.ended_by]
        since = max(map(_ago, complaints)) - DEATH_SHOWS_SEC
        # A rank notes for itself when it begins to exit. Only a death is seen late.
        earlier = [
            seen
            for seen in leaving
            if seen.automatic
            and not seen.ended_by
            and _ago(seen) > since + (0.0 if seen.exit else DEATH_SHOWS_SEC)
        ]
        suspects += earlier if 2 * len(earlier) <= len(snapshots) else []
    return suspects


def endings(snapshots: Sequence[Snapshot]) -> list[Finding]:
    """The first to go, and those who raised by themselves. Empty if none has gone wrong."""
    gone = [seen for seen in snapshots if has_gone_wrong(seen)]
    if not gone:
        return []
    gone = sorted(gone + _suspects(snapshots, gone), key=_ago, reverse=True)
    first_hand = [seen for seen in gone if not seen.ended_by and not may_be_second_hand(seen)]
    if first_hand[:1] != gone[:1]:
        first_hand = [seen for seen in first_hand if _ago(gone[0]) - _ago(seen) < DEATH_SHOWS_SEC]
    first = (first_hand or gone)[0]
    together = [
        seen for seen in first_hand if seen.exit == first.exit and _ago(first) - _ago(seen) < DEATH_SHOWS_SEC
    ]
    if first.ended_by:
        return [_ended_from_above(gone, snapshots)]
    # When one rank is killed, the launcher kills the rest and says SIGKILL in its own status. Otherwise it killed all.
    if len(together) > 1 and (_was_asked_to_end(first) or (was_killed(first) and first.kill_unreported)):
        return [_ended_together(together)]
    findings = _own_faults(first, first_hand)
    blamed = {rank for each in findings for rank in each.culprits}
    if followed := [seen.rank for seen in gone if seen.rank not in blamed]:
        findings[0].evidence.append(f"{rank_list(followed)} ended or raised afterwards, as a consequence")
    return findings


def _own_faults(first: Snapshot, first_hand: list[Snapshot]) -> list[Finding]:
    died = first.failure is None and (first.exit is not None or not has_gone_wrong(first))
    findings = [death(first)] if died else []
    findings += [
        death(s)
        for s in first_hand[1:20]
        if s.exit and s.failure is None and (s.exit.oom or s.exit.signal in _CRASHES)
    ]
    raised: dict[object, list[Snapshot]] = {}
    for seen in [] if died else first_hand or [first]:
        if seen is first or (
            seen.failure is not None and (first.exit is None or _origin(seen) == _origin(first))
        ):
            raised.setdefault(_origin(seen), []).append(seen)
    return findings + [_failure(group) for group in list(raised.values())[:20]]


def _origin(seen: Snapshot) -> object:
    return seen.failure and (seen.failure.message.partition(":")[0], seen.failure.frames[-1:])
