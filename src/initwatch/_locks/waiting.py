"""What a wait for a lock says, when, and to whom: the log, and through `declared` the monitor.

The waiting thread speaks for itself. It cannot while it is inside a call to a hung file system, so one
sentry thread, which lives only while some thread is acquiring, speaks for it then.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import suppress

from .. import _api
from .._base.formatting import clean, seconds
from .._base.safe_log import handle_past, has_lost_a_stream
from .._base.settings import Settings
from .._rank import declared
from .evidence import file_system
from .holders import Holder, find_holder

FIRST_WARNING = 10.0
_LONGEST_INTERVAL = 3600.0
_LOOK_INTERVAL = 1.0
_SENTRY_TICK = 0.05
_STUCK_AFTER_TICKS = 20  # Not by the clock, which also runs while the whole process is stopped.


def warn(text: str, **fields: object) -> None:
    armed = _api.current()
    logger = (armed and armed.logger) or logging.getLogger("initwatch")
    with suppress(Exception):  # A broken logger must not cost the job its lock.
        if not isinstance(logger, logging.Logger):
            logger.warning(f"initwatch: {text}")
        elif not has_lost_a_stream(logger):
            logger.warning("initwatch: %s", text, extra=fields)
        elif logger.isEnabledFor(logging.WARNING):
            arguments = logger.name, logging.WARNING, __file__, 0, "initwatch: %s", (text,), None
            handle_past(logger, logger.makeRecord(*arguments, extra=fields))


def with_file_system(path: str, real_path: str) -> str:
    also = "" if os.path.normcase(real_path) == os.path.normcase(path) else f"{clean(real_path)}, "
    return f"{clean(path)} ({also}file system {clean(file_system(real_path)) or 'unknown'})"


def _first_interval() -> float:
    armed = _api.current()
    try:
        period = Settings().period() if armed is None else armed.period
    except ValueError:
        # arm() and Monitor refuse it. Raising here would fail only the runs that happen to meet a holder.
        period = 0.0
    return min(period, FIRST_WARNING) if period > 0 else FIRST_WARNING


class Wait:
    """One acquisition, as a context manager. The sentry reads its fields and may move the next warning."""

    def __init__(self, path: str) -> None:
        self.path = self.real_path = path
        self.contended: str | None = None  # The lock file that was last found held.
        self.holder: Holder | None = None
        self.seen: set[tuple[str, int]] = set()  # The host and the lock's inode, for each holder so far.
        self._began = self._last_heard = time.monotonic()
        self._silent_ticks = 0
        self._sighting: tuple[str, int] | None = None
        self._next_look = 0.0
        self._interval = self._due = 0.0  # Set on first need, since most acquisitions never wait.
        self._schedule = threading.Lock()

    def __enter__(self) -> Wait:
        _sentry.watch(self)
        return self

    def __exit__(self, *_: object) -> None:
        _sentry.waits.discard(self)
        if self.contended:
            declared.waits.pop(threading.get_ident(), None)

    def waited(self) -> float:
        return time.monotonic() - self._began

    def found_held(self, lock_path: str) -> None:
        """Called after each attempt that met a holder."""
        now = self._last_heard = time.monotonic()
        self._silent_ticks = 0
        if self._sighting:  # It counts only now that the lock has been found held on both sides of it.
            self.seen.add(self._sighting)
        due = self._warning_is_due()
        if due or now >= self._next_look or lock_path != self.contended:
            self.look(lock_path)
        if due:
            self._warn(self.describe_holder())

    def look(self, lock_path: str) -> None:
        self.contended = lock_path
        # Soon at first: a holder writes its note just after it takes the lock.
        self._next_look = time.monotonic() + min(_LOOK_INTERVAL, self._interval, 0.05 + self.waited())
        self.holder = find_holder(lock_path, *{self.real_path} - {lock_path})
        facts = {"path": lock_path}
        if holder := self.holder:
            facts.update(holder=str(holder), holder_host=holder.host, holder_pid=str(holder.pid))
            with suppress(OSError):
                self._sighting = holder.host, os.stat(lock_path).st_ino
        if lock_path != self.real_path:
            facts["stands_for"] = self.real_path
        declared.waits[threading.get_ident()] = facts

    def describe_lock(self) -> str:
        return f"the lock {with_file_system(self.path, self.real_path)}"

    def describe_holder(self) -> str:
        twin = f"its local stand-in {clean(self.contended or '')}"
        what = "it" if self.contended == self.real_path else twin
        unknown = "an unknown process, which left no note and is not visible from this host"
        return f"{what} is held by {self.holder or unknown}"

    def speak_if_stuck(self) -> None:
        """Called on the sentry's thread, which must not touch the lock's file system."""
        self._silent_ticks += 1
        if self._silent_ticks >= _STUCK_AFTER_TICKS and self._warning_is_due():
            silent = seconds(time.monotonic() - self._last_heard)
            last_seen = f"; when last seen, {self.describe_holder()}" if self.contended else ""
            self._warn(f"the file system has not answered for {silent}{last_seen}")

    def _warning_is_due(self) -> bool:
        with self._schedule:
            if not self._interval:
                self._interval = self._due = _first_interval()
            waited = self.waited()
            if waited < self._due:
                return False
            self._interval = min(self._interval * 2, _LONGEST_INTERVAL)
            self._due = waited + self._interval
            return True

    def _warn(self, reason: str) -> None:
        waited, holder = self.waited(), self.holder
        warn(
            f"pid {os.getpid()} has waited {seconds(waited)} for {self.describe_lock()}: {reason}",
            lock_path=self.path,
            waited_sec=waited,
            holder=holder._asdict() if holder else None,
        )


class _Sentry:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.waits: set[Wait] = set()
        self._thread: threading.Thread | None = None
        self._guard = threading.RLock()  # Reentrant, for a signal handler that takes a lock.
        self._wake = threading.Event()

    def watch(self, wait: Wait) -> None:
        # With no thread to be had, or none allowed, the waiting thread still speaks for itself.
        with self._guard:
            with suppress(RuntimeError, ValueError):
                if self._thread is None and not Settings().disabled():
                    thread = threading.Thread(target=self._run, name="initwatch-lock-sentry", daemon=True)
                    thread.start()
                    self._thread = thread
            self.waits.add(wait)  # Last, so that a Ctrl-C during the start leaves no wait behind.

    def dismiss_if_idle(self) -> None:
        """Python warns of a fork beside another thread, and ours should not be the reason."""
        thread = self._thread
        if thread and not self.waits:
            self._wake.set()
            thread.join(1.0)

    def _run(self) -> None:
        while True:
            self._wake.wait(_SENTRY_TICK)
            self._wake.clear()
            with self._guard:
                waits = self.waits.copy()
                if not waits:
                    self._thread = None
                    return
            for wait in waits:
                wait.speak_if_stuck()


_sentry = _Sentry()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_sentry.dismiss_if_idle, after_in_child=_sentry.reset)
