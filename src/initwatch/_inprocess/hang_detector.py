"""A deadline for the serving loop, with the surface of TensorRT-LLM's class of the same name."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from time import monotonic

from .._base import native
from .._base.formatting import clean
from .._base.launchers import launcher_identity
from .._base.safe_log import SafeLog, check_logger
from .._base.settings import Settings
from .._base.threads import Event, OwnThread, accept_signals, wait_for_end
from . import stacks
from .deadline import LAPSED, NEVER, Deadline
from .providers import Providers, check_provider

_WAIT_SEC = 1.0  # How long status providers, and then the log, may delay the callback.
# From this process's latest arm(), which has usually ended before the serving loop begins.
_armed_rank: int | None = None
_armed_logger: object = None


def note_arming(rank: int, logger: object) -> None:
    global _armed_rank, _armed_logger
    _armed_rank, _armed_logger = rank, logger or _armed_logger


def _hosts_logger() -> object:
    """The logger given to arm(), or else the one to which TensorRT-LLM's own class logs, if that has loaded."""
    logger = _armed_logger or getattr(sys.modules.get("tensorrt_llm.logger"), "logger", None)
    return logger if hasattr(logger, "warning") else None


class _BadTimeout(ValueError, AssertionError):
    """Code written for TensorRT-LLM's class expects an AssertionError."""


class HangDetector:
    """Logs all stacks at ERROR and calls `on_detected` when `timeout` seconds pass without a checkpoint.

    It is disarmed until the first checkpoint after `start()`, and fires once for each lapse.
    `logger` is as for `arm()`. By default it is the host's.
    """

    def __init__(
        self,
        timeout: float | None = None,
        on_detected: Callable[[], object] | None = None,
        *,
        logger: object = None,
    ) -> None:
        check_logger(logger)
        self._logger = logger
        self.timeout = 300 if timeout is None else timeout
        if isinstance(self.timeout, bool | str) or not 0 < self.timeout < NEVER:
            raise _BadTimeout(f"timeout={timeout!r} is not a number of seconds above 0")
        if on_detected is not None and not callable(on_detected):
            raise TypeError(f"on_detected= takes a function, not {on_detected!r:.80}")
        self.on_detected = on_detected or (lambda: None)
        self.active = False
        self._stamp = NEVER  # Written by the job's threads alone. NEVER: disarmed.
        self._detected = False  # Written by the detector's thread.
        self._providers = Providers()
        self._switching = native.RLock()
        self._running: tuple[OwnThread, Event] | None = None  # The thread, and the event that stops it.

    def start(self) -> None:
        with self._switching:
            if (self._running is not None and self._running[0].is_alive()) or Settings().disabled():
                return
            # Cleared before checkpoints count, so that none made during start() is erased.
            self._stamp = NEVER
            self.active = True
            stacks.note_lead()
            stop = Event()
            thread = OwnThread("hang-detector", lambda: self._watch(stop))
            try:
                thread.start()
                self._running = thread, stop
            except RuntimeError as error:
                self.active = False
                self._new_log().fault("the hang detector could not start", error)

    def stop(self) -> None:
        with self._switching:
            running, self._running = self._running, None
            self.active = False
        if running is not None:
            thread, stop = running
            stop.set()
            wait_for_end(thread, _WAIT_SEC)

    def checkpoint(self) -> None:
        """Moves the deadline, and arms the detector."""
        self._stamp = monotonic()  # Before start() this is harmless: start() clears it.

    def disarm(self) -> None:
        """Nothing is detected until the next checkpoint."""
        self._stamp = NEVER

    cancel_task = disarm

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Disarms inside. It does not nest: any checkpoint, and leaving any pause, arms again."""
        self.disarm()
        try:
            yield
        finally:
            self.checkpoint()

    def detected(self) -> bool:
        """True for good once a hang was detected."""
        return self._detected

    def register_status_provider(self, provider: Callable[[], str]) -> None:
        check_provider(provider)
        self._providers.add(provider)

    def __enter__(self) -> HangDetector:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _new_log(self) -> SafeLog:
        return SafeLog(self._logger or _hosts_logger())

    def _watch(self, stop: Event) -> None:
        deadline = Deadline()
        while not stop.is_set():
            now, timeout = monotonic(), self.timeout
            if deadline.look(now, timeout, self._stamp) == LAPSED and deadline.lapses == 1:
                self._fire(self._new_log(), stop)
            # Checkpoints wake nobody. So sleep no longer than `timeout`, even while disarmed: then a
            # checkpoint made during the sleep cannot lapse before it ends.
            stop.wait(max(min(deadline.due, now + min(timeout, 60)) - monotonic(), 0.0))

    def _fire(self, log: SafeLog, stop: Event) -> None:
        rank, pid = launcher_identity(os.environ)[0] if _armed_rank is None else _armed_rank, os.getpid()
        process = f"{clean(socket.gethostname())}, pid {pid}"
        who = process if rank is None else f"rank {rank} ({process})"

        def say(*lines: str) -> None:
            log.say("\n".join(lines), {"rank": rank, "pid": pid}, logging.ERROR)

        try:
            stack_lines = stacks.as_lines(stacks.capture())
            say(f"Hang detected after {self.timeout} seconds. No checkpoint from {who}")
            if status := self._providers.lines(_WAIT_SEC):
                say(*status)
            say("Stacks of all threads:", *stack_lines)
            log.flush(_WAIT_SEC)  # The callback may well end the process.
        except Exception as error:
            log.fault("the hang detector could not dump the stacks", error)
        self._detected = True
        try:
            if not stop.is_set():
                accept_signals()
                self.on_detected()
        except BaseException as error:
            say(clean(f"initwatch: on_detected raised {error!r}"))
