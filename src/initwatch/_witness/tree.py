"""Watches the processes under `initwatch run` that are not ranks: launchers, servers and engine cores.

They have no watcher, so all is read from outside: stacks by py-spy, and phases from the shared state that the
hooks keep in a process that has any. What lies below a rank is left to that rank's witness. A rank
that the hooks could not arm is handed to `outside_ranks`.
"""

from __future__ import annotations

import os
from collections.abc import Container
from time import monotonic

from msgspec import structs

from .._base import identify
from .._base.formatting import clean
from .._base.settings import DEFAULT_PERIOD, details_after, look_after, look_interval
from .._base.threads import wait_until
from .._diagnosis.waits.from_engines import role_of
from .._inprocess.shared_state import FAILED_AT, STAMP, WATCHER, SharedState
from .._model.evidence import Snapshot, Span
from .._monitor.transport.messages import Processes, Receipt
from .._sources.outside import OutsideProcess, is_python
from .._sources.sampler import failure_of
from .._sources.system import procfs
from . import outside_ranks
from .helpers import note_awaited
from .monitor_link import MonitorLink
from .outside_ranks import BURST_INTERVAL_SEC, BURST_SEC, OutsideRank
from .states import state_of
from .waiting import STATE_TICK_SEC, InputWait

MOST_PROCESSES = 64
_MOST_SPANS = 128  # Of each process, the longest.
_MOST_ROLE_LOOKS = 6
_LAST_RECEIPT_SEC = 0.5
_LIST_SEC = 1.0  # While a process is in a phase, the tree is listed at least this often.
_YOUNG_SEC = 30.0  # And so it is for this long after the command has started.


class _Member:
    """One process, and the phases that it has finished."""

    def __init__(self, pid: int, period: float) -> None:
        self.process = OutsideProcess(pid, details_after(period))
        self.state: SharedState | None = None
        self._began = monotonic() - self.process.age
        self._stamp = self._began
        self._serial = 0
        self._has_failed = False
        self._steps_seen: set[str] = set()
        self._finished: list[Span] = []

    def find_state(self) -> bool:
        """Maps its shared state, if it has one by now. True if that is a rank's."""
        found = state_of(self.process.pid)
        is_rank = found is not None and bool(found.cells[WATCHER])
        if self.state is None and not is_rank:
            self.state = found
        elif found is not None:
            found.close()
        return is_rank

    def look_for_its_role(self, ranks: Container[int]) -> None:
        """In each step of an engine until the role shows, since a start may be over before the second regular look."""
        names = self.state.phase_names() if self.state and self.process.role is None else []
        if steps := {name for name in names if not name.startswith("import ")} - self._steps_seen:
            self._steps_seen |= steps
            if len(self._steps_seen) <= _MOST_ROLE_LOOKS:
                self.look(ranks)

    @property
    def is_our_command(self) -> bool:
        """Such as an `initwatch status` in the job's script, or another `run` under a launcher."""
        return identify.program(self.process.command) == "initwatch"

    def may_be_an_outside_rank(self) -> bool:
        return self.state is None and identify.rank_and_size(self.process.environ)[0] is not None

    def look(self, ranks: Container[int]) -> None:
        self._follow_state()
        process = self.process
        process.look(with_stacks=is_python(process.pid), leaving_out=ranks)
        note_awaited(process.latest, process.pid, process.limit)

    def _follow_state(self) -> None:
        if self.state is None:
            return
        if (stamp := self.state.cells[STAMP]) > self._stamp:
            self._stamp = stamp
            self.process.start_afresh()
        self._serial, finished = self.state.finished_after(self._serial)
        self._finished += (
            Span(clean(name), start - self._began, end - self._began) for name, start, end in finished
        )
        self._finished = sorted(self._finished, key=lambda span: span.start - (span.end or 0.0))[:_MOST_SPANS]

    def snapshot(self, period: float) -> Snapshot:
        self._follow_state()
        now, phases = monotonic(), self.state.open_phases() if self.state else []
        running = tuple(Span(clean(name), start - self._began) for name, start, *_ in phases)
        seen = self.process.snapshot_by_role(self.state.period(period) if self.state else period)
        return structs.replace(
            seen,
            elapsed_sec=now - self._began,
            quiet_sec=now - self._stamp,
            phase=tuple(span.name for span in running),
            spans=(*self._finished, *running),
        )

    def take_failure(self) -> Snapshot | None:
        """Once, if it has raised in a step of its startup. That stays readable after the process has gone."""
        if self._has_failed or self.state is None or (raw := self.state.read_failure()) is None:
            return None
        self._has_failed, ago = True, monotonic() - self.state.cells[FAILED_AT]
        self.process.role = role_of(failure_of(raw).frames) or self.process.role
        phase = tuple(map(clean, raw["phase"]))
        return structs.replace(self.snapshot(0.0), failure=failure_of(raw), ending_sec=ago, phase=phase)

    def close(self) -> None:
        self.process.close()
        if self.state is not None:
            self.state.close()


