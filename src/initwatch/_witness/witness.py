"""The witness's loop: when to look, whom to tell, and when to leave."""

from __future__ import annotations

import socket
from time import monotonic
from typing import TYPE_CHECKING, Any

from .._base.masking import conceal
from .._base.message_socket import MessageSocket
from .._base.settings import look_interval
from .._diagnosis.endings import may_be_second_hand
from .._model.evidence import Exit, Snapshot
from .._probes import blocked, procfs
from .._rank.shared_state import STAMP, SharedState
from .fallback_report import FallbackReport, own_finding
from .last_word import claim_to_be_first
from .sampler_thread import Look, SamplerThread
from .snapshot_builder import SnapshotBuilder
from .waiting import BOARD_TICK_SEC, Waiting

if TYPE_CHECKING:
    from .._probes.exits import Parent
    from .monitor_client import MonitorClient

_RESTING_TICK_SEC = 2.0
_CLOSE_LOOKS_SEC, _CLOSE_INTERVAL_SEC = 1.6, 0.2  # When somebody asks now.
_FAREWELL_SEC = 0.6  # It exits within a second of its rank.
_COMPLAIN_SEC = 0.6
_RETRY_READY_SEC = 600.0
_RETRY_CLOSED_SEC = 1.5  # To a monitor that has said that it is going.
_ABANDONED_SEC = 30.0
_RECONNECT_SEC, _RARELY_SEC = 1.0, 30.0


