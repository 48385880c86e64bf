"""Arms a process that never imports initwatch, if it is a rank, and names the steps of its startup.

A rank's helpers inherit its variables. So the first process to find them leaves a claim in the
environment, and a process that finds a claim on the same variables is a helper. Joining a group
outranks that: whoever joins is a rank, and an ancestor that has claimed but not joined was a launcher.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
from types import SimpleNamespace

from .. import _api
from .._base.formatting import clean
from .._base.settings import Settings
from .._base.streams import write_stderr
from .._monitor.origin import Origin
from .._rank.marks import phase
from . import identify, kill_notes
from .imports import Imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

CLAIM = "INITWATCH_CLAIM"  # "SIGNATURES PID STAGE", where STAGE is one of these:
_ARMED, _JOINED, _LAUNCHER = "armed", "joined", "launcher"
_C10D, _MPI, _MPI_PHASE = "torch.distributed.distributed_c10d", "mpi4py.MPI", "MPI_Init"
_GROUP_ARGUMENTS = ("backend", "init_method", "timeout", "world_size", "rank", "store")

_imports: Imports | None = None
_armed = SimpleNamespace(pid=0, rank=0, size=None)  # What a hook armed last, maybe before a fork.
_faulted = False


def _harmless(function: Callable[..., Any]) -> Callable[..., Any]:
    """A fault in a hook costs one line, never the job."""

    def guarded(*arguments: Any) -> Any:
        global _faulted
        try:
            return function(*arguments)
        except Exception as error:
            if not _faulted:
                _faulted = True
                write_stderr(clean(f"initwatch: pid {os.getpid()} may run unwatched: {error}"), patience=0)
            return None

    return guarded


@_harmless
def start() -> None:
    """Called as an interpreter starts under a session."""
    settings = Settings()
    # A job with a Monitor of its own has pointed its workers there, and arms them itself.
    session, monitor = settings.find("AUTO"), settings.find("MONITOR")
    if session is not None and monitor is not None and session[1] == monitor[1] and not settings.disabled():
        install()
        kill_notes.install()
        arm_from_variables(settings.find("LONE") is not None)


def install() -> None:
    """From now on this process arms when it joins a group."""
    global _imports
    if _imports is None:
        _imports = Imports(_before_import, _after_import)
        _harmless(_imports.install)()
        for name in (_C10D, _MPI):
            if name in sys.modules:
                _after_import(name, sys.modules[name])


def _claim() -> tuple[str, int, str]:
    parts = os.environ.get(CLAIM, "").split()
    return (parts[0], int(parts[1]), parts[2]) if len(parts) == 3 and parts[1].isdecimal() else ("", 0, "")


def _leave_claim(stage: str) -> None:
    identities = {identify.rank_and_size(os.environ)}
    if _armed.pid == os.getpid():
        identities |= {(_armed.rank, _armed.size), (_armed.rank, None)}
    signatures = ",".join(identify.signature(os.environ, *each) for each in identities)
    os.environ[CLAIM] = f"{signatures} {os.getpid()} {stage}"


def _starter() -> str:
    """The parent; under MPICH the launcher's proxy, whatever shells lie between."""
    pid = os.getppid()
    try:
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link:
            pid = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED) or pid
    except (KeyError, ValueError, OSError, AttributeError):
        pass
    return f"{socket.gethostname()} pid {pid}"


def _arm(rank: int, size: int | None, origin: Origin) -> None:
    _, claimant, stage = _claim()
    origin.parent = claimant if stage == _ARMED and claimant != os.getpid() else 0
    _armed.pid, _armed.rank, _armed.size = os.getpid(), rank, size
    _leave_claim(_ARMED)
    _api.arm_as(rank, size, automatic=True, world=str(origin))
    process, util = sys.modules.get("multiprocessing.process"), sys.modules.get("multiprocessing.util")
    if process is not None and util is not None and process.parent_process() is not None:
        util.Finalize(None, _report_a_workers_error, exitpriority=1)


