"""What the script around a rank shows of whether anybody needs that rank. Pure.

A launcher may start a script, and then every Python program in it inherits a rank's variables: a probe, a step that
prepares data, a sidecar, and the real rank. Until such a process joins a group it is `unproven`. Its place in the
world counts as vacant

- while it runs beside the real ranks, or in the background, and the script does not wait for it;
- once it has exited and the script has gone on to other work;
- for a while after it has failed, since the script may handle that.

A rank that has yet to come is not late while its script works.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct, structs

from .._base.origin import Origin
from .._diagnosis.endings import has_gone_wrong
from .._diagnosis.relatives import is_left_in_the_background
from .._model.evidence import Exit, Snapshot
from .processes import Key

HANDLED_SEC = 60.0  # The longest that a script is given to go on after a failure.
LINGER_SEC = 5.0  # No script can go on while the ranks of a failed step still run.
_JOINING = frozenset({"init_process_group", "MPI_Init"})
_NOTICED_SEC = 1.0  # A busy witness may notice an exit this much later.
_NEAR = 2  # Ancestors: a script, and the subshell that it may have made.


def is_unproven(snapshot: Snapshot) -> bool:
    has_joined = snapshot.all_joined or not _JOINING.isdisjoint((*snapshot.phase, *snapshot.passed))
    return snapshot.automatic and not has_joined and Origin.parse(snapshot.world).is_inherited


def share_a_script(one: Snapshot, other: Snapshot) -> bool:
    return one.host == other.host and any(
        not set(first.ancestors[:1]).isdisjoint(second.ancestors[:_NEAR])
        for first, second in ((one, other), (other, one))
    )


def patience(period: float) -> float:
    return min(max(period, 2.0), HANDLED_SEC) if period else HANDLED_SEC


def _work_ages(process: Snapshot) -> list[float]:
    return [
        signal.age for signal in process.progress if signal.kind != "unmeasured" and not signal.is_unawaited
    ]


def ended_at(gone: Snapshot) -> float:
    """The earliest that it may have ended, by its host's clock."""
    return gone.armed_at + max(gone.elapsed_sec - gone.unwatched_sec - _NOTICED_SEC, 0.0)


def has_gone_on(gone: Snapshot, others: Iterable[Snapshot]) -> bool | None:
    """Whether the command is at work that it began after this rank ended. None: a new process is yet to be looked at.

    A launcher is busy for a moment as it reports a failure, so an ancestor's own work counts only later.
    A `sleep` may come before a retry, or keep a failed container alive, so it is no work.
    """
    since = ended_at(gone)
    script = gone.ancestors[0] if gone.ancestors and Origin.parse(gone.world).is_inherited else None
    answer: bool | None = False
    for process in others:
        if process.host != gone.host or {process.pid, *process.ancestors}.isdisjoint(gone.ancestors):
            continue
        seen_at = process.armed_at + process.elapsed_sec - process.sample_age
        # A script that waits for its step starts nothing else meanwhile.
        is_next_step = script in process.ancestors and process.armed_at > gone.armed_at
        if process.armed_at < since and not is_next_step:
            is_ancestor = process.pid in gone.ancestors
            if is_ancestor and any(seen_at - age > since + LINGER_SEC for age in _work_ages(process)):
                return True
        elif not process.threads:
            answer = None
        elif process.threads[0].frames or process.threads[0].blocked != "sleep":
            return True
    return answer


def _wait_for_scripts(ranks: list[Snapshot], by_pid: Mapping[Key, Snapshot]) -> None:
    """Only the first process of a script is asked: it shows the work of its foreground, and not that of a sidecar."""
    for script in by_pid.values():
        number = script.script_of
        if number is None or number >= len(ranks) or ranks[number].liveness != "unseen":
            continue
        parents = (by_pid.get((script.host, pid)) for pid in script.ancestors[:1])
        if not any(parent and parent.script_of == number for parent in parents):
            ages = (ranks[number].silent_sec, script.looked_sec, *_work_ages(script))
            ranks[number] = structs.replace(ranks[number], silent_sec=min(ages))


class _Place(Struct):
    """What is remembered of one unproven process. Times are the world's."""

    is_beside_ranks: bool = False
    is_aside: bool = False
    aside_at: float | None = None  # When it was last seen to be needed by nobody.
    vacant_since: float = 0.0
    has_gone_on: bool = False  # The script has, since this process ended.


