"""`initwatch monitor`: a monitor in a process of its own."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator

from .._base.errors import UsageError
from .._base.settings import MOST_RANKS, Settings, parse_address, parse_period
from .._base.streams import write_stderr
from .._monitor.monitor import Monitor
from .._relay.handle import check_descriptors
from .._render import text

if sys.platform != "win32":
    import resource

_LOOPBACK = ("tcp://127.", "tcp://localhost:", "tcp://[::1]:")
_NEW_TOKEN = "export INITWATCH_TOKEN=$(openssl rand -hex 16)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "INITWATCH_TOKEN gives the secret, here and in the ranks. "
        "It exits with 0 when all ranks are ready, and with 1 when one has died or raised."
    )
    add = parser.add_argument
    add("--world-size", metavar="N", type=int, required=True, help="how many ranks to expect")
    add(
        "--listen",
        metavar="ADDR",
        required=True,
        help="tcp://HOST:PORT; * is every interface, and port 0 any port",
    )
    add(
        "--stall-warn-sec",
        metavar="S",
        help="report after this long without progress: 90, 90s, 10m (default 600)",
    )
    add("--report-dir", metavar="DIR", help="keep report.json and the timeline here")


def _raise_descriptor_limit(world_size: int) -> None:
    """This process is initwatch's own, so unlike a Monitor in a host program it may."""
    if sys.platform == "win32":
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * world_size + 256  # A rank that connects again holds two for a while.
    # Only root may raise the hard limit.
    for limits in ((wanted, hard), (wanted, wanted), (hard, hard)) if 0 <= soft < wanted else ():
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            break
    try:
        check_descriptors(world_size)
    except ValueError:
        raise UsageError(
            f"{world_size} ranks need more file descriptors than the hard limit of {hard}: "
            f"have root raise `ulimit -Hn` to {wanted}"
        ) from None


class _Log:
    """The monitor tells of readiness only after a warning. Here it is always worth a line."""

    said_ready = False

    def warning(self, record: str) -> None:
        self.said_ready |= record.startswith("initwatch: initialization completed")
        write_stderr(record)


def _start(arguments: argparse.Namespace, log: _Log) -> Monitor:
    settings, size, given = Settings(), arguments.world_size, arguments.stall_warn_sec
    if not 1 <= size <= MOST_RANKS:
        raise UsageError(f"--world-size={size} is not between 1 and {MOST_RANKS}")
    listen = parse_address(arguments.listen, "--listen", listening=True)
    period = None if given is None else parse_period(given, "--stall-warn-sec")
    if settings.disabled():
        raise UsageError("INITWATCH_DISABLE is set, so it would watch nothing: unset it")
    if settings.token() is None and not listen.startswith(_LOOPBACK):
        raise UsageError(
            f"ranks on other hosts need a shared secret: here and there, {_NEW_TOKEN}, with one value"
        )
    _raise_descriptor_limit(size)
    monitor = Monitor(size, stall_warn_sec=period, listen=listen, report_dir=arguments.report_dir, logger=log)
    if "INITWATCH_MONITOR" not in monitor.env():
        raise UsageError("it could not start: raise this user's limits on threads and descriptors")
    return monitor


@contextlib.contextmanager
def _variables_for_ranks(monitor: Monitor) -> Iterator[str]:
    """Words for them. A token that was made here goes into a private file, since output ends up in logs."""
    variables = monitor.env()
    if Settings().token() is not None:
        yield f"INITWATCH_MONITOR={variables['INITWATCH_MONITOR']} and the same INITWATCH_TOKEN as here"
        return
    with tempfile.NamedTemporaryFile("w", prefix="initwatch-", suffix=".env") as file:
        file.writelines(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        file.flush()
        yield f"its address and token, from a file that only you can read: . {shlex.quote(file.name)}"


def main(arguments: argparse.Namespace) -> int:
    log = _Log()
    try:
        monitor = _start(arguments, log)
    except ValueError as error:
        raise UsageError(error) from None
    except OSError as error:
        raise UsageError(error.strerror or error) from None
    for name in ("SIGUSR1", "SIGUSR2"):  # A scheduler sends them to the whole job, to ask for a checkpoint.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the folder is finished.
    with monitor, _variables_for_ranks(monitor) as variables:
        address, size = monitor.env()["INITWATCH_MONITOR"], arguments.world_size
        write_stderr(
            f"initwatch: listening at {address} for {size} rank{'s' * (size > 1)} (pid {os.getpid()})\n"
            f"  ranks    need {variables}\n"
            f"  launch   initwatch run --connect {address} -- COMMAND, unless they call initwatch.arm()\n"
            f"  ask      initwatch status {address}"
        )
        report = monitor.poll(None)
    if report.state == "ready" and not log.said_ready:
        write_stderr(text.headline(report))
    return int(report.state != "ready")
