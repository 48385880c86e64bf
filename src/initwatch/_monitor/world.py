"""One world's startup as it unfolds: from the roster to a verdict, the log and the report folder.

It has no thread of its own. Whoever calls it holds the poller's lock.
"""

from __future__ import annotations

import os
import time

from msgspec import structs

from .._base.formatting import clean
from .._base.safe_log import SafeLog
from .._base.settings import look_interval
from .._channel.messages import Receipt
from .._diagnosis import endings
from .._diagnosis.verdict import diagnose, state_of
from .._model.evidence import Exit, Snapshot
from .._model.report import FORMAT, Finding, Report, State, finding_dict
from .._probes import procfs
from .._store.backlog import Event, as_lines
from .._store.writer import Folder
from . import outcome
from .announcer import Announcer, verdict_of
from .outcome import ReadyBy
from .roster import Roster

_SETTLE_SEC = 0.5
_PROVISIONAL_SEC = 1.0
_SIGHTINGS_A_SECOND = 400  # That only tell of a new phase, from all ranks together.
_THINKING_SHARE = 0.05


class World:
    def __init__(
        self,
        world_size: int | None,
        period: float,
        voice: SafeLog,
        report_dir: str | None,
        now: float,
        *,
        may_never_be_ready: bool = False,
        ready_by: ReadyBy = "ranks",
        notes: tuple[str, ...] = (),
    ) -> None:
        self.roster = Roster(world_size, period, now)
        self.period = period
        self.over = False  # It takes no more news of its ranks.
        self.is_undecided = False  # All its ranks have exited, and it is neither ready nor failed yet.
        self.is_blind = bool(notes)  # No rank can be heard, so none is judged.
        self.kill_unreported = False  # As in a snapshot.
        self._ready_by = ready_by
        self._voice, self._notes = voice, list(notes)
        self._announcer = Announcer(period, may_never_be_ready=may_never_be_ready)
        self._folder = None if report_dir is None else Folder(report_dir, voice)
        self._events: list[Event] = [
            {
                "event": "start",
                "format": FORMAT,
                "at": 0.0,
                "time": time.time(),
                "period": period,
                "world_size": world_size,
                **({"awaits_url": True} if ready_by == "host" else {}),
            }
        ]
        self.heard_from: set[int] = set()  # Also after it is over.
        self.has_news = False  # For every witness: look now, or it is over. The poller clears it.
        self._next_look = now
        self._lapsed = False
        self._stall_before = ""
        self._host_is_ready = False
        self._host_error: Finding | None = None
        self._failed_at: float | None = None
        self._curious_until = 0.0
        self._changed = True
        self._next_thought = self._thought_at = now
        self._candidate: tuple[object, float] | None = None  # A new verdict, and when it was first reached.
        self._written: object = None
        self._written_at = now
        self._threaded: set[int] = set()  # Ranks whose witness cannot see them die.
        self._vanished: set[int] = set()
        self.report = Report("starting", 0.0, self.roster.size, [], [], self._notes)
        self.tick(now)

    def take(self, seen: Snapshot, now: float) -> None:
        if 0 <= seen.rank < self.roster.size:
            self.heard_from.add(seen.rank)
        if self.over:
            return
        outcome.classify_exit(seen, self._ready_by, is_stalled=self.report.state == "stalled")
        events = self.roster.take(seen, now)
        self._events += events
        self._changed = True
        entry = self.roster.entries.get(seen.rank)
        if entry is None or entry.seen is not seen:
            return
        if seen.process:
            self._threaded.add(seen.rank)
        if seen.stage == "starting":
            if 0 < seen.period <= seen.quiet_sec:
                self._lapsed = True
                # The others, with their longer period, may not have been looked at yet.
                if 2 * seen.period < self.period and now >= self._next_look:
                    self.has_news, self._next_look = True, now + look_interval(self.period)
            if seen.threads:
                self._curious_until = now + 3 * look_interval(self.period)
        if endings.has_gone_wrong(seen) or (events and self.roster.all_done):
            self._next_thought = now  # A launcher may end this process within milliseconds.

    @property
    def is_ending(self) -> bool:
        return self._failed_at is not None or self._host_error is not None or self._host_is_ready

    @property
    def is_at_rest(self) -> bool:
        """Nothing will be due in the next fraction of a second."""
        return self.over or not (self._changed or self._candidate or self.is_ending or 0 < self.period < 5)

    def receipt(self, serial: int, now: float) -> Receipt:
        folder = self._folder.path if self._folder is not None and serial < 4 else ""
        pace = max(0.1, self.roster.size / _SIGHTINGS_A_SECOND)
        return Receipt(
            serial, self.period, pace, clean(folder), curious=now < self._curious_until, over=self.over
        )

    def go_blind(self, why: str, advice: str = "") -> None:
        """From now on no rank is judged, and a wait relies on the host's checks."""
        note = f"{why}, so the monitor relies on the host's checks alone."
        self._notes.append(note)
        self.is_blind, self.report = True, structs.replace(self.report, notes=list(self._notes))
        self._voice.say(clean(f"initwatch: {note}{advice}"))

    def host_says_ready(self, now: float) -> None:
        self._host_is_ready = True
        self._think_again(now)

    def host_says_failed(self, finding: Finding, now: float) -> None:
        """`finding` stands unless a rank is seen to have died or raised."""
        self._host_error = self._host_error or finding
        self.over = self.report.state == "failed" and self.over  # The ranks may have said ready meanwhile.
        self._think_again(now)

    def _think_again(self, now: float) -> None:
        self._changed, self._next_thought = True, now
        self.tick(now)

    def tick(self, now: float) -> None:
        due = now - self.roster.began >= self._announcer.due
        stale = now - self._thought_at >= min(look_interval(self.period), 0.25)
        if (
            (self.over and not self.is_undecided)
            or now < self._next_thought
            or not (self._changed or due or stale or self._failed_at or self._candidate)
        ):
            return
        began = time.thread_time()
        self._check_threaded(now)
        self._adopt(self._think(now), now)
        self._changed, self._thought_at = False, now
        self._next_thought = now + max(0.02, (time.thread_time() - began) / _THINKING_SHARE)
        if self._failed_at is not None:
            self._next_thought = min(self._next_thought, now + 0.05)

    def ask(self, now: float) -> Report:
        """The report for somebody who will not wait for a period."""
        if self.over or self._failed_at is not None:
            return self.report
        report = self._think(now)
        if report.state == "starting" and not self.roster.all_done:
            report.findings = diagnose(report.snapshots, self.roster.given_size, impatience=_PROVISIONAL_SEC)
        return report

    def _is_ready(self) -> bool:
        said_so = self._host_is_ready or (self.roster.all_ready and self._ready_by != "host")
        return said_so and self._failed_at is None and self._host_error is None

    def _think(self, now: float) -> Report:
        roster = self.roster
        if is_ready := self._is_ready():
            self._events += roster.declare_ready(now, exited_too=self._ready_by != "host")
        elapsed, snapshots = now - roster.began, roster.snapshots(now)
        self._lapsed |= 0 < self.period <= elapsed
        state: State = "starting"
        findings: list[Finding] = []
        notes = list(self._notes)
        if is_ready:
            state = "ready"
            for seen in snapshots:
                if seen.liveness == "unseen" and (roster.entries or roster.given_size):
                    seen.stage = "ready"
        elif any(endings.has_gone_wrong(seen) for seen in snapshots[: roster.size]):
            for seen in snapshots:
                seen.kill_unreported = self.kill_unreported
            findings, state = diagnose(snapshots, roster.size), "failed"
        elif self._host_error is not None:
            pass
        elif roster.all_done:
            notes.append(
                outcome.still_awaited(self._ready_by, ready=len(roster.ready), exited=len(roster.exited))
            )
        elif self._lapsed and not self.is_blind:
            findings = diagnose(snapshots, roster.size)
            state = state_of(findings)
        if self._host_error is not None:
            if findings:
                findings[0].evidence += self._host_error.evidence[:1]
            state, findings = "failed", findings or [structs.replace(self._host_error)]
        return Report(state, elapsed, roster.size, findings, snapshots, notes)

    def _adopt(self, report: Report, now: float) -> None:
        verdict, speak = verdict_of(report), True
        if self.report.state == "stalled":  # Somebody may end it for hanging.
            self._stall_before = f"before that the job was stalled: {self.report.findings[0].summary}"
        if report.state == "progressing" and all(seen.ending_sec is None for seen in report.snapshots):
            self._stall_before = ""
        all_exited = self.roster.all_done and all(seen.exit is not None for seen in report.snapshots)
        self.is_undecided = report.state == "starting" and all_exited
        if report.state == "failed":
            self._failed_at = self._failed_at or now
            first = report.findings[0]
            first.evidence = [*first.evidence, *filter(None, [self._stall_before])]
            grace, is_certain = outcome.grace(
                report, self._ready_by, is_the_hosts=self._host_error is not None
            )
            self.over = now - self._failed_at >= grace
            speak = self.over or is_certain
        elif self.is_undecided:
            self.over, speak = True, self._ready_by == "host"
        elif report.state == "stalled" and verdict != verdict_of(self.report):
            # Ranks report at different moments, so a new stall must stand for one round of them.
            if self._candidate is None or self._candidate[0] != verdict:
                self._candidate = verdict, now
            if now - self._candidate[1] < min(look_interval(self.period), _SETTLE_SEC):
                return
        self._candidate = None
        self.over |= report.state == "ready"
        self.has_news |= self.over and not self.is_undecided
        if verdict != verdict_of(self.report):
            told = [finding_dict(each) for each in report.findings]
            self._events.append(
                {
                    "event": "verdict",
                    "at": round(report.elapsed_sec, 4),
                    "state": report.state,
                    "world_size": report.world_size,
                    "findings": told,
                }
            )
        self.report = report
        if speak and (record := self._announcer.consider(report)) is not None:
            self._voice.say(
                record,
                {"state": report.state, "culprits": [r for f in report.findings[:1] for r in f.culprits]},
            )
        self._save(report, now)

    def _save(self, report: Report, now: float) -> None:
        events, self._events = self._events, []
        if self._folder is None:
            return
        content = (
            [(each.cause, each.culprits, each.waiting) for each in report.findings],
            [(seen.liveness, seen.phase, seen.stage) for seen in report.snapshots],
            report.notes,
        )
        if (
            events
            or content != self._written
            or (self.over and not self.is_undecided)
            or now - self._written_at >= max(look_interval(self.period), 1.0)
        ):
            self._written, self._written_at = content, now
            self._folder.write(report, as_lines(events))

    def _check_threaded(self, now: float) -> None:
        """A witness that is a thread dies and stops with its rank. On this host the monitor can see that."""
        try:
            here = procfs.fingerprint(os.getpid()).rpartition(" ")[0] if self._threaded else ""
        except OSError:
            return
        for rank in list(self._threaded):
            entry = self.roster.entries[rank]
            seen, silence = entry.seen, now - entry.heard
            if seen.exit is not None or seen.stage != "starting" or not seen.process.startswith(f"{here} "):
                self._threaded.discard(rank)
            elif not procfs.is_alive(seen.pid):
                if rank in self._vanished:  # For one more round, its last words could still arrive.
                    dead = structs.replace(seen, liveness="dead", exit=Exit(), ending_sec=0.0)
                    self.take(structs.replace(dead, elapsed_sec=seen.elapsed_sec + silence), now)
                self._vanished.add(rank)
            elif procfs.is_stopped(seen.pid):
                ages = {
                    name: getattr(seen, name) + silence
                    for name in ("elapsed_sec", "quiet_sec", "looked_sec", "stacks_age")
                }
                self.take(structs.replace(seen, liveness="stopped", progress=(), **ages), now)

    def flush(self, timeout: float) -> None:
        if self._folder is not None:
            self._folder.flush(timeout)

    def close(self, now: float) -> None:
        self._think_again(now)
        if self._failed_at is not None and not self.over:
            self._failed_at = now - 2 * outcome.LONGEST_GRACE_SEC  # No more news will come.
            self._think_again(now)
