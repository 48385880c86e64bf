"""A monitor for all that one command starts, and the variables that arm every Python rank under it."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Mapping

from .._base import native
from .._base.safe_log import SafeLog, check_logger
from .._base.settings import Settings, spellings
from .._base.shared_file import is_board
from .._base.threads import wait_until
from .._model.evidence import Exit
from .._model.report import Report
from .._monitor.job import Job
from .._monitor.monitor import variables
from .._monitor.outcome import ReadyBy
from .._monitor.poller import LOOK_SEC, Poller
from .._relay.handle import Relay, closing_on_error
from .auto import CLAIM

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_OWN_WITNESSES_SEC, _FAR_WITNESSES_SEC = 3.0, 0.7


def arming_variables(
    environ: Mapping[str, str], address: str, token: str, period: float, *, lone: bool = False
) -> dict[str, str]:
    """What to add to `environ`. `lone`: a Python process with no launcher is rank 0."""
    path = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry != _BOOT]
    added = variables(AUTO=address, MONITOR=address, TOKEN=token, STALL_WARN_SEC=repr(period))
    added["PYTHONPATH"] = os.pathsep.join([_BOOT, *(path if path != [""] else [])])
    if Settings(environ).find("RANK_LOG") is None:
        added.update(variables(RANK_LOG="brief"))
    if lone:
        added.update(variables(LONE="1"))
    # What an outer session has left is about other ranks.
    stale = (CLAIM, *(() if lone else spellings("LONE")))
    return added | {name: "" for name in stale if name in environ}


def _is_a_bereaved_witness(pid: int) -> bool:
    """One whose rank has gone, maybe before the monitor has heard of either. `_base.child` has the numbers."""
    try:
        if not is_board(os.readlink(f"/proc/{pid}/fd/4")):
            return False
        with open(f"/proc/{pid}/fdinfo/5") as pidfd:
            return "Pid:\t-1" in pidfd.read()
    except OSError:
        return False


class Session:
    """`period` is as `stall_warn_sec`. `ready_by` is as in `_monitor.outcome`."""

    def __init__(
        self,
        period: float | str | None = None,
        logger: object = None,
        *,
        world_size: int | None = None,
        listen: str | None = None,
        report_dir: str | None = None,
        ready_by: ReadyBy = "ranks",
    ) -> None:
        check_logger(logger)
        settings = Settings()
        self.period = settings.period(period)
        self.voice = SafeLog(logger)
        self._token = settings.token() or secrets.token_urlsafe(24)
        self._lone = world_size == 1
        self._pid: int | None = os.getpid()  # None once closed.
        # Before the folder is touched: if the port is taken, the report there may be a live monitor's.
        relay = Relay(listen, self._token, self.voice)
        with closing_on_error(relay):
            self._job = Job(world_size, self.period, self.voice, report_dir=report_dir, ready_by=ready_by)
        self._poller = Poller(self._job, relay, self._token, self.voice, report_dir)

    def env(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables to add to `environ`, so that every Python rank started with it is armed."""
        return arming_variables(environ, self._poller.address, self._token, self.period, lone=self._lone)

    def ask(self, fresh: bool = True) -> list[Report]:
        """One report for each current world, the gravest first; none if no rank has been seen.

        `fresh` has the ranks looked at now, which takes up to 2 s.
        """
        with self._poller.lock:
            is_looking = fresh and self._pid is not None and self._poller.order_looks()
        if is_looking:
            native.sleep(LOOK_SEC)
        with self._poller.lock:
            return self._job.reports()

    @property
    def is_unsettled(self) -> bool:
        with self._poller.lock:
            return self._job.is_unsettled

    def ready(self) -> None:
        """The job serves, so every rank may disarm."""
        with self._poller.lock:
            self._job.host_says_ready()

    def seal(self, *, incomplete_too: bool) -> None:
        """Later ranks make new worlds, even while the present ones live on."""
        with self._poller.lock:
            self._job.seal(incomplete_too=incomplete_too)

    def expect_endings(self, by_the_command: bool = False) -> None:
        """The job was told to end, so its ranks' deaths are no news, and the last verdict stands."""
        with self._poller.lock:
            self._job.expect_endings(by_the_command)

    def hear_out(self, end: Exit) -> None:
        """After the command has ended: waits a moment for the witnesses, which outlive their ranks."""
        job, poller = self._job, self._poller
        with poller.lock:
            job.note_status(end)
        bereaved = []
        with contextlib.suppress(OSError):
            bereaved = [
                int(pid) for pid in os.listdir("/proc") if pid.isdigit() and _is_a_bereaved_witness(int(pid))
            ]
        wait_until(lambda: not any(map(_is_a_bereaved_witness, bereaved)), _OWN_WITNESSES_SEC)
        poller.wait_until(lambda: not (job.has_ranks and job.is_starting), _FAR_WITNESSES_SEC)

    def command_ended(self, end: Exit, *, url: str = "", url_is_anothers: bool = False) -> None:
        with self._poller.lock:
            self._job.command_ended(end, url=url, url_is_anothers=url_is_anothers)

    def close(self) -> None:
        """Stops watching. The ranks carry on."""
        if self._pid != os.getpid():
            return
        self._pid = None
        self._poller.close()
        with self._poller.lock:
            self._job.close()
        self.voice.flush(1.0)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
