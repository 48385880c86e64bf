"""arm() and its kin: puts a watcher and a witness together, and takes them apart at fork and exit."""

from __future__ import annotations

import atexit
import functools
import os
import socket
import sys
from time import monotonic

from ._base import native
from ._base.launchers import group_settings, launcher_identity
from ._base.masking import conceal
from ._base.safe_log import SafeLog, check_logger
from ._base.settings import DEFAULT_PERIOD, DISABLED_TICKET, Settings, parse_ticket, whole_number
from ._base.threads import wait_until
from ._rank import marks, stacks
from ._rank.providers import check_provider
from ._rank.shared_state import BEAT, EXIT_AT, STAMP
from ._rank.watcher import Watcher
from ._rank.witness_handle import WitnessHandle
from ._witness.loading import start_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any


# Both under `_switching`. `_latest` outlives disarm(), while its witness waits for the other ranks.
_current: Arming | None = None
_latest: Arming | None = None
_switching = native.RLock()
_hooked_pid = 0
_INTRODUCTION_SEC = 0.3
_FORK_WAIT_SEC = 30.0


class Arming:
    """One stretch from arm() to disarm()."""

    def __init__(
        self, brief: dict[str, Any], as_process: bool, logger: object, given: dict[str, Any]
    ) -> None:
        self.given = given  # The arguments of arm().
        self.lineage = object()  # Shared with any arming that takes over from this one.
        self.rank: int = brief["rank"]
        self.period: float = brief["period"]
        self.monitor: tuple[str, str] | None = brief["monitor"]
        self.world: str = brief["world"]
        self.automatic: bool = brief["automatic"]
        self.voice = SafeLog(logger)
        self.logger = self.voice.logger
        self.tether = WitnessHandle(brief, as_process, start_thread, self.voice)
        self.watcher = Watcher(brief, self.tether, self.voice, lambda: _finish(None, only=self.lineage))
        cells = self.tether.board.cells
        cells[STAMP] = cells[BEAT] = brief["armed_at"]

    def start(self) -> bool:
        self.tether.start()
        try:
            self.watcher.start()
        except RuntimeError as error:
            if not self.tether.connected:
                self.tether.close()
                self.voice.fault("no thread could start, so this rank is not watched", error)
                return False
            self.voice.fault("no thread could start, so only the witness watches this rank", error)
        self.tether.complain()
        return True


class Armed:
    """What arm() returns. As a context manager it disarms on success and reports an exception."""

    def __init__(self, lineage: object) -> None:
        self._lineage = lineage

    def __enter__(self) -> Armed:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._lineage is not None:
            _finish(error, only=self._lineage)


def current() -> Arming | None:
    return _current


def _identify(rank: int | None, world_size: int | None) -> tuple[int, int | None]:
    found_rank, found_size = launcher_identity(os.environ)
    rank = (found_rank or 0) if rank is None else whole_number(rank, "rank", 0)
    if world_size is None:
        # A launcher that gave another rank is describing another world.
        return rank, found_size if rank == found_rank else None
    if rank >= whole_number(world_size, "world_size", 1):
        raise ValueError(f"rank {rank} is outside a world of size {world_size}: ranks count from 0")
    return rank, int(world_size)


def arm(
    rank: int | None = None,
    *,
    world_size: int | None = None,
    stall_warn_sec: float | str | None = None,
    monitor: str | None = None,
    witness: str | None = None,
    logger: object = None,
) -> Armed:
    """Starts watching this rank's startup, until disarm(). Best used as `with initwatch.arm():`.

    It starts a thread and a small child process; `witness="thread"` does without the process.
    `rank=None` reads the launcher's variables. `monitor` is a `Monitor.ticket`.
    """
    return arm_as(rank, world_size, stall_warn_sec, monitor, witness, logger)


