"""Watches the processes under `initwatch run` that are not ranks: launchers, servers and engine cores.

They have no watcher, so all is read from outside: stacks by py-spy, and phases from the shared state that the
hooks keep in a process that has any. What lies below a rank is left to that rank's witness.
"""

from __future__ import annotations

import socket
import time

import zmq
from msgspec import structs

from .._base.formatting import clean
from .._base.settings import DEFAULT_PERIOD, look_interval
from .._channel import messages
from .._channel.keys import derive
from .._channel.messages import Processes, Receipt
from .._channel.sockets import Uplink
from .._model.evidence import Snapshot, Span
from .._probes import procfs
from .._rank.shared_state import STAMP, WATCHER, SharedState
from .._sampling.helpers import note_awaited
from .._sampling.outside import OutsideProcess, is_python
from .._sampling.states import state_of

MOST_PROCESSES = 64
_MOST_SPANS = 128  # Of each process, the longest.
_LIST_SEC = 1.0  # While a process is in a phase, the tree is listed at least this often.
_YOUNG_SEC = 30.0  # And so it is for this long after the command has started.
_BURST_SEC, _BURST_INTERVAL_SEC = 1.6, 0.4  # When the monitor asks for a look now: how long, and how often.


class _Member:
    """One process, and the phases that it has finished."""

    def __init__(self, pid: int) -> None:
        self.process = OutsideProcess(pid)
        self.state: SharedState | None = None
        self._began = time.monotonic() - self.process.age
        self._stamp = self._began
        self._serial = 0
        self._finished: list[Span] = []

    def look(self, ranks: set[int]) -> None:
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
        now, phases = time.monotonic(), self.state.open_phases() if self.state else []
        running = tuple(Span(clean(name), start - self._began) for name, start, *_ in phases)
        seen = self.process.snapshot_by_role(self.state.period(period) if self.state else period)
        return structs.replace(
            seen,
            elapsed_sec=now - self._began,
            quiet_sec=now - self._stamp,
            phase=tuple(span.name for span in running),
            spans=(*self._finished, *running),
        )

    def close(self) -> None:
        self.process.close()
        if self.state is not None:
            self.state.close()


class TreeWitness:
    def __init__(self, command: int, address: str, token: str, period: float) -> None:
        """`command` is the pid of the command that `run` has started."""
        self._command, self._period = command, period
        self._interval = look_interval(period or DEFAULT_PERIOD)
        self._uplink = Uplink(address, derive(token))
        self._members: dict[int, _Member] = {}
        self._ranks: set[int] = set()
        self._receipt = Receipt()
        self._began, self._burst_until = time.monotonic(), 0.0

    def run(self) -> None:
        """Returns when the command has ended, or the monitor closes."""
        looked_at = time.monotonic() - self._interval / 2
        sent: object = None
        try:
            while procfs.is_alive(self._command) and not self._receipt.closing:
                now = time.monotonic()
                interval = (
                    min(self._interval, _BURST_INTERVAL_SEC) if now < self._burst_until else self._interval
                )
                self._list([] if self._receipt.over else [self._command])
                if is_due := now >= looked_at + interval:
                    looked_at = now
                    for member in self._members.values():
                        member.look(self._ranks)
                marks = {
                    pid: member.state and bytes(member.state.marks()) for pid, member in self._members.items()
                }
                if (is_due or marks != sent) and self._send():
                    sent = marks
                self._wait(min(looked_at + interval - time.monotonic(), self._listing_interval()))
        finally:
            self._list([])
            self._uplink.close()

    def _listing_interval(self) -> float:
        """New processes and phases are looked for often only while the job is plainly starting."""
        states = (member.state for member in self._members.values() if member.state)
        is_starting = (
            any(state.open_phases() for state in states) or time.monotonic() - self._began < _YOUNG_SEC
        )
        return _LIST_SEC if is_starting else self._interval

    def _list(self, pending: list[int]) -> None:
        """Makes the members those processes and their descendants, down to the ranks."""
        earlier, self._members, self._ranks = self._members, {}, set()
        while pending and len(self._members) < MOST_PROCESSES:
            pid = pending.pop(0)
            if not procfs.is_alive(pid) or (pid != self._command and procfs.is_witness(pid)):
                continue
            state = state_of(pid)
            if state is not None and state.cells[WATCHER]:
                self._ranks.add(pid)
                state.close()
                continue
            member = self._members[pid] = earlier.pop(pid) if pid in earlier else _Member(pid)
            if member.state is None:
                member.state = state
            elif state is not None:
                state.close()
            pending += procfs.children(pid)
        for member in earlier.values():
            member.close()

    def _send(self) -> bool:
        snapshots = tuple(member.snapshot(self._period) for member in self._members.values())
        return self._uplink.send(messages.encode(Processes(clean(socket.gethostname()), snapshots)))

    def _wait(self, timeout: float) -> None:
        self._uplink.socket.poll(int(1000 * max(timeout, 0.01)), zmq.POLLIN)
        for receipt in self._uplink.receive():
            if isinstance(receipt, Receipt):
                self._receipt = receipt
                self._burst_until = time.monotonic() + _BURST_SEC if receipt.look else self._burst_until
