"""The rank's handle on its witness: starts it, talks to it, replaces it, and reaps it.

The witness is a child process where one can start, and otherwise a thread. Either way the rank talks to
it over a socket pair, and shares a `SharedState` with it.
"""

from __future__ import annotations

import errno
import os
import socket
import time
from collections.abc import Callable

from .._base import child, shared_file
from .._base.descriptors import above_standard_streams, identity, socket_pair
from .._base.message_socket import MessageSocket
from .._base.safe_log import SafeLog
from .._base.threads import OwnThread, wait_for_end, wait_until
from . import yama
from .shared_state import SIZE, SharedState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .protocol import RankConfig, ToRank, ToWitness

    StartThread = Callable[[socket.socket, SharedState, RankConfig], OwnThread]

_REAP_SEC = 0.5
_YAMA_ANSWER_SEC = 3.0
_BETWEEN_REPLACEMENTS_SEC = 60.0


class WitnessHandle:
    """After `start()`, only the watcher's thread changes it. Any thread may call `send`, `hang_up` or `drop`."""

    def __init__(self, config: RankConfig, as_process: bool, start_thread: StartThread, log: SafeLog) -> None:
        self._config, self._start_thread, self._log = config, start_thread, log
        self._file: int | None = None  # The descriptor behind `state`, which a witness process maps too.
        self._socket: MessageSocket[ToWitness, ToRank] | None = None
        self._process: child.WitnessProcess | None = None
        self._thread: OwnThread | None = None
        self._may_replace_at = 0.0
        self.start_error = ""  # Why the last witness could not start.
        self.as_process = as_process and child.can_start()
        if self.as_process:
            try:
                with above_standard_streams():
                    self._file = shared_file.create()
                    self._file_identity = identity(self._file)
                    os.posix_fallocate(self._file, 0, SIZE)  # Or a full /dev/shm would mean SIGBUS later.
                    self.state = SharedState(self._file)
            except OSError:
                self.as_process = False
        if not self.as_process:
            self._close_file()
            self.state = SharedState()

    @property
    def connected(self) -> bool:
        return self._socket is not None

    def start(self) -> None:
        """If no witness can start, `connected` stays false and `start_error` says why."""
        try:
            ours, theirs = socket_pair()
        except OSError as error:
            self.start_error = repr(error)
            return
        # Other threads must not see the socket yet, because "start" has to be its first message.
        sock: MessageSocket[ToWitness, ToRank] = MessageSocket(ours)
        try:
            if not self._start_process(sock, theirs):
                self._thread = self._start_thread(theirs, self.state, self._config)
            self._socket = sock
        except BaseException as error:
            self._socket = sock
            theirs.close()
            self._release()
            if not isinstance(error, Exception):
                raise
            self.start_error = repr(error)

    def warn_if_missing(self) -> None:
        if not self.connected:
            what = f"rank {self._config['rank']} has no witness, so only its own reports remain"
            if self._config["monitor"] is not None:
                what += ", and the monitor may not hear that it is ready"
            self._log.fault(what, self.start_error)

    def _start_process(self, sock: MessageSocket[ToWitness, ToRank], theirs: socket.socket) -> bool:
        """False if the witness has to be a thread."""
        if not self.as_process or self._file is None:
            return False
        try:
            path = child.import_path()
            with above_standard_streams():
                self._process = child.WitnessProcess(theirs.fileno(), self._file)
        except (OSError, NotImplementedError) as error:
            self.as_process = False  # Not logged: a thread's reports say what it cannot see.
            if getattr(error, "errno", None) == errno.EAGAIN:
                raise  # Pids have run out. A thread needs one too, so leave the rest to the job.
            return False
        theirs.close()
        # The arming thread sends this itself, because the rank may freeze on its very next line.
        ask_about_yama = yama.should_ask_witness()
        sock.send(("start", self._config, path, ask_about_yama))
        # Wait for the answer now. Later, the job may be naming a tracer of its own.
        if ask_about_yama and ("refused", True) in sock.receive(_YAMA_ANSWER_SEC):
            yama.admit_descendants()
        return True

    def send(self, message: ToWitness) -> None:
        if (sock := self._socket) is not None:
            sock.send(message)

    def receive(self, timeout: float) -> list[ToRank]:
        """The last message is "lost" if the witness has gone."""
        if (sock := self._socket) is None:
            return []
        messages = sock.receive(timeout)
        if sock.ended:
            if not sock.is_ours():  # The job closed every descriptor, so the shared file's is gone too.
                self.state.abandon()
                self._file, self._may_replace_at = None, float("inf")
            self._release()
            messages.append(("lost",))
        return messages

    def replace(self) -> bool:
        """Starts another witness, unless the lost one was itself a replacement that did not last."""
        if time.monotonic() < self._may_replace_at:
            return False
        self._may_replace_at = time.monotonic() + _BETWEEN_REPLACEMENTS_SEC
        self.start()
        return self.connected

    def move_inside(self) -> None:
        """Ends the present witness, and starts one as a thread."""
        self.hang_up()
        self._release()
        self.as_process = False
        self.start()

    def is_stopped(self) -> bool:
        """Whether the witness process is stopped, as by SIGSTOP."""
        return (process := self._process) is not None and process.is_stopped()

    def hang_up(self) -> None:
        if (sock := self._socket) is not None:
            sock.hang_up()

    def _release(self) -> None:
        sock, process, thread = self._socket, self._process, self._thread
        self._socket = self._process = self._thread = None
        if sock is not None:
            sock.close()
        if process is not None:
            process.kill()
            wait_until(process.has_ended, _REAP_SEC)
        wait_for_end(thread, _REAP_SEC)  # A thread ends by itself once the socket is closed.

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None and identity(file) == self._file_identity:
            os.close(file)

    def close(self) -> None:
        self._release()
        self.drop()

    def drop(self) -> None:
        """Closes this process's descriptors, and leaves the witness alone. For a forked child."""
        if self._socket is not None:
            self._socket.drop()
        self._close_file()
        self.state.close()
