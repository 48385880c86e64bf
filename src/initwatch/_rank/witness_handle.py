"""A rank's hold on its witness: starts it, talks to it, replaces it, and reaps it."""

from __future__ import annotations

import errno
import os
import time

from .._base import child, native, shared_file
from .._base.message_socket import MessageSocket, identity
from .._base.threads import wait_until
from . import yama
from .shared_state import SIZE, SharedState

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable
    from typing import Any, Protocol

    from .._base.safe_log import SafeLog

    class Witness(Protocol):
        def gone(self) -> bool: ...
        def is_stopped(self) -> bool: ...
        def end(self) -> None: ...

    StartThread = Callable[[socket.socket, SharedState, dict[str, Any]], Witness]

_REAP_SEC = 0.5
_TRIAL_SEC = 3.0
_BETWEEN_REPLACEMENTS_SEC = 60.0


class WitnessHandle:
    """After `start()` only the watcher's thread calls it, but for `send`, `hang_up` and `drop`."""

    def __init__(
        self, brief: dict[str, Any], as_process: bool, start_thread: StartThread, voice: SafeLog
    ) -> None:
        self._brief = brief  # All that the witness needs to know, the token included.
        self._start_thread = start_thread
        self._voice = voice
        self._memory: int | None = None
        self._line: MessageSocket | None = None
        self._witness: Witness | None = None
        self._may_replace_at = 0.0
        self.obstacle = ""  # Why the last witness could not start.
        self.as_process = as_process and child.can_start()
        if self.as_process:
            try:
                with child.LowDescriptorsFilled():
                    self._memory = shared_file.create()
                    self._memory_identity = identity(self._memory)
                    os.posix_fallocate(self._memory, 0, SIZE)  # Or a full /dev/shm would mean SIGBUS later.
                    self.board = SharedState(self._memory)
            except OSError:
                self.as_process = False
        if not self.as_process:
            self._close_memory()
            self.board = SharedState()

    @property
    def connected(self) -> bool:
        return self._line is not None

    def start(self) -> None:
        try:
            with child.LowDescriptorsFilled():
                ours, theirs = native.socket_pair()
        except OSError as error:
            self.obstacle = repr(error)
            return
        line = MessageSocket(ours)  # Kept from other threads until the brief is in it.
        try:
            self._witness = self._start_process(line, theirs) or self._start_thread(
                theirs, self.board, self._brief
            )
            self._line = line
        except BaseException as error:
            self._line = line
            theirs.close()
            self._release()
            if not isinstance(error, Exception):
                raise
            self.obstacle = repr(error)

    def complain(self) -> None:
        """Says so, once, if there is no witness."""
        if not self.connected:
            unheard = (
                "" if self._brief["monitor"] is None else ", and the monitor may not hear that it is ready"
            )
            what = f"rank {self._brief['rank']} has no witness, so only its own reports remain{unheard}"
            self._voice.fault(what, self.obstacle)

    def _start_process(self, line: MessageSocket, theirs: socket.socket) -> Witness | None:
        if not self.as_process or self._memory is None:
            return None
        try:
            path = child.import_path()
            with child.LowDescriptorsFilled():
                self._witness = witness = child.Child(theirs.fileno(), self._memory)
        except (OSError, NotImplementedError) as error:
            self.as_process = False  # As a thread, its reports say what it cannot see.
            if getattr(error, "errno", None) == errno.EAGAIN:
                raise  # Pids have run out, and threads draw on the same ones.
            return None
        theirs.close()
        # Sent by the arming thread, because the rank may freeze on its very next line.
        try_reading = yama.is_open_question()
        line.send("brief", {**self._brief, "path": path, "try_reading": try_reading})
        # Not later, when the job may be naming a tracer of its own.
        if try_reading and ("refused", True) in line.receive(_TRIAL_SEC):
            yama.admit_descendants()
        return witness

    def send(self, kind: str, body: Any = None, *, patience: float = 0.0) -> None:
        line = self._line
        if line is not None:
            line.send(kind, body, patience=patience)

    def receive(self, timeout: float) -> list[tuple[str, Any]]:
        """Ends with ("lost", None) when the witness has gone."""
        line = self._line
        if line is None:
            return []
        messages = line.receive(timeout)
        if line.ended:
            if not line.is_ours():  # The job closed every descriptor. None of them is ours any more.
                self.board.abandon()
                self._memory, self._may_replace_at = None, float("inf")
            self._release()
            messages.append(("lost", None))
        return messages

    def replace(self) -> bool:
        """Starts another witness, unless the lost one was itself a replacement that did not last."""
        if time.monotonic() < self._may_replace_at:
            return False
        self._may_replace_at = time.monotonic() + _BETWEEN_REPLACEMENTS_SEC
        self.start()
        return self.connected

    def move_inside(self) -> None:
        """Carries on with a thread, where a process cannot serve."""
        self.hang_up()
        self._release()
        self.as_process = False
        self.start()

    def witness_is_stopped(self) -> bool:
        return self._witness is not None and self._witness.is_stopped()

    def hang_up(self) -> None:
        line = self._line
        if line is not None:
            line.hang_up()

    def _release(self) -> None:
        line, witness, self._line, self._witness = self._line, self._witness, None, None
        if line is not None:
            line.close()
        if witness is not None:
            witness.end()
            wait_until(witness.gone, _REAP_SEC)

    def _close_memory(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None and identity(memory) == self._memory_identity:
            os.close(memory)

    def close(self) -> None:
        self._release()
        self._close_memory()
        self.board.close()

    def drop(self) -> None:
        """In a forked child: closes the copies, and leaves the parent's witness alone."""
        if self._line is not None:
            self._line.drop()
        self._close_memory()
        self.board.close()
