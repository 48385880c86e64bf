"""file_lock(): takes the lock on the user's path (the shared lock), and its twin on local storage.

Normally a holder takes both. If the file system refuses the shared lock, the holder takes only the twin. So two
processes on one host exclude each other even if the error strikes only one of them.

A process that gets one lock but not the other releases the first before it sleeps. So whoever holds either lock
is running its `with` block, and is the right process to name as the holder.
"""

from __future__ import annotations

import errno
import numbers
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal

from .._base.formatting import clean, seconds
from .._base.threads import is_own_thread
from . import holders, local, paths
from .evidence import kernel_holders, lists_holders
from .native import FORBIDDEN, NativeLock, is_broken, is_held_by_this_thread
from .waiting import LockWait, warn, with_file_system

Fallback = Literal["local", "raise", "unlocked"]

_FALLBACKS = ("local", "raise", "unlocked")
_LONGEST_SLEEP = 0.1
# Once the lock has been found held, a locking error must last this many seconds before we fall back. Otherwise
# one transient error would let us run beside a holder on another host.
GRACE = 5.0

_warned: dict[tuple[str, str], object] = {}
_owners: dict[str, tuple[int, threading.Thread]] = {}  # By real path. Written by whoever holds that lock.


def file_lock(
    path: paths.AnyPath, *, timeout: float | None = None, fallback: Fallback = "local"
) -> AbstractContextManager[None, None]:
    """Excludes other threads, processes and hosts, and a plain filelock.FileLock, for a `with` block.

    A wait logs who holds the lock. After `timeout` seconds, if given, it raises TimeoutError.
    Where locking is broken, `fallback` decides: "local" excludes this host only, "raise" raises the
    OSError, and "unlocked" runs the block with no lock. It is not reentrant.
    """
    shown = paths.absolute(path)
    if timeout is not None:
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout={timeout!r:.80} is not a number of seconds, or None")
        if not timeout >= 0:
            raise ValueError(f"timeout={timeout!r} must be zero or more; give None to wait without limit")
    if fallback not in _FALLBACKS:
        raise ValueError(f"fallback={fallback!r:.80} is not one of {', '.join(_FALLBACKS)}")
    return _FileLock(shown, None if timeout is None else float(timeout), fallback)


def _has_other_threads() -> bool:
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return any(not is_own_thread(thread.name, ()) for thread in others)


class _FileLock:
    """Not a generator, so that an OSError from the `with` block can never be taken for a locking error."""

    def __init__(self, path: str, timeout: float | None, fallback: Fallback) -> None:
        self._arguments = path, timeout, fallback
        self._acquisitions: list[Acquisition] = []

    def __enter__(self) -> None:
        acquisition = Acquisition(*self._arguments)
        acquisition.acquire()
        self._acquisitions.append(acquisition)

    def __exit__(self, *_: object) -> None:
        self._acquisitions.pop().release()