class Scripts:
    def __init__(self, period: float, *, owes_readiness: bool, is_under_a_command: bool) -> None:
        self._period, self._owes_readiness = period, owes_readiness
        self._is_under_a_command = is_under_a_command
        self._places: dict[str, _Place] = {}  # By session.
        self.bad_end: Exit | None = None  # The command's, once it has failed.
        self.is_restarted = (
            False  # The launcher has begun another attempt, so no script has handled anything.
        )
        self.are_all_vacant = False  # No rank that has been heard is both alive and needed.
        self.handled: list[Snapshot] = []  # Failures after which the script has gone on.
        self.pending: list[Snapshot] = []  # Those after which it still may.

    def vacate(
        self,
        ranks: list[Snapshot],
        unproven: Collection[int],
        others: Sequence[Snapshot],
        above_real_ranks: Collection[Key],
        elapsed: float,
    ) -> None:
        """Changes `ranks`, so that a vacant place shows a rank that has yet to come."""
        known, self._places, self.handled, self.pending = self._places, {}, [], []
        by_pid = {(process.host, process.pid): process for process in others}
        real = [rank for rank in ranks if rank.pid and rank.rank not in unproven]
        have_all_exited = all(rank.stage in ("exited", "ready") for rank in ranks)
        needed = len(real)
        for rank in (ranks[number] for number in unproven if number < len(ranks)):
            place = self._places[rank.session] = known.get(rank.session) or _Place()
            if rank.exit is None and rank.failure is None:
                self._follow_the_living(rank, place, by_pid, above_real_ranks, elapsed)
                is_vacant = place.is_aside
                needed += not is_vacant
                if place.aside_at is not None:  # Its clock starts when the script begins to wait for it.
                    looked_sec = min(rank.looked_sec, elapsed - place.aside_at)
                    ranks[rank.rank] = structs.replace(rank, looked_sec=looked_sec)
            else:
                is_vacant = self._follow_the_gone(rank, place, real, others, elapsed)
                is_vacant &= place.is_aside or not have_all_exited
            if is_vacant:
                absent_sec = elapsed - place.vacant_since
                ranks[rank.rank] = Snapshot(
                    rank.rank, liveness="unseen", period=self._period, silent_sec=absent_sec
                )
        self.are_all_vacant = bool(self._places) and not needed
        if any(Origin.parse(rank.world).is_inherited for rank in real[:1]) or unproven:
            _wait_for_scripts(ranks, by_pid)

    def _follow_the_living(
        self,
        rank: Snapshot,
        place: _Place,
        by_pid: dict[Key, Snapshot],
        above_real_ranks: Collection[Key],
        elapsed: float,
    ) -> None:
        near = [by_pid[rank.host, pid] for pid in rank.ancestors[:_NEAR] if (rank.host, pid) in by_pid]
        awaited = {pid for script in near[:1] for thread in script.threads[:1] for pid in thread.awaits}
        place.is_beside_ranks |= any((rank.host, pid) in above_real_ranks for pid in rank.ancestors[:1])
        # A script may start its server in the background, and then poll it.
        may_be_polled = rank.phase or self._owes_readiness
        is_left = not may_be_polled and any(is_left_in_the_background(script, rank) for script in near)
        was_aside = place.is_aside
        place.is_aside = is_left or (place.is_beside_ranks and awaited != {rank.pid})
        if place.is_aside:
            place.aside_at = elapsed
            place.vacant_since = place.vacant_since if was_aside else elapsed

    def _follow_the_gone(
        self,
        rank: Snapshot,
        place: _Place,
        real: Sequence[Snapshot],
        others: Sequence[Snapshot],
        elapsed: float,
    ) -> bool:
        """Returns whether its place is vacant."""
        if place.is_aside:
            return True
        of_its_script = (other for other in others if other.script_of in (None, rank.rank))
        goes_on = rank.exit is not None and has_gone_on(rank, of_its_script)
        place.has_gone_on |= bool(goes_on)
        place.vacant_since = elapsed - (rank.ending_sec or 0.0)
        is_unknown = goes_on is None and self.bad_end is None and not self.is_restarted
        if not has_gone_wrong(rank):
            return place.has_gone_on or is_unknown
        if is_vacant := is_unknown or self._may_be_handled(rank, place, real, others):
            (self.handled if place.has_gone_on else self.pending).append(rank)
        return is_vacant

    def _may_be_handled(
        self, failed: Snapshot, place: _Place, real: Sequence[Snapshot], others: Sequence[Snapshot]
    ) -> bool:
        ago = failed.ending_sec or 0.0
        if place.has_gone_on:  # A script may clean up, and then exit with the status of the step that failed.
            return self.bad_end is None or self.bad_end != failed.exit or ago > HANDLED_SEC
        if self.bad_end is not None or self.is_restarted or any(map(has_gone_wrong, real)):
            return False
        if failed.exit is None:
            return ago < LINGER_SEC
        # On a host whose processes are not watched, only a real rank that is kept waiting shows that nothing goes on.
        can_tell = real or not self._is_under_a_command or any(other.host == failed.host for other in others)
        return not can_tell or ago < patience(self._period)