def arm_as(
    rank: int | None,
    world_size: int | None,
    stall_warn_sec: float | str | None = None,
    ticket: str | None = None,
    witness: str | None = None,
    logger: object = None,
    *,
    automatic: bool = False,
    world: str = "",
) -> Armed:
    """arm(), with what hooks add. A rank armed by a hook logs only inside phases, and is ready at a clean exit."""
    global _current, _latest
    settings = Settings()
    if settings.disabled() or ticket == DISABLED_TICKET:
        return Armed(None)
    check_logger(logger)
    given = {
        "rank": rank,
        "world_size": world_size,
        "stall_warn_sec": stall_warn_sec,
        "witness": witness,
        "logger": logger,
    }
    old = _current
    if old is not None and not automatic:  # A second call keeps what it does not change.
        given = {name: old.given[name] if value is None else value for name, value in given.items()}
        rank, world_size, stall_warn_sec, witness, logger = given.values()  # type: ignore[assignment]
    rank, world_size = _identify(rank, world_size)
    if ticket is None:
        monitor, default_period = (
            (old.monitor, old.period) if old and not old.automatic else (settings.monitor(), DEFAULT_PERIOD)
        )
    else:
        address, default_period, token = parse_ticket(ticket)
        monitor = (address, token) if address else None
    if monitor is not None:
        conceal(monitor[1])
    period = settings.period(stall_warn_sec, default_period)
    as_process, first_line_only = settings.witness(witness) == "process", settings.brief()
    with _switching:
        if (old := _current) is not None:
            if not old.automatic and (automatic or (rank, monitor) == (old.rank, old.monitor)):
                return Armed(old.lineage)
            world = world or old.world
        marks.point_at(None)
        if _latest is not None:
            _latest.watcher.withdraw()
        _current = _latest = None
        if not period and monitor is None:
            return Armed(None)
        brief = {
            "rank": rank,
            "world_size": world_size,
            "world": world,
            "automatic": automatic,
            "period": period,
            "monitor": monitor,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "session": os.urandom(8).hex(),
            "armed_at": monotonic(),
            "lead": stacks.note_lead(),
            "settings": group_settings(),
            "first_line_only": first_line_only,
        }
        arming = Arming(brief, as_process, logger, dict.fromkeys(given) if automatic else given)
        if old is not None:
            arming.lineage = old.lineage
            arming.watcher.providers.adopt(old.watcher.providers)
        try:
            if not arming.start():
                return Armed(None)
        except BaseException:  # Ctrl-C.
            arming.watcher.withdraw()
            raise
        _current = _latest = arming
        marks.point_at(arming.tether.board)
        _install_hooks()
    if monitor is not None and not arming.tether.as_process:
        # A thread cannot tell of a rank that freezes on its next line.
        wait_until(arming.watcher.heard.is_set, _INTRODUCTION_SEC)
    return Armed(arming.lineage)


def disarm() -> None:
    """This rank is ready. Blocks for a second at most."""
    _finish(None)


def fail(exception: BaseException) -> None:
    """This rank's startup failed with `exception`. Disarms."""
    if not isinstance(exception, BaseException):
        raise TypeError(f"fail() takes the exception, not {exception!r:.80}")
    _finish(exception)


def add_status_provider(fn: Callable[[], str]) -> None:
    """`fn()` returns a string that is added to each of this rank's reports, until disarm()."""
    check_provider(fn)
    if (arming := _current) is not None:
        arming.watcher.providers.add(fn)


def _finish(error: BaseException | None, only: object = None) -> None:
    global _current
    with _switching:
        arming = _current
        if arming is None or only not in (None, arming.lineage):
            return
        _current = None
        marks.point_at(None)
        if isinstance(sys.excepthook, _ExceptHook):
            sys.excepthook = sys.excepthook.previous
    try:
        arming.watcher.finish(error)
    except Exception as fault:
        arming.voice.fault("disarming met a fault", fault)


class _ExceptHook:
    """Reports an exception that reaches the top of the program, which may then linger for ever."""

    def __init__(self, previous: Callable[..., object]) -> None:
        self.previous = previous

    def __call__(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            self.previous(kind, error, traceback)  # First, since a monitor may have the job ended at once.
        finally:
            if not hasattr(sys, "ps1"):  # At an interactive prompt the program goes on.
                _finish(error)


def _install_hooks() -> None:
    global _hooked_pid
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook(sys.excepthook)
    if _hooked_pid == os.getpid():
        return
    _hooked_pid = os.getpid()
    # Registered now and not at import, to run before mpi4py's and torch's, which can hang.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    process, util = sys.modules.get("multiprocessing.process"), sys.modules.get("multiprocessing.util")
    if process is not None and util is not None and process.parent_process() is not None:
        util.Finalize(None, _at_exit, exitpriority=0)  # Forked workers skip atexit.


def _at_exit() -> None:
    global _current, _latest
    error = getattr(sys, "last_value", None)
    if isinstance(error, BaseException) and not hasattr(sys, "ps1") and _reached_the_top(error):
        _finish(error)  # Somebody replaced our excepthook.
    if _current is not None and _current.automatic and os.getpid() == 1:
        _finish(None)  # Its witness goes with it, and cannot tell of a clean exit.
    arming, _current, _latest = _latest, None, None
    marks.point_at(None)
    if arming is not None:
        try:
            arming.tether.board.cells[EXIT_AT] = monotonic()
        except ValueError:
            pass  # All is over already.
        arming.watcher.at_exit()


def _reached_the_top(error: BaseException) -> bool:
    """pytest and debuggers set sys.last_value too."""
    return error.__traceback__ is not None and error.__traceback__.tb_frame.f_code.co_name in (
        "<module>",
        "_run_module_as_main",
    )


def _after_fork() -> None:
    global _current, _latest
    arming, _current, _latest = _latest, None, None
    _switching._at_fork_reinit()  # type: ignore[attr-defined]
    marks.point_at(None)
    if arming is not None:
        arming.tether.drop()


# A child forked in the middle of arm() would inherit import locks that nobody releases, so a fork waits.
# The parent's hooks are native, since a Ctrl-C in one of Python would be swallowed and leave the lock held.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=functools.partial(_switching.acquire, timeout=_FORK_WAIT_SEC),
        after_in_parent=_switching.release,
        after_in_child=_after_fork,
    )