class TreeWitness:
    def __init__(self, command: int, address: str, token: str, period: float) -> None:
        """`command` is the pid of the command that `run` has started."""
        self._command, self._address, self._token, self._period = command, address, token, period
        self._interval = look_interval(period or DEFAULT_PERIOD)
        self._input, self._session = InputWait(), os.urandom(8).hex()
        self._link = MonitorLink.join(
            address, token, self._session, self._input.wake, heartbeat=self._interval, shared=True
        )
        self._members: dict[int, _Member] = {}
        self._outside: dict[int, OutsideRank] = {}
        self._ranks: set[int] = set()  # The living processes that are ranks, or have been.
        self._receipt = Receipt()
        self._began, self._burst_until = monotonic(), 0.0
        self._listed_at, self._looked_at = 0.0, self._began - look_after(period, 0.0) / 2
        self._searched_at = self._began  # The last listing in which no process might yet prove to be a rank.
        self._sent: object = None  # The members' marks, as last sent.
        self._sent_at = 0.0
        self._has_ended = False

    def may_owe_a_report(self) -> bool:
        """Any thread may ask."""
        if not (self._has_ended or procfs.is_alive(self._command)):
            self._input.wake()
            return True
        return any(rank.is_watched and not procfs.is_alive(pid) for pid, rank in self._outside.copy().items())

    def run(self) -> None:
        """Returns when the command has ended, or the monitor closes."""
        try:
            while not self._receipt.closing and procfs.is_alive(self._command):
                self._turn(monotonic())
                self._wait()
            self._link.receipts(self._session)
            if self._send_failures():
                wait_until(lambda: self._link.receipts(self._session), _LAST_RECEIPT_SEC)
        finally:
            self._has_ended = True
            for member in self._members.values():
                member.close()
            self._link.leave(self._session, 0.0)
            self._input.close()

    def _next_look_at(self) -> float:
        interval = look_after(self._period, self._looked_at - self._began)
        return self._looked_at + (
            min(interval, BURST_INTERVAL_SEC) if monotonic() < self._burst_until else interval
        )

    def _is_in_a_phase(self) -> bool:
        return any(member.state and member.state.open_phases() for member in self._members.values())

    def _next_listing_at(self) -> float:
        """New processes and phases are looked for often only while the job is plainly starting."""
        is_starting = self._is_in_a_phase() or monotonic() - self._began < _YOUNG_SEC
        return self._listed_at + (_LIST_SEC if is_starting else self._interval)

    def _send_failures(self) -> bool:
        failed = tuple(filter(None, (member.take_failure() for member in self._members.values())))
        return bool(failed) and self._link.send(Processes(self._session, failed, have_failed=True))

    def _turn(self, now: float) -> None:
        self._send_failures()
        is_due = now >= self._next_look_at()
        if is_due or now >= self._next_listing_at():
            self._listed_at = now
            self._list()
            if not any(
                each.may_be_an_outside_rank() and is_python(pid) for pid, each in self._members.items()
            ):
                self._searched_at = now
            for member in self._members.values():
                member.look_for_its_role(self._ranks)
        if is_due:
            self._looked_at = now
            self._look()
        marks = {pid: member.state and bytes(member.state.marks()) for pid, member in self._members.items()}
        has_news = is_due or (marks != self._sent and self._listed_at == now)
        if self._sent is None or (has_news and self._monitor_has_room(now)):
            self._sent, self._sent_at = marks if self._send_members() else None, now

    def _monitor_has_room(self, now: float) -> bool:
        """A large world's monitor asks for a slow pace. A look that comes a little early still counts."""
        wait = min(self._receipt.pace, self._receipt.between_reports(self._interval))
        return wait <= _LIST_SEC or now < self._burst_until or now - self._sent_at >= 0.9 * wait

    def _send_members(self) -> bool:
        members = () if self._receipt.over else self._members.values()
        snapshots = tuple(member.snapshot(self._period) for member in members if not member.is_our_command)
        return self._link.send(
            Processes(self._session, snapshots, searched_sec=monotonic() - self._searched_at)
        )

    def _list(self) -> None:
        """Makes the members the command and its descendants, down to the ranks."""
        earlier, self._members, pending = self._members, {}, [self._command]
        self._ranks = set(filter(procfs.is_alive, self._ranks))
        self._outside = {
            pid: rank for pid, rank in self._outside.items() if rank.is_watched or procfs.is_alive(pid)
        }
        while pending and len(self._members) < MOST_PROCESSES:
            pid = pending.pop(0)
            is_ours = pid != self._command and procfs.is_witness(pid)
            if pid in self._ranks or is_ours or not procfs.is_alive(pid):
                continue
            if pid in self._outside:  # It may turn out to be a wrapper of the real rank.
                pending += procfs.children(pid) if self._outside[pid].may_be_a_wrapper else ()
                continue
            member = earlier.pop(pid, None) or _Member(pid, self._period)
            if member.find_state():
                self._ranks.add(pid)
                member.close()
            else:
                self._members[pid] = member
                pending += procfs.children(pid)
        for member in earlier.values():
            member.close()

    def _look(self) -> None:
        for member in self._members.values():
            # Once the job has started, only a rank of a later world is of interest.
            if not self._receipt.over or member.may_be_an_outside_rank():
                member.look({*self._ranks, *self._outside})
        self._find_outside_ranks()

    def _find_outside_ranks(self) -> None:
        unhooked = [member.process for _, member in sorted(self._members.items()) if not member.state]
        watched = [rank.process for rank in self._outside.values() if rank.is_watched]
        for found in outside_ranks.find(unhooked + watched, self._address, self._period) if unhooked else ():
            member = self._members.get(pid := found.process.pid)
            if member is not None and not member.find_state() and not member.state:  # It may just have armed.
                self._outside[pid] = OutsideRank(
                    found, member.process, self._period, self._address, self._token
                )
                del self._members[pid]
                self._sent = None

    def _wait(self) -> None:
        due = min(self._next_look_at(), self._next_listing_at()) - monotonic()
        due = min(due, STATE_TICK_SEC) if self._is_in_a_phase() else due
        self._input.wait(max(due, 0.01), None, [self._link.descriptor])
        for receipt in self._link.receipts(self._session):
            self._receipt = receipt
            self._burst_until = monotonic() + BURST_SEC if receipt.look else self._burst_until
