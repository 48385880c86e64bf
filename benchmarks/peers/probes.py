"""Measures from inside a rank, into FOLDER: `probes heartbeats FOLDER TOOL...` or `probes memory FOLDER TOOL`."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import re
import sys
import time
import timeit
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from .children import adopt_orphans
from .watching import QUIET_PERIOD, TOOLS, StackDumper, Startup, restart_wrapper, start_rank_monitor

_SETTLE_SEC = 3
_ROUNDS, _ROUND_SEC = 200, 0.003


def _empty() -> None:
    pass


def _join(folder: str, rank: int, size: int) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)


def _barrier() -> None:
    dist.monitored_barrier(timeout=timedelta(minutes=5))


def _in_empty_calls(beats: dict[str, Callable[[], object]]) -> dict[str, float]:
    timers = {name: timeit.Timer("beat()", globals={"beat": beat}) for name, beat in beats.items()}
    timers |= {"loop": timeit.Timer("pass"), "empty": timeit.Timer("beat()", globals={"beat": _empty})}
    calls = {name: max(10, int(_ROUND_SEC * 50 / timer.timeit(50))) for name, timer in timers.items()}
    # Interleaved, and the best of many short rounds, so that a busy machine treats all alike.
    best = dict.fromkeys(timers, float("inf"))
    for _ in range(_ROUNDS):
        for name, timer in timers.items():
            best[name] = min(best[name], timer.timeit(calls[name]) / calls[name])
    return {name: (best[name] - best["loop"]) / (best["empty"] - best["loop"]) for name in beats}


def _fork_barrier_partner(folder: str) -> None:
    if os.fork() == 0:
        with contextlib.suppress(RuntimeError):  # Rank 0 has left.
            _join(folder, 1, 2)
            while True:
                _barrier()
        os._exit(0)


def heartbeats(folder: str, *tools: str) -> dict[str, float]:
    beats: dict[str, Callable[[], object]] = {}
    figures: dict[str, float] = {}
    if "monitored_barrier" in tools:
        _fork_barrier_partner(folder)
        beats["monitored_barrier"] = _barrier
    if "nvrx-launcher" in tools:
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        start_rank_monitor(600, f"{folder}/monitor")
        client = RankMonitorClient()
        client.init_workload_monitoring()
        beats["nvrx-launcher"] = client.send_heartbeat
    if "initwatch" in tools:
        import initwatch

        initwatch.arm(0)
        beats["initwatch"] = initwatch.checkpoint
    if "faulthandler" in tools:
        beats["faulthandler"] = lambda: faulthandler.dump_traceback_later(600)
    if "stack-thread" in tools:
        dumper = StackDumper(600)
        dumper.start()
        beats["stack-thread"] = dumper.beat

    def wrapped(wrapper: Any = None) -> None:
        if "monitored_barrier" in tools:
            _join(folder, 0, 2)  # Only now: the wrapper refuses a group that was made before it.
        if wrapper is not None:
            beats["nvrx-inprocess"] = wrapper.ping
        figures.update(_in_empty_calls(beats))

    if "nvrx-inprocess" not in tools:
        wrapped()
        return figures
    from nvidia_resiliency_ext.inprocess import CallWrapper

    wrapped.__annotations__["wrapper"] = CallWrapper  # It finds the parameter by this, and not by a string.
    restart_wrapper(600, int(os.environ["MASTER_PORT"]))(wrapped)()
    return figures


def _megabytes() -> float:
    """Of this process and its helpers. Pages shared after a fork count once; mapped files do not count."""
    total, me = 0, psutil.Process()
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
    return total * 1024 / 1e6


def memory(folder: str, tool: str) -> dict[str, float]:
    figures: dict[str, float] = {}

    def work() -> None:
        time.sleep(_SETTLE_SEC)
        figures[tool] = _megabytes() - before

    adopt_orphans()
    if tool == "monitored_barrier":
        _join(folder, 0, 1)
        before = _megabytes()
        _barrier()
        work()
        return figures
    before = _megabytes()
    if tool == "nvrx-launcher":
        start_rank_monitor(QUIET_PERIOD, f"{folder}/monitor")
    TOOLS[tool].watch(Startup(0, QUIET_PERIOD, work, _empty, int(os.environ["MASTER_PORT"])))
    return figures


if __name__ == "__main__":
    found = {"heartbeats": heartbeats, "memory": memory}[sys.argv[1]](*sys.argv[2:])
    Path(sys.argv[2], "figures.json").write_text(json.dumps(found))
    os._exit(0)  # Whoever started us ends the helpers.