class Acquisition:
    """One acquisition of a lock, and its release."""

    def __init__(self, path: str, timeout: float | None = None, fallback: Fallback = "local") -> None:
        self.host = socket.gethostname()
        self.taken: list[NativeLock] = []
        self.wait = LockWait(path)
        self._timeout = timeout
        self._fallback = fallback
        self._pid = os.getpid()
        self._locks: dict[str, NativeLock] = {}
        self._note_beside: str | None = None
        self._met_holder = False
        self._failing_since: float | None = None

    def acquire(self, unless: Callable[[], bool] | None = None) -> bool:
        """False if the wait ended because `unless()` came true. Then there is nothing to release."""
        sleep = 0.002
        try:
            with self.wait as wait:
                wait.real_path = paths.real(wait.path)
                while contended := self._attempt():
                    if unless and unless():
                        return False
                    is_first = wait.contended is None
                    wait.found_held(contended)
                    if is_first and self._timeout != 0:  # With timeout=0 the caller does not wait.
                        self._refuse_to_wait_on_itself()
                    time.sleep(min(sleep, self._time_left(contended)))
                    sleep = min(sleep * 1.5, _LONGEST_SLEEP)
                if self.taken:
                    _owners[wait.real_path] = self._pid, threading.current_thread()
                    self._note_beside = self.taken[0].path
                    holders.leave_note(self._note_beside, self.host)
        except BaseException:
            self.release()
            raise
        return True

    def release(self) -> None:
        if os.getpid() != self._pid:  # A forked child is leaving the block, but the lock is its parent's.
            return
        try:
            if self._note_beside:
                _owners.pop(self.wait.real_path, None)
                holders.remove_note(self._note_beside)
        finally:
            self._note_beside = None
            while self.taken:
                lock = self.taken.pop()
                try:
                    lock.release()
                except Exception as error:
                    warn(f"could not release the lock {clean(lock.path)} cleanly: {clean(str(error))}")

    def _refuse_to_wait_on_itself(self) -> None:
        """Raises or warns if this thread or process already holds the lock.

        Checking after the first attempt is enough, since a thread that waits here takes no other lock
        meanwhile.
        """
        wait, owner = self.wait, _owners.get(self.wait.real_path)
        is_here = wait.holder is not None and (wait.holder.host, wait.holder.pid) == (self.host, self._pid)
        if owner is not None and owner[0] == self._pid:
            is_nested = owner[1] is threading.current_thread()
        else:
            may_be_here = is_here or (wait.holder is None and not lists_holders())
            is_nested = may_be_here and is_held_by_this_thread(wait.real_path)
        held = f"already holds the lock {clean(wait.path)}"
        why = "the lock is not reentrant"
        if is_nested and self._timeout is None:
            raise RuntimeError(f"this thread {held}, so waiting for it would be a deadlock: {why}")
        if is_nested:
            warn(f"this thread {held}, so it can only time out: {why}", lock_path=wait.path)
        elif is_here and not _has_other_threads():
            # Only warn: a greenlet or a signal handler may still release it.
            warn(
                f"this process {held} by other means, and no other thread can release it", lock_path=wait.path
            )

    def _time_left(self, contended: str) -> float:
        """How long to sleep at most. Raises TimeoutError when the timeout has passed."""
        wait = self.wait
        if self._timeout is None:
            return _LONGEST_SLEEP
        waited = wait.waited()
        if waited < self._timeout:
            return self._timeout - waited
        wait.look_up_holder(contended)
        raise TimeoutError(
            f"timed out after {seconds(waited)} waiting for {wait.describe_lock()}: {wait.describe_holder()}"
        )

    def _take(self, path: str) -> bool:
        if path not in self._locks:
            self._locks[path] = NativeLock(path)
        if taken := self._locks[path].attempt():
            self.taken.append(self._locks[path])
        return taken

    def _attempt(self) -> str | None:
        """Takes every lock that it needs and returns None, or takes none and returns the held one's path."""
        shared = self.wait.real_path
        try:
            taken = self._take(shared)
        except OSError as error:
            if not is_broken(error):
                raise
            return shared if self._may_be_transient(error) else self._fall_back(error)
        self._failing_since = None
        self._met_holder = not taken
        if not taken:
            return shared
        try:
            twin = local.twin_of(shared, self.host)
            if self._take(twin):
                return None
        except OSError:
            return None  # The shared lock works, and a full or missing /tmp must not stop a healthy job.
        self.release()
        return twin

    def _may_be_transient(self, error: OSError) -> bool:
        if not self._met_holder or error.errno in FORBIDDEN:
            return False
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        return time.monotonic() - self._failing_since < GRACE

    def _fall_back(self, error: OSError) -> str | None:
        wait = self.wait
        if self._fallback == "raise":
            error.filename = error.filename or (wait.path if error.strerror else None)
            raise error
        if self._fallback == "unlocked":
            self._warn_once(error, "Running unlocked: nothing is excluded")
            return None
        try:
            twin = local.twin_of(wait.real_path, self.host)
            taken = self._take(twin)
        except OSError as second:
            raise paths.explained(error, wait.path, f"and a local lock failed too: {second}") from error
        self._warn_once(
            error, f"Using this user's local lock {clean(twin)} instead, which excludes only this host"
        )
        if not taken:
            return twin
        # A plain filelock, or another user's process, does not take our twin. The kernel may still show that it
        # holds the lock.
        if kernel_holders(wait.real_path):
            self.release()
            return wait.real_path
        return None

    def _warn_once(self, error: OSError, consequence: str) -> None:
        wait, token = self.wait, object()
        # setdefault is atomic, so only one thread warns.
        if _warned.setdefault((wait.real_path, self._fallback), token) is token:
            name = errno.errorcode.get(error.errno or 0, type(error).__name__)
            warn(
                f"cannot lock {with_file_system(wait.path, wait.real_path)}: "
                f"{clean(str(error.strerror or error))} ({name}). {consequence}",
                lock_path=wait.path,
            )
