"""One world among the several of a job: who has been placed in it, and how its reports are told apart."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from msgspec import structs

from .._base.safe_log import SafeLog
from .._diagnosis import endings
from .._diagnosis.wording import finding
from .._model.evidence import Exit, Snapshot
from .._model.report import Report
from .._store.job_folder import JobFolder
from .origin import Origin
from .outcome import ReadyBy
from .world import World


def exited_cleanly(seen: Snapshot) -> bool:
    end = seen.exit
    finished = seen.stage in ("ready", "exited") or (seen.automatic and seen.stage == "starting")
    return finished and end is not None and end.is_clean


class _Edited(SafeLog):
    def __init__(self, voice: SafeLog, edit: Callable[[str], str | None]) -> None:
        super().__init__(voice.logger)
        self._voice, self._edit = voice, edit

    def say(self, text: Any, *rest: Any, **options: Any) -> None:
        if (edited := self._edit(text)) is not None:
            self._voice.say(edited, *rest, **options)


class Attempt(World):
    def __init__(
        self,
        number: int,
        origin: Origin,
        world_size: int | None,
        period: float,
        voice: SafeLog,
        folder: JobFolder | None,
        began: float,
        *,
        ready_by: ReadyBy,
        notes: tuple[str, ...],
    ) -> None:
        self.number, self.origin = number, origin  # Number 0 stands in while there is no rank.
        self.meetings: set[str] = set()
        self.attempts: dict[str, int] = {}  # By host, since each host's torchrun counts for itself.
        self.twins: dict[int, Snapshot] = {}
        self.has_company = self.superseded = self.sealed = self._hushed = False
        self.ended_at: float | None = None
        self._claimed_size: int | None = None
        self._sessions: set[str] = set()
        self._job_folder = folder
        self._is_silenced = False
        super().__init__(
            world_size,
            period,
            _Edited(voice, self._edit),
            None,
            began,
            may_never_be_ready=ready_by != "host",
            ready_by=ready_by,
            notes=notes,
        )

    def _edit(self, record: str) -> str | None:
        was_hushed, self._hushed = self._hushed, self._waits_for_another_world()
        if (
            self._hushed
            or self._is_silenced
            or (was_hushed and self.report.state in ("progressing", "ready"))
            or self._was_shut_down()
        ):
            return None
        first, newline, others = record.partition("\n")
        return f"{first} [{self._label}]{newline}{others}" if self._label else record

    @property
    def _label(self) -> str:
        parts = [f"world {self.number}"] * self.has_company
        parts += [f"attempt {self.origin.attempt + 1}"] * bool(self.origin.attempt)
        return ", ".join(parts)

    def _waits_for_another_world(self) -> bool:
        """As a proxy does for its pool. That world's report has the answer."""
        report = self.report
        blameless = report.state == "stalled" and not any(each.culprits for each in report.findings)
        return blameless and report.world_size == 1 and self.has_company

    def _was_shut_down(self) -> bool:
        """A program that starts its own workers ends them with SIGTERM when all has gone well, too.

        This is for a parent that leaves no note of its signal, such as a shell.
        """
        snapshots = self.report.snapshots
        if self._ready_by == "host" or self.origin.family or self._host_error or self._stall_before:
            return False
        ends = {seen.exit.signal for seen in snapshots if seen.exit is not None and seen.stage != "exited"}
        return ends == {"SIGTERM"} and all(
            seen.automatic and not seen.phase and not seen.failure and "init_process_group" in seen.passed
            for seen in snapshots
        )

    def _save(self, report: Report, now: float) -> None:
        if self._folder is None and self._job_folder is not None:
            # This object was made after its world began.
            self._events[0]["time"] = time.time() - (time.monotonic() - self.roster.began)
            self._folder = self._job_folder.of_world(self.number)  # type: ignore[assignment]
        super()._save(report, now)

    def ask(self, now: float) -> Report:
        report = super().ask(now)
        if self.number == 0 and self.is_blind and report.state != "failed":
            report.findings = []  # Nothing says that there is a rank to wait for.
        if self._label:
            return structs.replace(report, notes=[*report.notes, f"this is {self._label}"])
        return report

    def holder(self, rank: int) -> Snapshot | None:
        entry = self.roster.entries.get(rank)
        return None if entry is None else entry.seen

    def member(self, process: tuple[str, int]) -> Snapshot | None:
        held = (entry.seen for entry in self.roster.entries.values())
        return next((seen for seen in held if (seen.host, seen.pid) == process), None)

    def has_room_for(self, seen: Snapshot, origin: Origin) -> bool:
        """For a rank that names another meeting place."""
        return (
            not (self.over or self.is_ending)
            and seen.rank not in self.roster.entries
            and self.attempts.get(seen.host, origin.attempt) == origin.attempt
            and len({seen.world_size, self._claimed_size} - {None}) <= 1
        )

    def admit(self, seen: Snapshot, origin: Origin) -> None:
        self.meetings.add(origin.meeting)
        self.attempts.setdefault(seen.host, origin.attempt)
        self._claimed_size = self._claimed_size or seen.world_size
        self._sessions.add(seen.session)

    def forget(self, rank: int) -> None:
        self._sessions.discard(self.roster.entries.pop(rank).seen.session)
        self.roster.ready.discard(rank)
        self.roster.exited.discard(rank)
        self._threaded.discard(rank)
        self._vanished.discard(rank)

    def evict(self, meeting: str) -> list[Snapshot]:
        held = [entry.seen for entry in self.roster.entries.values()]
        party = [seen for seen in held if Origin.parse(seen.world).meeting == meeting]
        for seen in party:
            self.forget(seen.rank)
        self.meetings.discard(meeting)
        return party

    def evict_twins(self) -> list[Snapshot]:
        party, self.twins = list(self.twins.values()), {}
        for seen in party:
            self.roster._extra.pop(seen.session, None)
        return party

    def give_up(self, now: float) -> None:
        """Its launcher has begun another attempt."""
        self.close(now)
        self.over = self.superseded = True
        self.is_undecided = False

    def supersede(self, now: float) -> None:
        """Another world has begun since this one ended. That may be the next step, or a retry."""
        if self.is_undecided:
            note = "All ranks have exited, and the command went on to another world."
            self.report, self._is_silenced = structs.replace(self.report, notes=[note]), True
            self._save(self.report, now)
        self.superseded = True

    def keep_verdict(self, note: str, now: float) -> None:
        """Ends it as it stands."""
        self.over, self.is_undecided = True, False
        self._notes.append(note)
        self.report = structs.replace(self.report, notes=list(self._notes))
        self._save(self.report, now)

    def command_failed(self, end: Exit, before: str, now: float, *, silently: bool) -> None:
        """`before` says what had not happened yet."""
        summary = f"the command {endings.ended(end)}{before}"
        evidence = [summary, *endings.clean_exits(self.roster.snapshots(now))]
        step = "read the command's own output above, from its first error"
        self._is_silenced = silently
        self.host_says_failed(finding("failed", [], summary, evidence, step), now)
        self.close(now)

    def release(self, keep_report: bool) -> set[str]:
        """Lets go of what a world that is over no longer needs. Returns its sessions."""
        sessions, self._sessions, self.twins = self._sessions, set(), {}
        if not keep_report:
            self.report = Report(self.report.state, self.report.elapsed_sec, self.report.world_size, [], [])
            for rank, entry in self.roster.entries.items():
                entry.seen, entry.finished = Snapshot(rank), ()
            if self._job_folder is not None:
                self._job_folder.release(self.number)
        return sessions
