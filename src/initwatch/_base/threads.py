"""initwatch's own threads, and safe ways to wait for them. `_base/__init__.py` says when to use which."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` takes a millisecond to import.
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

from . import c_api, native

_NAME_PREFIX = "initwatch-"
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")  # Never blocked, so that crash handlers work.
_START_SEC = 30.0
_LONGEST_WAIT_SEC = threading.TIMEOUT_MAX
# Each running thread adds itself to both, and removes itself.
own_native_ids: set[int] = set()
own_threads: dict[int, OwnThread] = {}  # By Python's id.


class Event:
    """As threading.Event, for one waiting thread, on a lock that gevent has not patched."""

    def __init__(self) -> None:
        self._is_set = False
        self._lock = native.Lock()  # Released to wake the waiter.
        self._lock.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        with suppress(RuntimeError):  # It was set already.
            self._lock.release()

    def clear(self) -> None:
        self._is_set = False
        self._lock.acquire(False)

    def wait(self, timeout: float = _LONGEST_WAIT_SEC) -> bool:
        if not self._is_set:
            self._lock.acquire(True, max(min(timeout, _LONGEST_WAIT_SEC), 0.0))
        return self._is_set


class _Unlisted(threading.Thread):
    """What `threading.current_thread()` returns on an OwnThread. `threading.enumerate()` never has it."""

    def __init__(self, thread: OwnThread) -> None:
        super().__init__(name=thread.name, daemon=True)
        self._own = thread

    @property
    def ident(self) -> int:
        return self._own.ident

    @property
    def native_id(self) -> int:
        return self._own.native_id

    def is_alive(self) -> bool:
        return self._own.is_alive()

    def join(self, timeout: float | None = None) -> None:
        wait_for_end(self._own, float("inf") if timeout is None else timeout)


def _new_dummy(kind: type, *_: object, **__: object) -> object:
    """The `__new__` of `threading._DummyThread`. Python skips `__init__` if it returns another class."""
    thread = own_threads.get(native.get_ident())
    if thread is None or not thread.is_alive():
        return object.__new__(kind)
    thread.unlisted = thread.unlisted or _Unlisted(thread)
    return thread.unlisted


def _keep_unlisted() -> None:
    """On a thread that it did not start, `threading.current_thread()` makes a dummy, whose `__init__` lists it.

    Every log record calls that function. A job that joins all threads would then fail on our dummy.
    """
    dummy = getattr(threading, "_DummyThread", None)
    if dummy is not None and dummy.__new__ is object.__new__:
        dummy.__new__ = staticmethod(_new_dummy)


class OwnThread:
    """A daemon thread that differs from `threading.Thread` in three ways.

    `threading` does not list it, so a job that joins or counts all threads finds only its own.

    It is a real thread even under gevent or eventlet, so it runs while the job's greenlets hang.

    It has signals blocked. Otherwise a signal that the job blocks in order to take it with sigwait() would
    be delivered here and kill the process. So would SIGPIPE from one of our log lines, if the job has
    restored that signal's default action.
    """

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        self.name, self._target = _NAME_PREFIX + name, target
        self.unlisted: _Unlisted | None = None
        self._running_in = 0  # A pid and not a flag, because a forked child has none of its parent's threads.
        self.ident = self.native_id = 0  # Set once it has started.

    def is_alive(self) -> bool:
        return self._running_in == os.getpid()

    def is_current(self) -> bool:
        return self.is_alive() and self.ident == native.get_ident()

    def start(self) -> None:
        """Raises RuntimeError when threads have run out, and in a subinterpreter."""
        if not c_api.is_main_interpreter():
            raise RuntimeError("a subinterpreter that ended with a thread of ours would abort the process")
        if not hasattr(_signal, "pthread_sigmask"):
            return self._start()
        blocked = _signal.valid_signals() - {getattr(_signal, name) for name in _FAULTS}
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, blocked)
            return self._start()  # The new thread inherits the mask.
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    def _start(self) -> None:
        _keep_unlisted()
        started = Event()
        self._running_in = os.getpid()
        try:
            native.start_new_thread(self._run_own_thread, (started,))
        except RuntimeError:
            self._running_in = 0
            raise
        started.wait(_START_SEC)

    def _run_own_thread(self, started: Event) -> None:
        self.ident, self.native_id = native.get_ident(), native.get_native_id()
        own_native_ids.add(self.native_id)
        own_threads[self.ident] = self
        try:
            started.set()
            self._target()
        finally:
            del own_threads[self.ident]
            own_native_ids.discard(self.native_id)
            self._running_in = 0


def try_thread(name: str, target: Callable[[], object]) -> OwnThread | None:
    """Starts an OwnThread, or returns None when threads have run out."""
    thread = OwnThread(name, target)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def is_own_thread(frames: Sequence[tuple[str, int, str]]) -> bool:
    """Whether a stack, outermost frame first, is an OwnThread's. `threading` lists none, so a dump has no name."""
    return bool(frames) and frames[0][2] == "_run_own_thread"


def kernel_has_thread(native_id: int | None) -> bool:
    """Whether this process has a thread with that id. False where there is no /proc."""
    return os.path.exists(f"/proc/self/task/{native_id}")


def wait_until(condition: Callable[[], object], timeout: float) -> bool:
    """Polls `condition` for up to `timeout` seconds. Use it for every timed wait on one of the job's threads.

    On Python 3.10 and on conda's builds, a timed wait on a lock, an event or a thread follows the wall
    clock. If that clock stepped back an hour, such a wait would hold the job for the hour.
    """
    give_up, pause = monotonic() + timeout, 0.0002
    while not condition():
        if (left := give_up - monotonic()) <= 0:
            return False
        native.sleep(min(pause, left))
        pause = min(2 * pause, 0.005)
    return True


def wait_for_end(thread: OwnThread | None, timeout: float) -> None:
    if thread is not None and not thread.is_current():
        wait_until(lambda: not thread.is_alive(), timeout)


def accept_signals() -> None:
    """Unblocks signals on this thread. Call it before the job's code, whose children would inherit the mask."""
    if hasattr(_signal, "pthread_sigmask"):
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
