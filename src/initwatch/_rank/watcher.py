"""The one long-lived thread in an armed rank: keeps the deadline, and answers the witness.

It never runs the job's code. Log handlers and status providers run on other threads, so one that
hangs cannot stop the reports that go to the monitor.
"""

from __future__ import annotations

from time import monotonic

from .._base import native
from .._base.formatting import clean, phase_path, seconds, stall_line
from .._base.launchers import group_settings
from .._base.threads import Event, OwnThread, wait_for_end, wait_until
from . import stacks
from .deadline import LAPSED, RESUMED, Deadline
from .providers import Providers
from .shared_state import BEAT, FAILED_AT, READY_AT, STAMP, WATCHER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .._base.raw_stacks import RawThread
    from .._base.safe_log import SafeLog
    from .witness_handle import WitnessHandle

# The job never wakes the watcher, so it looks this often for a phase with a shorter period; and less
# often once the witness, which has to look too, has promised to tell it.
TICK_SEC, _RESTING_TICK_SEC = 0.15, 0.7
_DELIVERY_SEC = 0.8
_LAST_CHANCE_SEC = 3.0


class Watcher:
    def __init__(
        self, brief: dict[str, Any], tether: WitnessHandle, voice: SafeLog, disarm: Callable[[], None]
    ) -> None:
        self.providers = Providers()
        self._brief, self._tether, self._voice = brief, tether, voice
        self._disarm = disarm
        self._board = tether.board
        self._thread = OwnThread("watcher", self._run)
        self._wake = Event()  # Used only while there is no witness to wait on.
        self._settled = Event()  # Set by the watcher: nothing more is owed to the monitor.
        self.heard = Event()  # Set by the watcher: the monitor knows of this rank.
        # Written by the thread that disarms.
        self._armed = True
        self._stopping = self._hung_up = False
        self._failure: dict[str, Any] | None = None
        # Written by the watcher.
        self._deadline = Deadline()
        self._logged: list[str] | None = None  # The stacks last logged in the present silence.
        self._losses = 0
        self._will_be_told = self._may_have_lost_a_peer = False
        self._finding: list[str] = []
        self._finding_for = 0.0
        self._monitored = brief["monitor"] is not None
        self._last_resort_used = False
        self._complained = False  # That the monitor does not answer.

    def start(self) -> None:
        self._thread.start()
        self._board.cells[WATCHER] = self._thread.native_id

    def finish(self, error: BaseException | None) -> None:
        """The rank is ready, or has failed. Returns within a second."""
        give_up = monotonic() + _DELIVERY_SEC
        failure = None if error is None else stacks.failure(error)
        if failure and self._board.raised_in[0] == id(error):
            failure["phase"] = self._board.raised_in[1]
        self._failure = failure
        self._armed = False
        try:
            self._board.cells[FAILED_AT if failure else READY_AT] = monotonic()
        except ValueError:
            return  # Stopped already, by the exit hook.
        if self._logged is not None and not failure:
            self._say(f"is ready after {seconds(monotonic() - self._brief['armed_at'])}")
        if self._monitored:
            self._tether.send("finished", failure)
            self._wake.set()
            if self._tether.witness_is_stopped():
                self._hung_up = True
                self._tether.hang_up()  # Wakes the watcher, which has little time to find another way.
            if not self._thread.is_current():
                heard = wait_until(self._settled.is_set, give_up - monotonic())
                if self._may_have_lost_a_peer:  # `_diagnosis.endings` says why it waits.
                    native.sleep(max(give_up - monotonic(), 0.0))
                # A witness process says so itself, even if the rank's next line ends it.
                unspoken = self._hung_up or not self._tether.as_process
                if not heard and unspoken and not self._tether.obstacle and self._thread.native_id:
                    who = f"the monitor has not yet heard that rank {self._brief['rank']} has finished"
                    self._complain(f"initwatch: {who}: the signal could not be delivered, and is sent again")
        if not self._monitored:
            self.stop(give_up - monotonic())
        self._voice.flush(give_up + 0.1 - monotonic())

    def stop(self, timeout: float) -> None:
        """Ends the watcher and the witness, whatever is undelivered."""
        self._armed, self._stopping = False, True
        self._tether.hang_up()
        self._wake.set()
        if not self._thread.native_id:
            self._tether.close()  # Threads had run out.
        else:
            wait_for_end(self._thread, timeout)

    def withdraw(self) -> None:
        """Another arm() takes over."""
        self._armed = False
        self.stop(_DELIVERY_SEC)

    def at_exit(self) -> None:
        """A witness with a monitor stays, to say how the rank ended."""
        armed, self._armed = self._armed, False
        if not self._monitored:
            self.stop(_DELIVERY_SEC)
        elif not self._tether.as_process or self._tether.witness_is_stopped():
            if armed:
                self._tether.send("finished", None)
            wait_until(self._settled.is_set, _DELIVERY_SEC)
            self.stop(_DELIVERY_SEC)
        elif not armed and self._thread.is_alive():
            # A container ends with its first process, and takes along a witness that is slow to start.
            may_give_up = self._brief["pid"] != 1
            wait_until(lambda: self._settled.is_set() or (self._complained and may_give_up), _LAST_CHANCE_SEC)
        self._voice.flush(_DELIVERY_SEC)

    def _run(self) -> None:
        try:
            while not self._stopping:
                try:
                    self._turn()
                except Exception as error:
                    self._voice.fault("the watcher met a fault, and carries on", error)
                    self._wake.wait(TICK_SEC)
        finally:
            self._tether.close()
            self._settled.set()

    def _turn(self) -> None:
        cells = self._board.cells
        cells[BEAT] = now = monotonic()
        timeout = TICK_SEC
        if self._armed:
            period = self._board.period(self._brief["period"])
            event = self._deadline.look(now, period, cells[STAMP])
            if event == LAPSED and (not self._brief["automatic"] or self._board.open_phases()):
                self._report(now, period)
            elif event == RESUMED and self._logged is not None:
                self._logged = None
                self._say(f"is making progress again after {seconds(self._deadline.last_silence)}")
            if self._will_be_told and period > _RESTING_TICK_SEC:
                timeout = _RESTING_TICK_SEC
            timeout = max(min(timeout, self._deadline.due - monotonic()), 0.0)
        elif self._monitored and not self._settled.is_set():
            self._see_it_delivered()
        if self._tether.connected:
            for kind, body in self._tether.receive(timeout):
                self._hear(kind, body)
        elif self._armed or not self._monitored or not self._settled.is_set():
            self._wake.wait(timeout)
            self._wake.clear()
        else:
            self._stopping = True

    def _see_it_delivered(self) -> None:
        """With the witness stopped or gone for good, a thread tells the monitor."""
        if self._stopping or (self._tether.connected and not self._tether.witness_is_stopped()):
            return
        if self._last_resort_used:
            self._tether.complain()
            self._settled.set()
            return
        self._last_resort_used = True
        self._tether.move_inside()
        self._tether.send("finished", self._failure)

    def _hear(self, kind: str, body: Any) -> None:
        if kind == "ask":
            self._send_stacks(stacks.capture())
        elif kind == "finding":
            self._finding_for, self._finding = body
        elif kind == "say":
            self._complain(body)
        elif kind == "period":
            self._will_be_told = True
        elif kind == "heard":
            self.heard.set()
        elif kind == "spoke" and self._armed and self._logged is None:  # For this rank, while it was frozen.
            self._logged, self._deadline.lapses = [], 1
            if body != self._board.cells[STAMP]:
                self._logged, self._deadline.lapses = None, 0
                self._say("is making progress again")
        elif kind == "delivered":
            self._may_have_lost_a_peer = bool(body)
            self._settled.set()
        elif kind == "over":  # The monitor needs nothing more.
            self._monitored = False
            if self._armed and self._brief["automatic"]:
                self._disarm()  # Nobody else will.
            self._stopping = self._stopping or not self._armed
        elif kind == "move_inside" and not self._stopping:
            self._tether.move_inside()
            self._tether.complain()
            if not self._armed:
                self._tether.send("finished", self._failure)
        elif kind == "lost" and not self._stopping and not self._hung_up:
            self._finding, self._will_be_told = [], False
            replaced = self._tether.replace()
            self._voice.fault(
                f"rank {self._brief['rank']} lost its witness"
                + (", and started another" if replaced else " for good; only its own reports remain")
            )
            if not self._armed:
                self._tether.send("finished", self._failure)

    def _complain(self, record: str) -> None:
        if not self._complained:
            self._complained = True
            self._voice.say(record, {"rank": self._brief["rank"], "pid": self._brief["pid"], "phase": []})

    def _send_stacks(self, threads: list[RawThread]) -> None:
        self._tether.send("stacks", {"threads": threads, "settings": group_settings()})

    def _fields(self) -> dict[str, Any]:
        phases = [name for name, *_ in self._board.open_phases()]
        return {"rank": self._brief["rank"], "pid": self._brief["pid"], "phase": phases}

    def _say(self, news: str) -> None:
        fields, brief = self._fields(), self._brief
        where = f", phase {phase_path(fields['phase'])}" if fields["phase"] else ""
        who = f"rank {brief['rank']} ({clean(brief['host'])}, pid {brief['pid']})"
        self._voice.say(f"initwatch: {who} {news}{where}", fields)

    def _report(self, now: float, period: float) -> None:
        brief, fields = self._brief, self._fields()
        threads = stacks.capture()
        first = stall_line(
            brief["rank"], brief["host"], brief["pid"], now - brief["armed_at"], fields["phase"],
            now - self._deadline.since,
        )  # fmt: skip
        # A finding made before the last checkpoint is about some other wait.
        finding = self._finding if self._finding_for >= self._deadline.since else []
        if finding:
            first += f". {finding[0]}"
        lines = stacks.as_lines(threads)
        in_full = (lines != self._logged or self._voice.losses != self._losses) and not brief[
            "first_line_only"
        ]
        self._logged, self._losses = lines, self._voice.losses

        def compose() -> str | None:
            status = self.providers.lines(min(max(period / 20, 0.15), 5.0) if in_full else 0.05)
            if status:
                self._tether.send("status", status)
            if not self._armed:
                return None
            if not in_full:
                return first
            return "\n".join([first, *finding[1:], *(f"  status   {line}" for line in status), *lines])

        self._voice.say(compose, fields)