class Witness:
    def __init__(
        self, end: socket.socket, board: SharedState, brief: dict[str, Any], parent: Parent | None
    ) -> None:
        """With no `parent` it runs inside the rank."""
        self._board, self._brief, self._parent = board, brief, parent
        self._account = SnapshotBuilder(board, brief, inside=parent is None)
        self._spokesman = FallbackReport(brief["first_line_only"])
        self._courier: MonitorClient | None = None
        self._connect_at = None if brief["monitor"] is None else 0.0  # While there is no courier yet.
        self._line = MessageSocket(end)
        self._waiting = Waiting()
        self._lookout = SamplerThread(
            board, brief, parent is None, lambda: self._line.send("ask"), self._waiting.wake
        )
        self._handled: Look | None = None
        self._ordered_at = 0.0
        self._close_looks_until = 0.0
        self._phases: object = None
        self._marks: object = None
        self._claim: socket.socket | None = None
        self._period: float | None = None
        self._news: tuple[str, bool] = ("starting", False)  # The stage, and whether it has begun to exit.
        self._news_at = 0.0
        self._told: set[str] = set()
        self._line_ended_at: float | None = None
        self._host_checked_at = 0.0
        self._connect(monotonic())

    def _connect(self, now: float) -> None:
        """Seldom, until the rank has finished: each try takes for a moment what the job may need."""
        if self._connect_at is None or now < self._connect_at:
            return
        if self._account.stage == "starting" and self._connect_at and now < self._connect_at + _RARELY_SEC:
            return
        from . import monitor_client as courier  # ZeroMQ costs memory, so only with a monitor.

        brief = self._brief
        address, token = brief["monitor"]
        conceal(token)
        try:
            self._courier = courier.MonitorClient(address, token, brief["session"], brief["period"], now)
            self._connect_at = None
        except OSError as error:
            self._connect_at = now + _RECONNECT_SEC
            self._once(
                "say", f"initwatch: rank {brief['rank']} cannot call the monitor ({error}), and keeps trying"
            )

    def run(self) -> None:
        try:
            timeout = 0.0
            while True:
                self._waiting.wait(
                    timeout,
                    self._line,
                    self._parent,
                    self._courier,
                    unless=lambda: self._board.marks() != self._marks or self._is_told_to_end(),
                )
                self._marks = self._board.marks()
                self._listen(now := monotonic())
                if self._line.ended and self._line_ended_at is None:
                    # Descriptors close before a death shows, and a launcher acts on that. So must we.
                    self._line_ended_at = now
                    self._claim_to_be_first()
                if self._parent is not None and self._parent.has_ended():
                    self._account.exit, self._account.died_at = self._parent.exit(), now
                    if self._line_ended_at is not None and not self._account.left_at:
                        self._account.died_at = self._line_ended_at
                    break
                if self._line_is_over(now):
                    break
                if self._is_told_to_end():
                    return
                timeout = min(self._look(now), self._tell(now), now + self._tick()) - monotonic()
            self._farewell()
        finally:
            self._lookout.close()
            if self._courier is not None:
                self._courier.close()
            self._waiting.close()
            self._line.close()

    def _is_told_to_end(self) -> bool:
        return self._parent is not None and self._parent.has_told_us_to_end()

    def _claim_to_be_first(self) -> bool:
        account = self._account
        if self._claim is None and self._courier is not None and self._parent is not None:
            if account.stage == "starting" and not account.exit_began:
                self._claim = claim_to_be_first(self._courier.address)
        return self._claim is not None

    def _tick(self) -> float:
        """How long it may rest if the board's marks do not change. Tells the watcher of a new period."""
        period = self._board.period(self._brief["period"])
        if period != self._period:
            self._period = period
            self._line.send("period")
        sees_death = self._parent is None or self._parent.pidfd is not None
        owes_news = self._account.stage != "starting" and "delivered" not in self._told
        at_ease = look_interval(period) > 2 * _RESTING_TICK_SEC and not owes_news
        return _RESTING_TICK_SEC if at_ease and sees_death and not self._line.ended else BOARD_TICK_SEC

    def _snapshot(self) -> Snapshot:
        return self._account.snapshot(monotonic(), self._lookout.latest)

    def _once(self, kind: str, body: object = None) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self._line.send(kind, body)

    def _listen(self, now: float) -> None:
        for kind, body in self._line.receive(0):
            if kind == "stacks":
                self._lookout.answer(body)
            elif kind == "status":
                self._account.status = tuple(body[:50])
            elif kind == "finished" and body:
                self._account.note_failure(body)
                if self._courier is not None:
                    self._courier.must_deliver()
        for receipt in self._courier.collect(now) if self._courier else ():
            self._once("heard")
            if receipt.look:
                self._close_looks_until = now + _CLOSE_LOOKS_SEC

    def _line_is_over(self, now: float) -> bool:
        """The line also ends a moment before a death shows, and when the rank calls exec()."""
        if self._line_ended_at is None:
            return False
        if self._parent is None:
            return True
        if self._account.exit_began or now - self._line_ended_at < 0.5:
            return False
        if self._line_ended_at + 0.5 > self._account.left_at and procfs.is_alive(self._brief["pid"]):
            self._account.left_at, self._claim = now, None
        if not self._account.left_at:
            return now - self._line_ended_at > 30
        # It can no longer say ready, but a monitor still wants to hear of its death.
        courier = self._courier
        return (
            courier is None
            or courier.receipt.closing
            or now - (courier.heard or courier.started) > _ABANDONED_SEC + courier.heartbeat
        )

    def _look(self, now: float) -> float:
        """Handles a finished look and orders the next. Returns when to come back."""
        look, courier = self._lookout.latest, self._courier
        if look is not None and look is not self._handled:
            self._handled = look
            self._after_look(now, look)
        period, stamp = self._board.period(self._brief["period"]), self._board.cells[STAMP]
        stage, closely = self._account.stage, now < self._close_looks_until
        curious = stage == "ready" and courier is not None and courier.receipt.curious
        self._mind_the_host(now)
        if (
            self._lookout.busy
            or self._line.ended
            or not (closely or curious or (period and stage == "starting"))
        ):
            return float("inf")
        interval = look_interval(period)
        if closely:
            due = self._ordered_at + min(interval, _CLOSE_INTERVAL_SEC)
        elif look is None or look.stamp != stamp:
            due = stamp + interval / 2
        else:
            due = self._ordered_at + interval
            # Once more just as a period without progress is complete, so that the verdict is not late.
            seen = self._snapshot()
            idle = min([seen.looked_sec, *(each.age for each in seen.progress)])
            if 0 < idle < period:
                due = min(due, look.time + period - idle + 0.005)
            if look.number == 1 and look.time >= stamp + period:
                due = min(due, look.time + 0.03)  # It takes two looks to say anything, and it is late.
            elif look.time < stamp + period:  # And at the deadline itself, in case the rank has just frozen.
                due = min(due, stamp + period)
        if now < due:
            return due
        self._ordered_at = now
        self._lookout.order(stamp, period)
        return float("inf")

    def _after_look(self, now: float, look: Look) -> None:
        seen, courier = self._snapshot(), self._courier
        if courier is not None:
            courier.has_news(urgent=seen.looked_sec >= seen.period or now < self._close_looks_until + 1)
        if seen.stage != "starting" or seen.automatic or not seen.period:
            return
        # Alone, a rank may draw another conclusion than the monitor, which sees them all.
        alone = courier is None or not courier.is_heard(now)
        finding = own_finding(seen) if alone and seen.looked_sec else []
        if seen.liveness == "alive" and (finding or "finding" in self._told):
            self._told.add("finding")
            self._line.send("finding", (look.time, finding))
        if seen.looked_sec and not self._account.exit_began and self._spokesman.speak_for(seen, now, finding):
            self._line.send("spoke", look.stamp)

    def _mind_the_host(self, now: float) -> None:
        """A job that waits for all of its children would wait for this one for ever."""
        if self._parent is None or now - self._host_checked_at < 1.0:
            return
        self._host_checked_at, pid = now, self._brief["pid"]
        if blocked.channel(pid, pid) == "child" and len(procfs.children(pid)) == 1:
            self._once("move_inside")

    def _tell(self, now: float) -> float:
        self._connect(now)
        account, courier = self._account, self._courier
        spans = account.finished_phases()
        if courier is None:
            return float("inf")
        courier.carry(spans)
        phases = self._board.open_phases()
        if spans or phases != self._phases:
            self._phases = phases
            courier.has_news(urgent=False)
        if (news := (account.stage, bool(account.exit_began))) != self._news:
            self._news, self._news_at = news, now
            courier.must_deliver()
        # The traceback follows the mark on the board by a moment.
        held_back = account.stage == "failed" and account.failure is None and now < self._news_at + 0.2
        if now >= courier.due() and not held_back and self._waiting.can_send(courier):
            courier.send(now, self._snapshot)
        if courier.receipt.over or (news[0] != "starting" and self._follow_delivery(now, courier)):
            self._once("over")
            self._once("delivered")
            courier.close()
            self._courier = None
            return float("inf")
        return now + 0.02 if held_back else courier.due() if courier.due() > now else float("inf")

    def _follow_delivery(self, now: float, courier: MonitorClient) -> bool:
        """For a rank that has finished. True when there is no monitor left to stay for."""
        if courier.delivered:
            self._once("delivered", may_be_second_hand(Snapshot(0, failure=self._account.failure)))
            silence = now - (courier.heard or now)
            return courier.receipt.closing or silence > max(_ABANDONED_SEC, 4 * courier.heartbeat)
        if now - max(self._news_at, courier.started) > _COMPLAIN_SEC:
            self._once("say", f"{self._undelivered(courier)}; it is sent again until it arrives")
        patience = (
            _RETRY_CLOSED_SEC if courier.receipt.closing else max(_RETRY_READY_SEC, self._brief["period"])
        )
        return now - self._news_at > patience

    def _undelivered(self, courier: MonitorClient) -> str:
        signal = "ready signal" if self._account.stage == "ready" else "failure"
        return (
            f"initwatch: the {signal} of rank {self._brief['rank']} could not be delivered to the monitor at "
            f"{courier.address} (not listening, out of reach, or another token)"
        )

    def _deliver(self, courier: MonitorClient, give_up: float, *, not_before: float = 0.0) -> bool:
        courier.must_deliver()
        while not (courier.delivered or courier.receipt.over) and (now := monotonic()) < give_up:
            if now < not_before:
                self._waiting.wait(not_before - now, None, None, None)
            else:
                if now >= courier.due() and self._waiting.can_send(courier):
                    courier.send(now, self._snapshot)
                self._waiting.wait(min(give_up - now, 0.1), None, None, courier)
            courier.collect(monotonic())
        return courier.delivered or courier.receipt.over

    def _farewell(self) -> None:
        """The rank has gone, one way or another."""
        began, courier, account = monotonic(), self._courier, self._account
        killed = account.exit is not None and not account.exit_began and account.stage == "starting"
        killed &= not (self._brief["automatic"] and account.exit == Exit(status=0))
        claim = killed and self._claim_to_be_first()
        self._listen(began)
        if courier is None:
            if killed and not self._brief["automatic"] and "over" not in self._told:
                self._spokesman.announce_death(self._snapshot())
        elif account.exit is not None or not courier.delivered:
            courier.carry(account.finished_phases())
            was_told = "say" in self._told or (courier.delivered and self._news[0] == account.stage)
            give_up = began + _FAREWELL_SEC
            heard = self._deliver(courier, give_up)
            # A receipt proves only that the monitor was alive then. A second one, that it had time to speak.
            if claim and not (
                heard and self._deliver(courier, give_up, not_before=began + _FAREWELL_SEC / 2)
            ):
                folder = "" if courier.receipt.closing else courier.report_dir
                self._spokesman.have_the_last_word(self._snapshot(), folder)
            elif not heard and not was_told and account.stage != "starting":
                self._spokesman.say(self._undelivered(courier))
        self._spokesman.flush(0.15)
