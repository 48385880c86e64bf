"""One world among the several of a job: which ranks are placed in it, and which of its records are logged."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import structs

from .._base.origin import Origin
from .._base.safe_log import SafeLog
from .._diagnosis.endings import clean_exits, ended
from .._model.evidence import Exit, Snapshot
from .._model.report import Finding, Report
from .._output.folder.job_folder import JobFolder
from .._output.overview import apparent_state
from .outcome import ReadyBy
from .world import World

if TYPE_CHECKING:
    from .job import Job

_NO_RANK = "No rank has started yet."


def exited_cleanly(snapshot: Snapshot) -> bool:
    end = snapshot.exit
    finished = snapshot.stage in ("ready", "exited") or (snapshot.automatic and snapshot.stage == "starting")
    return finished and end is not None and end.is_clean


class Attempt(World):
    def __init__(
        self,
        number: int,
        origin: Origin,
        world_size: int | None,
        period: float,
        log: SafeLog,
        folder: JobFolder | None,
        began: float,
        ready_by: ReadyBy,
        job: Job,
    ) -> None:
        # Number 0 is the placeholder, until the first rank arrives.
        self.number, self.origin = number, origin
        self.meetings: set[str] = set()  # The rendezvous addresses that its ranks name.
        self.attempts: dict[str, int] = {}  # By host, since each host's torchrun counts restarts for itself.
        self.second_claims: dict[int, Snapshot] = {}  # By rank: another process that says it is that rank.
        self.is_one_of_several = False
        self.sealed = False  # It admits no more ranks.
        self.has_outside = False  # Some rank in it is, or was, watched from outside.
        self.ended_at: float | None = None
        self._claimed_size: int | None = None
        self._sessions: set[str] = set()
        self._job_folder, self._job = folder, job
        self._is_silenced = self._has_muted_a_stall = False
        self.logged_state = ""  # That of its last record, if it has logged any.
        # With no rank heard and no size given, nothing says that there is a rank to wait for.
        expects_no_rank = number == 0 and world_size is None
        super().__init__(
            world_size,
            period,
            log,
            folder.add_world(number) if folder else None,
            began,
            may_never_be_ready=ready_by != "host",
            ready_by=ready_by,
            notes=(_NO_RANK,) if expects_no_rank else (),
            is_blind=expects_no_rank,
            is_brief=True,
            keep_watching=job.keep_watching,
            listener=job.listener,
        )

    @property
    def label(self) -> str:
        world = f"world {self.number}" if self.is_one_of_several else ""
        attempt = f"attempt {self.origin.attempt + 1}" if self.origin.attempt else ""
        return ", ".join(filter(None, (world, attempt)))

    @property
    def is_repeated(self) -> bool:
        return self._job.is_told_by_another(self)

    def _begin_serving(self, now: float) -> None:
        super()._begin_serving(now)
        self._notes = [note for note in self._notes if note != _NO_RANK]  # A server need not have any.

    def _other_processes(self, now: float) -> list[Snapshot]:
        return self._job.other_processes(self, now)

    def _has_other_worlds(self) -> bool:
        return self._job.has_worlds_beside(self)

    def _unsearched_sec(self, now: float) -> float:
        return self._job.unsearched_sec(now)

    def _first_process_to_raise(self, now: float) -> Snapshot | None:
        return self._job.first_process_to_raise(self, now)

    def _say(self, record: str, fields: dict[str, object] | None = None) -> None:
        # If a stall was not logged, its clearing is not either.
        state, is_muted = apparent_state(self.report), self.is_repeated
        clears_muted_stall = self._has_muted_a_stall and state not in ("stalled", "failed")
        self._has_muted_a_stall = is_muted and state == "stalled"
        if not (is_muted or clears_muted_stall or self._is_silenced or self._was_shut_down()):
            self.logged_state = state
            super()._say(record, fields)

    def become_ready_silently(self, now: float) -> None:
        """A failure that was already under way is still logged."""
        was_silenced, self._is_silenced = self._is_silenced, self._is_silenced or not self.is_ending
        self.host_says_ready(now)
        self._is_silenced = was_silenced

    def _was_shut_down(self) -> bool:
        """Whether the ranks seem to have been ended by their parent after a good run, which is not worth a record.

        A Python parent leaves a note when it signals a worker. This covers the others, such as a shell.
        """
        snapshots = self.report.snapshots
        if self._ready_by == "host" or self.origin.family or self._host_error or self._last_stall.findings:
            return False
        ends = {
            snapshot.exit.signal
            for snapshot in snapshots
            if snapshot.exit is not None and snapshot.stage != "exited"
        }
        return ends == {"SIGTERM"} and all(
            snapshot.automatic
            and not snapshot.phase
            and not snapshot.failure
            and "init_process_group" in snapshot.passed
            for snapshot in snapshots
        )

    def ask(self, now: float) -> Report:
        report = super().ask(now)
        if self.number == 0 and self.is_blind and report.state != "failed" and not report.processes:
            report.findings = []  # Provisional ones would blame a rank 0 that may not exist.
        if self.label:
            return structs.replace(report, notes=[*report.notes, f"this is {self.label}"])
        return report

    def holder(self, rank: int) -> Snapshot | None:
        entry = self.roster.entries.get(rank)
        return None if entry is None else entry.snapshot

    def member(self, process: tuple[str, int]) -> Snapshot | None:
        return next((held for held in self.roster.held() if (held.host, held.pid) == process), None)

    def has_room_for(self, snapshot: Snapshot, origin: Origin) -> bool:
        """Whether a rank that names another rendezvous address could still be one of this world's."""
        return (
            not (self.over or self.is_ending)
            and snapshot.rank not in self.roster.entries
            and self.attempts.get(snapshot.host, origin.attempt) == origin.attempt
            and len({snapshot.world_size, self._claimed_size} - {None}) <= 1
        )

    def admit(self, snapshot: Snapshot, origin: Origin) -> None:
        self.meetings.add(origin.meeting)
        self.attempts.setdefault(snapshot.host, origin.attempt)
        self._claimed_size = self._claimed_size or snapshot.world_size
        self._sessions.add(snapshot.session)
        self.has_outside |= snapshot.outside

    def forget(self, rank: int) -> None:
        self._sessions.discard(self.roster.remove(rank).session)
        self._thread_witnessed.forget(rank)

    def evict(self, meeting: str) -> list[Snapshot]:
        """Removes and returns the ranks that name this rendezvous address."""
        evicted = [held for held in self.roster.held() if Origin.parse(held.world).meeting == meeting]
        for snapshot in evicted:
            self.forget(snapshot.rank)
        self.meetings.discard(meeting)
        return evicted

    def evict_second_claims(self) -> list[Snapshot]:
        evicted, self.second_claims = list(self.second_claims.values()), {}
        for snapshot in evicted:
            self.roster.remove_extra(snapshot.session)
        return evicted

    def give_up(self, now: float) -> None:
        """Ends this world, because its launcher has begun another attempt."""
        self.close(now)
        self.over = self.superseded = True
        self.is_undecided = False

    def supersede(self, now: float) -> None:
        """Another world has begun since this one ended. That may be the next step, or a retry."""
        if self.is_undecided:
            note = "All ranks have exited, and the command went on to another world."
            self.report = structs.replace(self.report, state="starting", findings=[], notes=[note])
            self._is_silenced = True
            self._save(now)
        self.superseded = True

    def end_with_note(self, note: str, now: float) -> None:
        """Ends this world with the verdict that it has now."""
        self.over, self.is_undecided = True, False
        self._add_note(note)
        self._save(now)

    def command_failed(self, end: Exit, before: str, now: float, *, silently: bool) -> None:
        """Fails this world for the command's exit. `before` ends the summary, as in " before URL answered"."""
        summary = f"the command {ended(end)}{before}"
        evidence = [summary, *clean_exits(self.roster.snapshots(now))]
        step = "read the command's own output above, from its first error"
        self._is_silenced = silently
        self.host_says_failed(Finding("failed", [], [], summary, evidence, step), now)
        self.close(now)

    def release(self, keep_report: bool) -> set[str]:
        """Frees the memory that a world no longer needs once it is over. Returns its sessions."""
        sessions, self._sessions, self.second_claims = self._sessions, set(), {}
        if not keep_report:
            self.report = Report(self.report.state, self.report.elapsed_sec, self.report.world_size, [], [])
            for rank, entry in self.roster.entries.items():
                entry.snapshot, entry.finished = Snapshot(rank), ()
            if self._job_folder is not None:
                self._job_folder.release(self.number)
        return sessions
