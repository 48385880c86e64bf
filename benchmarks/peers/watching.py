"""Each tool put around a rank's startup, the way its own documentation shows."""

from __future__ import annotations

import dataclasses
import faulthandler
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

CHECK_SEC = 0.1  # How often the peers that poll do so. Their defaults suit timeouts of minutes.
QUIET_PERIOD = 8.0  # For measuring memory: nothing lapses, yet the witness has had its first looks.

Step = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class Startup:
    rank: int
    period: float
    work: Step
    barrier: Step  # The last step, where the innocent wait.
    spare_port: int = 0

    def __call__(self) -> None:
        self.work()
        self.barrier()


class StackDumper(threading.Thread):
    """What a project writes for itself: every thread's stack, once, when the heartbeat lapses."""

    def __init__(self, period: float) -> None:
        super().__init__(daemon=True)
        self.period, self.last, self.done = period, time.monotonic(), threading.Event()

    def beat(self) -> None:
        self.last = time.monotonic()

    def run(self) -> None:
        while (left := self.last + self.period - time.monotonic()) > 0:
            if self.done.wait(left):
                return
        print(f"No heartbeat for {self.period} s", file=sys.stderr)
        for ident, frame in sys._current_frames().items():
            if ident != self.ident:
                print(f"Thread {ident}:\n", *traceback.format_stack(frame), sep="", end="", file=sys.stderr)


def with_initwatch(startup: Startup) -> None:
    import initwatch

    with initwatch.arm(startup.rank):
        startup()


def with_rank_monitor(startup: Startup) -> None:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    client = RankMonitorClient()
    client.init_workload_monitoring()
    # Leaving the barrier out of the section is its best case: the ranks that wait do not time out first.
    client.start_section("startup")
    startup.work()
    client.end_section("startup")
    startup.barrier()
    client.shutdown_workload_monitoring()


def restart_wrapper(period: float, port: int) -> Any:
    from nvidia_resiliency_ext import inprocess

    one, often = timedelta(seconds=period), timedelta(seconds=min(1, period / 8))
    return inprocess.Wrapper(
        store_kwargs={"port": port, "timeout": 2.5 * one},
        initialize=inprocess.initialize.RetryController(max_iterations=1),  # A restart would hang again.
        soft_timeout=one,
        hard_timeout=2 * one,
        heartbeat_timeout=2 * one,
        barrier_timeout=2.5 * one,
        monitor_thread_interval=often,
        monitor_process_interval=often,
        heartbeat_interval=often,
        progress_watchdog_interval=often,
        last_call_wait=often,
        termination_grace_time=often,
    )


def with_restart_wrapper(startup: Startup) -> None:
    logging.basicConfig(level=logging.INFO)  # It says nothing otherwise.
    restart_wrapper(startup.period, startup.spare_port)(lambda: startup())()


def with_hanging_threads(startup: Startup) -> None:
    import hanging_threads

    thread = hanging_threads.start_monitoring(seconds_frozen=startup.period)
    startup()
    thread.stop()


def with_faulthandler(startup: Startup) -> None:
    faulthandler.dump_traceback_later(startup.period)
    startup()
    faulthandler.cancel_dump_traceback_later()


def with_monitored_barrier(startup: Startup) -> None:
    import torch.distributed as dist

    startup.work()
    dist.monitored_barrier(timeout=timedelta(seconds=startup.period), wait_all_ranks=True)


def with_stack_dumper(startup: Startup) -> None:
    dumper = StackDumper(startup.period)
    dumper.start()
    startup()
    dumper.done.set()


def _dump_flight_recorder(rank: int) -> None:
    """Repaired, since gloo leaves out each group's members and never marks an entry as completed."""
    import torch
    from torch.distributed.distributed_c10d import _world

    dump = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False))
    dump["pg_config"] = {
        name: {"name": name, "desc": group.group_desc, "ranks": str(list(_world.pg_group_ranks[group]))}
        for group, name in _world.pg_names.items()
    }
    for entry in dump["entries"]:
        entry["state"] = "completed" if entry["retired"] else entry["state"]
    (folder := Path(os.environ["TMPDIR"], "recorder")).mkdir(exist_ok=True)
    (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump))


def with_flight_recorder(startup: Startup) -> None:
    """Every rank dumps at the timeout, as NCCL's watchdog would have it do, and the job is left running."""
    timer = threading.Timer(2 * startup.period, _dump_flight_recorder, [startup.rank])
    timer.daemon = True
    timer.start()
    startup()
    timer.cancel()


def run_torchfrtrace(folder: Path) -> str:
    command = [
        Path(sys.executable).with_name("torchfrtrace"),
        folder / "recorder",
        "--allow-incomplete-ranks",
    ]
    done = subprocess.run([*command, "--prefix", "rank_"], capture_output=True, text=True)
    return done.stdout + done.stderr


def start_rank_monitor(period: float, socket_path: str) -> Any:
    """One rank's monitor process, forked as ft_launcher forks it, for measuring with no launcher."""
    from nvidia_resiliency_ext import fault_tolerance

    config = fault_tolerance.FaultToleranceConfig(
        rank_section_timeouts={"startup": period}, enable_nic_monitor=False
    )
    os.environ["FT_RANK_MONITOR_IPC_SOCKET"] = socket_path
    return fault_tolerance.RankMonitorServer.run_in_subprocess(config, socket_path)


@dataclasses.dataclass(frozen=True)
class Tool:
    watch: Callable[[Startup], None]
    module: str
    distribution: str = ""  # Empty: it comes with Python.
    needs_gloo: bool = False
    watched_periods: int = 3  # Long enough for its last timeout to have its effect.
    afterwards: Callable[[Path], str] = lambda folder: (
        ""
    )  # An analysis of what the ranks have left in the folder.


TOOLS = {
    "initwatch-run": Tool(Startup.__call__, "initwatch", "initwatch"),
    "initwatch": Tool(with_initwatch, "initwatch", "initwatch"),
    "nvrx-launcher": Tool(
        with_rank_monitor, "nvidia_resiliency_ext.fault_tolerance", "nvidia-resiliency-ext", needs_gloo=True
    ),
    "nvrx-inprocess": Tool(
        with_restart_wrapper,
        "nvidia_resiliency_ext.inprocess",
        "nvidia-resiliency-ext",
        needs_gloo=True,
        watched_periods=5,
    ),
    "hanging_threads": Tool(with_hanging_threads, "hanging_threads", "hanging_threads"),
    "faulthandler": Tool(with_faulthandler, "faulthandler"),
    "monitored_barrier": Tool(with_monitored_barrier, "torch.distributed", "torch", needs_gloo=True),
    "torchfrtrace": Tool(
        with_flight_recorder, "torch.distributed", "torch", needs_gloo=True, afterwards=run_torchfrtrace
    ),
    "stack-thread": Tool(with_stack_dumper, "threading"),
}
