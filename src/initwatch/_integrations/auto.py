"""Arms a process that never imports initwatch, if it is a rank, and turns the steps of its startup into phases.

A launcher's variables alone do not prove that a process is a rank, because the rank's helper processes inherit
them. So the first process to find them arms, and leaves a claim in its environment. A descendant that finds a
claim on the same variables is a helper, and does not arm.

Joining a group (`init_process_group`, or MPI's initialization) is stronger evidence than a claim. A process
that joins is a rank, and an ancestor that has claimed but never joined turns out to have been its launcher.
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
from .imports import ImportHooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

CLAIM = "INITWATCH_CLAIM"  # "SIGNATURES PID STAGE", where STAGE is one of these:
_ARMED, _JOINED, _LAUNCHER = "armed", "joined", "launcher"
_C10D, _MPI, _MPI_PHASE = "torch.distributed.distributed_c10d", "mpi4py.MPI", "MPI_Init"
_GROUP_ARGUMENTS = ("backend", "init_method", "timeout", "world_size", "rank", "store")

_imports: ImportHooks | None = None
# What a hook armed last. After a fork, `pid` is the parent's.
_armed = SimpleNamespace(pid=0, rank=0, size=None)
_faulted = False


def _never_raises(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a hook so that an error in it cannot reach the job. The first error is written to stderr."""

    def guarded(*arguments: Any) -> Any:
        global _faulted
        try:
            return function(*arguments)
        except Exception as error:
            if not _faulted:
                _faulted = True
                write_stderr(clean(f"initwatch: pid {os.getpid()} may run unwatched: {error}"), wait_sec=0)
            return None

    return guarded


@_never_raises
def start() -> None:
    """Called as an interpreter starts under a session."""
    settings = Settings()
    # If the two differ, the job has a Monitor of its own, has pointed its workers at it, and arms them itself.
    session, monitor = settings.find("AUTO"), settings.find("MONITOR")
    if session is not None and monitor is not None and session[1] == monitor[1] and not settings.disabled():
        install()
        kill_notes.install()
        arm_from_variables(settings.find("LONE") is not None)


def install() -> None:
    """Hooks imports, so that this process arms when it joins a group."""
    global _imports
    if _imports is None:
        _imports = ImportHooks(_before_import, _after_import)
        _never_raises(_imports.install)()
        for name in (_C10D, _MPI):
            if name in sys.modules:
                _after_import(name, sys.modules[name])


def _claim() -> tuple[str, int, str]:
    """The signatures, pid and stage of the claim in the environment. Empty values if there is none."""
    parts = os.environ.get(CLAIM, "").split()
    return (parts[0], int(parts[1]), parts[2]) if len(parts) == 3 and parts[1].isdecimal() else ("", 0, "")


def _leave_claim(stage: str) -> None:
    identities = {identify.rank_and_size(os.environ)}
    if _armed.pid == os.getpid():
        identities |= {(_armed.rank, _armed.size), (_armed.rank, None)}
    signatures = ",".join(identify.signature(os.environ, *identity) for identity in identities)
    os.environ[CLAIM] = f"{signatures} {os.getpid()} {stage}"


def _starter() -> str:
    """Names this rank's parent, or under MPICH the launcher's proxy, even if shells lie between."""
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
        util.Finalize(None, _report_worker_error, exitpriority=1)


def _report_worker_error() -> None:
    """multiprocessing hides a worker's error from sys.excepthook, and torch's spawn makes it sys.exit(1)."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    if error is not None:
        _api.fail(error)


@_never_raises
def arm_from_variables(lone: bool = False) -> None:
    """Arms if a launcher's variables make this process a rank. With `lone`, it is rank 0 if there are none."""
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
    elif not is_claimed or claimant == os.getpid():  # The claim is its own after an exec().
        _arm(rank, size, identify.origin(os.environ, _starter()))


def _join(rank: int | None, size: int | None, meeting: str | None) -> None:
    """Called when this process is about to join a group. `meeting` is its rendezvous address, or None for MPI."""
    _, claimant, stage = _claim()
    is_armed = _armed.pid == os.getpid()
    ancestor_claimed = stage in (_ARMED, _JOINED) and claimant != os.getpid()
    if rank is not None and (size is None or rank < size):
        as_launched = (rank, size) == identify.rank_and_size(os.environ)
        if is_armed:
            # Arm again if the task forms a larger group with workers of its own, as under `srun -n 1`.
            may_change = _armed.size == 1 or _api.current() is None
            should_arm = stage == _ARMED and size != _armed.size and may_change
        else:
            # Below an ancestor's claim, take over its rank if it never joined, or arm for a different group of
            # more than one. Otherwise this is a helper of that rank.
            should_arm = not ancestor_claimed or (stage == _ARMED if as_launched else size != 1)
        if should_arm and (meeting is None or (as_launched and (ancestor_claimed or "RANK" in os.environ))):
            _arm(rank, size, identify.origin(os.environ, _starter()))
        elif should_arm:
            _arm(rank, size, Origin("", meeting or _starter()))
    if _armed.pid == os.getpid():
        _leave_claim(_JOINED)


def _join_mpi(*_: object) -> None:
    _join(*identify.rank_and_size(os.environ), None)


def _join_torch(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    by_name = dict(zip(_GROUP_ARGUMENTS, arguments, strict=False)) | keywords
    _join(*identify.group_call(by_name, os.environ))
    if _imports is not None:
        _imports.leave_phases()


@_never_raises
def _before_import(name: str) -> str | None:
    """Importing mpi4py.MPI calls MPI_Init, unless the job has turned that off. Returns the phase's name."""
    if name != _MPI or not getattr(getattr(sys.modules.get("mpi4py"), "rc", None), "initialize", True):
        return None
    _join_mpi()
    return _MPI_PHASE


@_never_raises
def _after_import(name: str, module: ModuleType) -> None:
    if name == _C10D:
        modules = [module, sys.modules.get("torch.distributed")]
        _wrap(modules, "init_process_group", "init_process_group", _join_torch)
        _wrap(modules, "new_group", "new_group", None)
    elif name == _MPI:
        _wrap([module], "Init", _MPI_PHASE, _join_mpi)
        _wrap([module], "Init_thread", _MPI_PHASE, _join_mpi)
        _report_aborts(module)


def _report_aborts(mpi: ModuleType) -> None:
    """Reports a rank's sys.exit(3) as its failure.

    `python -m mpi4py` turns it into MPI_Abort, and the launcher then kills all ranks, so that none stands out.
    """
    set_status = getattr(mpi, "_set_abort_status", None)

    def report_and_set(status: int) -> Any:
        if status and isinstance(error := sys.exc_info()[1], SystemExit):
            _never_raises(_api.fail)(error)
        return set_status(status)  # type: ignore[misc]

    if set_status is not None:
        mpi._set_abort_status = report_and_set  # type: ignore[attr-defined]


def _wrap(modules: list[Any], name: str, phase_name: str, before: Callable[..., None] | None) -> None:
    """Makes the function `name` run in a phase, in each module that has it. `before` gets its arguments."""
    function = getattr(modules[0], name)

    @functools.wraps(function)
    def in_phase(*arguments: Any, **keywords: Any) -> Any:
        if before is not None:
            _never_raises(before)(arguments, keywords)
        with phase(phase_name):
            return function(*arguments, **keywords)

    for module in modules:
        if getattr(module, name, None) is function:
            setattr(module, name, in_phase)
