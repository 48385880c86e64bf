"""One world's startup as it unfolds: from the roster to a verdict, the log and the report folder.

`take` stores a rank's snapshot, and `tick` evaluates the roster when something has changed or is due. Stalls
are looked for only once a period has passed. Two kinds of verdict are not final at first:

- A new stall must hold for one round of snapshots, since the ranks report at different moments.
- A failure stays open for a short grace, since its real cause may be reported a moment later.

With `keep_watching` a world does not end at readiness: `serving` then finds its stalls.

A world has no thread of its own. Whoever calls it holds the poller's lock.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from msgspec import structs

from .._base.formatting import clean
from .._base.safe_log import SafeLog
from .._base.settings import look_interval
from .._diagnosis import endings, ras, stage, timeouts
from .._diagnosis.model import Owed
from .._diagnosis.ras import note_if_withheld
from .._diagnosis.summary import may_be_a_cause
from .._diagnosis.verdict import diagnose, failure_of_process, state_of
from .._model.evidence import Snapshot
from .._model.report import Finding, Report, watched_processes
from .._output import text
from .._output.folder import layout
from .._output.folder.job_folder import WorldWriter
from .._output.folder.writer import FolderWriter
from .._output.overview import apparent_state
from . import outcome, overdue
from .announcer import Announcer, log_fields, verdict_of
from .last_stall import LastStall
from .outcome import ReadyBy
from .processes import adopt_workers
from .recording import Recording
from .roster import Roster
from .serving import Serving
from .thread_witnessed import ThreadWitnessed
from .transport.messages import Receipt

_KEEP_VERDICT_SEC = 60.0  # After the job was told to stop.
_SETTLE_SEC = 0.5  # The longest that a new stall must hold before it is adopted.
# When somebody asks, this long without progress already counts as a provisional stall.
_PROVISIONAL_SEC = 1.0
# The limit on snapshots that only tell of a new phase, from all ranks together.
_PHASE_MESSAGES_A_SECOND = 400
_CPU_SHARE = 0.05  # Evaluations are spaced so that they take no more than this share of a core.
_EARLY_EVALUATIONS = 3  # For news of a stall, this many may be made ahead of that spacing.
# A larger world's snapshots come a heartbeat apart, so a second evaluation at once would see the same.
_LARGE_WORLD = 4000
UNWATCHED = "nothing is watched now: the watching ends at readiness, unless --keep-watching is given"

_RAS_PERMIT_SEC = 2.0  # For this long after an evaluation, receipts carry its permission to ask RAS.
_RAS_LOOK_SEC = 60.0  # The least time between looks that are ordered only to make RAS safe to ask.

Listener = Callable[["World"], None]  # Called when a report is new. It must not block.


class World:
    def __init__(
        self,
        world_size: int | None,
        period: float,
        log: SafeLog,
        folder: FolderWriter | WorldWriter | None,
        now: float,
        *,
        may_never_be_ready: bool = False,
        ready_by: ReadyBy = "ranks",
        notes: tuple[str, ...] = (),
        is_blind: bool = False,
        is_brief: bool = False,
        keep_watching: bool = False,
        listener: Listener | None = None,
    ) -> None:
        self.roster = Roster(world_size, period, now)
        self.period = period
        self.over = False  # It takes no more snapshots.
        self.is_undecided = False  # All its ranks have exited, and the command's end will say how that went.
        self.is_blind = is_blind  # No rank can be heard, so it looks for no stalls.
        self._is_deaf = False  # It became blind by a fault, or was disabled.
        self.kill_unreported = False  # As in a snapshot.
        self.heard_from: set[int] = set()  # Ranks, including those first heard after it was over.
        # Every witness is to sample now, or hear that it is over. The poller clears it.
        self.must_broadcast = False
        self._ready_by, self._log, self._notes = ready_by, log, list(notes)
        self._announcer = Announcer(period, may_never_be_ready=may_never_be_ready, is_brief=is_brief)
        self._keep_watching, self.listener = keep_watching, listener
        self._serving: Serving | None = None
        self._is_running = False  # It has been seen past its startup, though it has not said ready.
        self._stopped_at: float | None = None  # When it was last told to stop.
        self.superseded = False  # A later world has replaced it.
        began = time.time() - (time.monotonic() - now)  # A job's world begins when its first rank armed.
        start = layout.start_event(began, period, world_size, awaits_url=ready_by == "host")
        self._recording = Recording(folder, period, now)
        self._recording.add([start])
        self._lapsed = False  # The monitor's period, or some rank's, has passed.
        self._last_stall = LastStall(period)
        self._host_is_ready = self._has_looked_after_timeout = False
        self._host_error: Finding | None = None
        self._failed_at: float | None = None
        self._sample_ready_until = 0.0  # While some rank is quiet, ready ranks are sampled too.
        self._changed = True
        self._next_broadcast = self._next_evaluation = self._evaluated_at = now
        self._next_early_evaluation = now
        self._has_new_suspect = False  # Since the last evaluation.
        self._candidate: tuple[object, float] | None = None  # A new stall, and when it was first found.
        self._ask_ras: int | None = None  # As in a receipt.
        self._ask_ras_until = self._next_ras_look = now
        self._thread_witnessed = ThreadWitnessed(self.roster)
        self.report = Report("starting", 0.0, self.roster.size, [], [], self._notes)
        self.tick(now)

    def take(self, snapshot: Snapshot, now: float) -> None:
        if 0 <= snapshot.rank < self.roster.size:
            self.heard_from.add(snapshot.rank)
        if self.over:
            return
        if self._serving is not None:
            self._serving.take(snapshot, now, is_stalled=self.report.state == "stalled")
        outcome.classify_exit(snapshot, self._ready_by, is_stalled=self.report.state == "stalled")
        events = self.roster.take(snapshot, now)
        self._recording.add(events)
        self._changed = True
        entry = self.roster.entries.get(snapshot.rank)
        if entry is None or entry.snapshot is not snapshot:
            return
        if snapshot.process:
            self._thread_witnessed.add(snapshot.rank)
        if snapshot.stage == "starting":
            self._note_quiet(snapshot, now)
        self._note_timeout(snapshot)
        if endings.has_gone_wrong(snapshot) or (events and self.roster.all_done):
            self._next_evaluation = now  # A launcher may end this process within milliseconds.

    def _note_quiet(self, snapshot: Snapshot, now: float) -> None:
        if 0 < snapshot.period <= snapshot.quiet_sec:
            self._lapsed = True
            # This rank has a much shorter period than the others, which may not have been sampled yet.
            if 2 * snapshot.period < self.period and now >= self._next_broadcast:
                self.must_broadcast, self._next_broadcast = True, now + look_interval(self.period)
            self._note_suspect(snapshot)
        if snapshot.threads:
            self._sample_ready_until = now + 3 * look_interval(self.period)

    def _note_timeout(self, snapshot: Snapshot) -> None:
        """Has all ranks looked at before the launcher ends them, to see whom this one was waiting for."""
        may_be_one = endings.has_timed_out(snapshot) or timeouts.was_aborted_in_a_wait(snapshot)
        may_be_one |= bool(self._last_stall.findings) and endings.has_gone_wrong(snapshot)
        if may_be_one and not self._has_looked_after_timeout:
            self.must_broadcast = self._has_looked_after_timeout = True

    def _note_suspect(self, snapshot: Snapshot) -> None:
        """A large world is evaluated so seldom that its verdict would otherwise be late."""
        if self.report.state == "stalled" or self._has_new_suspect or self.roster.size <= _LARGE_WORLD:
            return
        if all(progress.age >= snapshot.period for progress in snapshot.progress):
            self._has_new_suspect = may_be_a_cause(snapshot)

    @property
    def is_serving(self) -> bool:
        return self._serving is not None

    @property
    def is_starting(self) -> bool:
        return not self.over and self._serving is None

    @property
    def is_watched(self) -> bool:
        """False once a stall would go unnoticed: no rank can be heard, or the watching has ended at readiness."""
        return not (self._is_deaf or (self.over and self.report.state == "ready"))

    @property
    def is_repeated(self) -> bool:
        """Whether another world of the job tells of the same stall."""
        return False

    @property
    def is_final(self) -> bool:
        return self.over and not self.is_undecided

    @property
    def is_ending(self) -> bool:
        """A failure or the host has decided the outcome, though a grace may still be running."""
        return self._failed_at is not None or self._host_error is not None or self._host_is_ready

    @property
    def is_at_rest(self) -> bool:
        """Nothing will be due in the next fraction of a second, so the poller may tick less often."""
        return self.over or not (self._changed or self._candidate or self.is_ending or 0 < self.period < 5)

    @property
    def pace(self) -> float:
        return max(0.1, self.roster.size / _PHASE_MESSAGES_A_SECOND)

    def receipt(self, serial: int, now: float) -> Receipt:
        """The answer to a witness's message. The first few name the folder, in case it must amend that."""
        folder = self._recording.path if serial < 4 else ""
        sample_ready_ranks = now < self._sample_ready_until or self.is_serving
        may_ask_ras = now < self._ask_ras_until and not self._is_keeping_its_verdict(now)
        return Receipt(
            serial,
            self.period,
            self.pace,
            folder,
            sample_ready_ranks=sample_ready_ranks,
            over=self.over,
            ask_ras=self._ask_ras if may_ask_ras else None,
            keep_watching=self.is_serving,
        )

    @property
    def label(self) -> str:
        """Tells its records from those of a job's other worlds."""
        return ""

    def _has_other_worlds(self) -> bool:
        return False

    def _unsearched_sec(self, now: float) -> float:
        """For how long a rank that cannot arm may have run unnoticed, where such ranks are searched for."""
        return 0.0

    def _other_processes(self, now: float) -> list[Snapshot]:
        """Those of its job that are not ranks, where they are watched."""
        return []

    def _first_process_to_raise(self, now: float) -> Snapshot | None:
        return None

    def _findings(self, report: Report, now: float, provisional_after: float | None = None) -> list[Finding]:
        if self._serving is not None:
            return self._serving.stalls(report, now, provisional_after)
        others = [each for each in report.processes if each.rank < 0]
        expects_ranks = (
            self.roster.entries or self.roster.given_size or not others
        ) and not self.is_undecided
        return diagnose(
            [*(report.snapshots if expects_ranks else ()), *others],
            self.roster.given_size if provisional_after else self.roster.size,
            provisional_after=provisional_after,
            owed=Owed(readiness=self._ready_by == "host"),
        )

    @staticmethod
    def _set_findings(report: Report, findings: list[Finding]) -> None:
        """Gives `report` its findings, and the helpers that they may name."""
        others = [each for each in report.processes if each.rank < 0]
        report.findings, report.processes = findings, watched_processes(others, report.snapshots, findings)

    def _say(self, record: str, fields: dict[str, object] | None = None) -> None:
        self._log.say(record, fields)

    def go_blind(self, why: str) -> None:
        """Stops looking for stalls. From now on only the host's checks can end a wait."""
        note = f"{why}, so the monitor relies on the host's checks alone."
        self.is_blind = self._is_deaf = True
        self._add_note(note)
        self._say(text.with_world(clean(f"initwatch: {note}"), self.label))

    def _add_note(self, note: str) -> None:
        self._notes.append(note)
        self.report = structs.replace(self.report, notes=list(self._notes))

    def host_says_ready(self, now: float) -> None:
        self._host_is_ready = self._serving is None
        self._evaluate_now(now)

    def host_says_failed(self, finding: Finding, now: float) -> None:
        """`finding` becomes the verdict, unless a rank is seen to have died or raised."""
        self._host_error = self._host_error or finding
        self.over = self.report.state == "failed" and self.over  # This reopens a world that was ready.
        self._evaluate_now(now)

    def _evaluate_now(self, now: float) -> None:
        self._changed, self._next_evaluation = True, now
        self.tick(now)

    def tick(self, now: float) -> None:
        due = now - self.roster.began >= self._announcer.due
        stale = now - self._evaluated_at >= min(look_interval(self.period), 0.25)
        is_needed = self._changed or due or stale or self._failed_at or self._candidate
        is_early = self._has_new_suspect and now >= self._next_early_evaluation
        if self._is_keeping_its_verdict(now) or (self.over and self._stopped_at and not self.is_ending):
            return
        if self.is_final or not is_needed or (now < self._next_evaluation and not is_early):
            return
        began = time.thread_time()
        for snapshot in self._thread_witnessed.news(now, of_ready_ranks_too=self.is_serving):
            self.take(snapshot, now)
        self._adopt(self._evaluate(now), now)
        self._changed, self._has_new_suspect, self._evaluated_at = False, False, now
        spacing = max(0.02, (time.thread_time() - began) / _CPU_SHARE)
        self._next_evaluation = max(self._next_evaluation, now) + spacing
        self._next_early_evaluation = self._next_evaluation - _EARLY_EVALUATIONS * spacing
        if self._failed_at is not None:
            self._next_evaluation = min(self._next_evaluation, now + 0.05)

    def ask(self, now: float) -> Report:
        """The report for somebody who asks now. Before the period has passed, its findings are provisional."""
        if self.over and self.report.state == "ready" and not self._keep_watching:
            return structs.replace(self.report, notes=[*self.report.notes, UNWATCHED])
        if self.over or self._failed_at is not None:
            return self.report
        report = self._evaluate(now)
        if report.state == "starting" and not self.roster.all_done:
            self._set_findings(report, self._findings(report, now, _PROVISIONAL_SEC))
        return report

    def _is_ready(self) -> bool:
        said_so = self._host_is_ready or (self.roster.all_ready and self._ready_by != "host")
        return said_so and self._serving is None and self._failed_at is None and self._host_error is None

    def _evaluate(self, now: float) -> Report:
        roster = self.roster
        if is_ready := self._is_ready():
            self._last_stall = LastStall(self.period)
            self._recording.add(roster.declare_ready(now, exited_too=self._ready_by != "host"))
        elapsed, snapshots = now - roster.began, roster.snapshots(now, self._unsearched_sec(now))
        others = adopt_workers(snapshots, self._other_processes(now))
        report = Report("starting", elapsed, roster.size, [], snapshots, list(self._notes), others)
        self._lapsed |= 0 < self.period <= elapsed
        unfinished = snapshots if self._serving is None else self._serving.unfinished(snapshots, now)
        has_failed = any(map(endings.has_gone_wrong, unfinished[: roster.size]))
        if not is_ready and (has_failed or self._host_error is not None):
            report.state, report.findings = "failed", self._failures(unfinished, has_failed)
            if not report.findings[0].culprits and (process := self._first_process_to_raise(now)):
                report.findings = [failure_of_process(process, report.findings[0])]
                report.processes = [process, *(each for each in others if each.pid != process.pid)]
            self._last_stall.explain(report)
        elif is_ready or self._serving is not None:
            self._make_ready(report, now)
        elif roster.all_done:
            report.notes.append(outcome.still_awaited(self._ready_by, len(roster.ready), len(roster.exited)))
            self._look_past_the_ranks(report, now)
        elif others or not self.is_blind:
            self._look_for_stalls(report, now)
        report.stage, report.unix_time = self._stage(report), time.time()
        report.ready_sec = None if self._serving is None else self._serving.ready_sec
        self._consider_ras(report, now)
        return report

    def _consider_ras(self, report: Report, now: float) -> None:
        """Renews or withdraws the permission to ask NCCL's RAS. A witness asks as part of its next look."""
        is_size_known = self.roster.given_size or any(rank.world_size for rank in report.snapshots)
        decision = ras.decide(report, may_have_other_ranks=not is_size_known or self._has_other_worlds())
        note_if_withheld(report, decision)
        before, self._ask_ras = self._ask_ras, None
        if decision and decision.obstacle is None:
            self._ask_ras, self._ask_ras_until = decision.rank, now + _RAS_PERMIT_SEC
            self.must_broadcast |= before is None
        elif decision and decision.obstacle == "old_sample" and now >= self._next_ras_look:
            self.must_broadcast, self._next_ras_look = True, now + _RAS_LOOK_SEC

    def _make_ready(self, report: Report, now: float) -> None:
        report.state = "ready"
        for snapshot in report.snapshots:
            # A rank that was never heard is ready too, unless nothing says that there is any rank.
            if snapshot.liveness == "unseen" and (self.roster.entries or self.roster.given_size):
                snapshot.stage = "ready"
        if self._serving is not None and self.period and not self._have_all_exited(report):
            self._look_for_stalls(report, now)

    def _look_for_stalls(self, report: Report, now: float) -> None:
        if self._lapsed or self._serving is not None:
            self._set_findings(report, self._findings(report, now))
            report.state = state_of(report.findings) if report.findings or not self._serving else "ready"
        if report.state != "stalled" and (
            found := overdue.findings(report, self.period, lambda after: self._findings(report, now, after))
        ):
            self._set_findings(report, found)
        self._last_stall.uphold(report, now)

    def _stage(self, report: Report) -> str:
        ranks = report.snapshots[: report.world_size]
        if self._serving is not None or report.state == "ready":
            self._is_running = True
        elif self._ready_by == "host" or not all(each.automatic or each.stage == "ready" for each in ranks):
            return "startup"  # It has a way to say ready, and has not.
        self._is_running = self._is_running or stage.is_running(ranks, report.processes)
        if report.state != "failed" and stage.is_exiting(ranks):
            return "exiting"
        return "running" if self._is_running else "startup"

    def _have_all_exited(self, report: Report) -> bool:
        return self.roster.all_done and all(snapshot.exit is not None for snapshot in report.snapshots)

    def _look_past_the_ranks(self, report: Report, now: float) -> None:
        """Once all ranks have exited, the command's next step may stick, unless that is another world."""
        if self.is_undecided and report.processes and not any(each.is_shared for each in report.processes):
            self._set_findings(report, self._findings(report, now))
            if state_of(report.findings) == "stalled" and report.findings[0].processes:
                report.state = "stalled"
            else:
                report.findings = []

    def _failures(self, snapshots: list[Snapshot], a_rank_failed: bool) -> list[Finding]:
        """A rank's failure explains the host's error, which then becomes a line of its evidence."""
        findings = []
        if a_rank_failed:
            for snapshot in snapshots:
                snapshot.kill_unreported = self.kill_unreported
            findings = diagnose(snapshots, self.roster.size)
        if self._host_error is None:
            return findings
        if findings:
            findings[0].evidence += self._host_error.evidence[:1]
        return findings or [structs.replace(self._host_error)]

    def _has_settled(self, verdict: object, now: float) -> bool:
        """Whether a new stall has held for one round of snapshots."""
        if self._candidate is None or self._candidate[0] != verdict:
            self._candidate = verdict, now
        is_large = self.roster.size > _LARGE_WORLD
        return is_large or now - self._candidate[1] >= min(look_interval(self.period), _SETTLE_SEC)

    def _adopt(self, report: Report, now: float) -> None:
        """Makes `report` the current one, logs it if that is due, and saves it."""
        verdict, may_log = verdict_of(report), True
        is_new = verdict != verdict_of(self.report)
        all_exited = self._have_all_exited(report)
        self.is_undecided = report.state in ("starting", "stalled") and all_exited
        if report.state == "failed":
            self._failed_at = self._failed_at or now
            grace, is_certain = outcome.grace(report, self._ready_by, self._host_error)
            self.over = now - self._failed_at >= grace
            may_log = self.over or is_certain
        elif report.state == "stalled" and is_new and not self._has_settled(verdict, now):
            return
        elif self.is_undecided:
            self.over = True
            may_log = self._ready_by == "host" or "stalled" in (report.state, self.report.state)
        self._candidate, self.report = None, report
        self._last_stall.note(report)
        if report.state == "ready" and self._keep_watching and not all_exited:
            self._begin_serving(now)
        else:
            self.over |= report.state == "ready"
        self.must_broadcast |= self.is_final
        if is_new:
            self._recording.add([layout.verdict_event(report)])
        self._announce(self._announcer.consider(report, self.label) if may_log else None)
        self._save(now)

    def _begin_serving(self, now: float) -> None:
        if self._serving is None:
            self._serving, self._host_is_ready, self.must_broadcast = Serving(self.report, now), False, True

    def _announce(self, record: str | None) -> None:
        if record is not None:
            self._say(record, log_fields(self.report))

    def _save(self, now: float) -> None:
        if self.listener is not None:
            self.listener(self)
        self._recording.save(self.report, now, even_if_unchanged=self.is_final or self._stopped_at == now)

    def tell_of_stop(self, now: float) -> None:
        """The job has been told to stop. Its verdict becomes what the evidence at hand shows, and is logged."""
        if self.is_ending or self._is_keeping_its_verdict(now) or self.report.state == "failed":
            return
        if self.roster.all_done and self.report.state != "stalled" and (self.over or not self.is_serving):
            return
        report = self._evaluate(now)
        if report.state == "failed" or (report.state == "ready" and (self.over or not self.is_serving)):
            return
        if not (report.findings and apparent_state(report) == "stalled") and (
            report.processes or not self.is_blind
        ):
            # Under load any rank stands still for a moment. A job that serves must do so for longer.
            self._set_findings(
                report, self._findings(report, now, _PROVISIONAL_SEC * (5 if self.is_serving else 1))
            )
        if verdict_of(report) != verdict_of(self.report):
            self._recording.add([layout.verdict_event(report)])
        self.report, self._stopped_at = report, now
        self._announce(self._announcer.on_stop(report, self.label))
        self._save(now)

    def _is_keeping_its_verdict(self, now: float) -> bool:
        """The ranks' shutdown would hide the verdict. A job that ignores the signal is evaluated again later."""
        is_recent = self._stopped_at is not None and now < self._stopped_at + min(
            self.period, _KEEP_VERDICT_SEC
        )
        return is_recent and not self.is_ending

    def close(self, now: float) -> None:
        self._evaluate_now(now)
        if self._failed_at is not None and not self.over:
            self._failed_at = now - 2 * outcome.LONGEST_GRACE_SEC  # End the grace: no more will be heard.
            self._evaluate_now(now)