def _report_a_workers_error() -> None:
    """multiprocessing keeps it from sys.excepthook, and torch's spawn turns it into sys.exit(1)."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    if error is not None:
        _api.fail(error)


@_harmless
def arm_from_variables(lone: bool = False) -> None:
    name = identify.program(sys.orig_argv)
    rank, size = identify.rank_and_size(os.environ)
    if rank is None and lone:
        rank, size = 0, 1
    if rank is None or identify.is_tool(name):
        return
    signatures, claimant, _ = _claim()
    is_claimed = identify.signature(os.environ, *identify.rank_and_size(os.environ)) in signatures.split(",")
    if identify.is_launcher(name):
        _leave_claim(_LAUNCHER)
    elif not is_claimed or claimant == os.getpid():  # Its own, after exec().
        _arm(rank, size, identify.origin(os.environ, _starter()))


def _join(rank: int | None, size: int | None, meeting: str | None) -> None:
    """This process is about to join a group. With no `meeting` that is MPI's."""
    _, claimant, stage = _claim()
    mine = _armed.pid == os.getpid()
    helper = stage in (_ARMED, _JOINED) and claimant != os.getpid()
    if rank is not None and (size is None or rank < size):
        as_launched = (rank, size) == identify.rank_and_size(os.environ)
        if mine:
            # A task that forms a larger group with workers of its own, as under `srun -n 1`.
            wanted = stage == _ARMED and size != _armed.size and (_armed.size == 1 or _api.current() is None)
        else:
            wanted = not helper or (stage == _ARMED if as_launched else size != 1)
        if wanted and (meeting is None or (as_launched and (helper or "RANK" in os.environ))):
            _arm(rank, size, identify.origin(os.environ, _starter()))
        elif wanted:
            _arm(rank, size, Origin("", meeting or _starter()))
    if _armed.pid == os.getpid():
        _leave_claim(_JOINED)


def _join_mpi(*_: object) -> None:
    _join(*identify.rank_and_size(os.environ), None)


def _join_torch(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    _join(
        *identify.group_call({**dict(zip(_GROUP_ARGUMENTS, arguments, strict=False)), **keywords}, os.environ)
    )
    if _imports is not None:
        _imports.leave_phases()


@_harmless
def _before_import(name: str) -> str | None:
    if name != _MPI or not getattr(getattr(sys.modules.get("mpi4py"), "rc", None), "initialize", True):
        return None
    _join_mpi()
    return _MPI_PHASE


@_harmless
def _after_import(name: str, module: ModuleType) -> None:
    if name == _C10D:
        holders = [module, sys.modules.get("torch.distributed")]
        _wrap(holders, "init_process_group", "init_process_group", _join_torch)
        _wrap(holders, "new_group", "new_group", None)
    elif name == _MPI:
        _wrap([module], "Init", _MPI_PHASE, _join_mpi)
        _wrap([module], "Init_thread", _MPI_PHASE, _join_mpi)
        _report_aborts(module)


def _report_aborts(mpi: ModuleType) -> None:
    """`python -m mpi4py` turns sys.exit(3) into MPI_Abort, and the launcher then kills all ranks alike."""
    set_status = getattr(mpi, "_set_abort_status", None)

    def report_and_set(status: int) -> Any:
        if status and isinstance(error := sys.exc_info()[1], SystemExit):
            _harmless(_api.fail)(error)
        return set_status(status)  # type: ignore[misc]

    if set_status is not None:
        mpi._set_abort_status = report_and_set  # type: ignore[attr-defined]


def _wrap(holders: list[Any], name: str, title: str, first: Callable[..., None] | None) -> None:
    function = getattr(holders[0], name)

    @functools.wraps(function)
    def in_phase(*arguments: Any, **keywords: Any) -> Any:
        if first is not None:
            _harmless(first)(arguments, keywords)
        with phase(title):
            return function(*arguments, **keywords)

    for holder in holders:
        if getattr(holder, name, None) is function:
            setattr(holder, name, in_phase)
