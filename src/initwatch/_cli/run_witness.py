"""The witness that `initwatch run` starts as its own child, so that no rank has to start one.

`run` keeps the witness's socket too. If the witness is killed, its ranks connect again, and wait in that socket's
queue for the next. If `run` has no witness, it closes the socket, and the ranks start one as they do elsewhere.
"""

from __future__ import annotations

import os
import socket
from contextlib import closing
from time import monotonic

from .._base import child, witness_socket
from .._base.descriptors import socket_pair
from .._base.message_socket import MessageSocket
from .._base.threads import wait_until
from .._inprocess import yama
from .._monitor.monitor import variables
from .._witness.host import RunConfig

_BETWEEN_REPLACEMENTS_SEC = 60.0
_FLUSH_SEC, _REAP_SEC = 3.0, 0.5


class RunWitness:
    """`variables` must be added to the command's environment, so that its ranks find this witness."""

    def __init__(self, monitor_address: str, token: str, period: float) -> None:
        self._config = RunConfig(os.getpid(), monitor_address, token, period)
        self._job = os.urandom(8).hex()  # Several runs on one host may have the same monitor.
        self.variables = variables(RUN=self._job)
        if yama.is_restricting():
            self.variables |= variables(TRACER=str(os.getpid()))
        self._listener: socket.socket | None = None
        # The witness stays while this is open. It carries the RunConfig, and then the command's pid.
        self._link: MessageSocket[tuple[object, ...], None] | None = None
        self._pid = self._command = 0
        self._may_replace_at = 0.0

    def start(self) -> None:
        if not child.can_start():
            return
        try:
            name = witness_socket.shared_name(self._config.monitor_address, self._job)
            self._listener = self._listener or witness_socket.listen(name)
            ours, theirs = socket_pair()
            with closing(theirs):
                self._link = MessageSocket(ours)
                self._link.send(tuple(self._config))
                self._pid = child.start_witness_of_run(self._listener.fileno(), theirs.fileno())
                for descriptor in (self._listener.fileno(), theirs.fileno()):
                    child.resume_on_input(descriptor, self._pid)
        except (OSError, NotImplementedError):
            self.close()

    def watch_command(self, pid: int) -> None:
        self._command = pid
        if self._link is not None:
            self._link.send((pid,))

    def note_ended(self, pid: int) -> None:
        """A child of `run` has been reaped. If it was the witness, starts another, at most once a minute."""
        if pid != self._pid or self._link is None:
            return
        self._pid = 0
        self._link.close()
        if monotonic() < self._may_replace_at:
            self.close()
        else:
            self._may_replace_at = monotonic() + _BETWEEN_REPLACEMENTS_SEC
            self.start()
            self.watch_command(self._command)

    def flush(self) -> None:
        witness_socket.flush_witnesses(self._config.monitor_address, _FLUSH_SEC)

    def close(self) -> None:
        """The witness exits, or if some rank has outlived the command, stays until that has gone."""
        for sock in (self._listener, self._link):
            if sock is not None:
                sock.close()
        self._listener = self._link = None
        if self._pid:
            wait_until(lambda: child.reap(self._pid), _REAP_SEC)
