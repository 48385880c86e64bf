"""What initwatch costs a rank, as ratios within this run. Usage: PYTHONPATH=. python benchmarks/overhead.py"""

from __future__ import annotations

import compileall
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time
import timeit
from time import monotonic

import psutil

import initwatch
from tests.jobs import witness_of

IDLE_SEC = 45  # Three of the witness's looks at the default period.
_last = 0.0


def empty() -> None:
    pass


def bare_store() -> None:
    global _last
    _last = monotonic()


class DeadlineHeartbeat:
    """The shape of the heartbeat in TensorRT-LLM's pull request 17531: a flag, a clock read, a sum, a store."""

    def __init__(self) -> None:
        self.active, self.timeout, self._deadline = True, 300, 0.0

    def checkpoint(self) -> None:
        if self.active:
            self._deadline = time.monotonic() + self.timeout


def row(what: str, figure: float, unit: str, most: float) -> None:
    print(f"{what:<62} {figure:7.2f} {unit:<6} at most {most:<5g} {'met' if figure <= most else 'MISSED'}")


def calls() -> None:
    names = {**globals(), "checkpoint": initwatch.checkpoint, "phase": initwatch.phase}
    names["beat"] = DeadlineHeartbeat()
    statements = [
        "pass",
        "empty()",
        "bare_store()",
        "beat.checkpoint()",
        "checkpoint()",
        "with phase('load'): pass",
    ]
    timers = [timeit.Timer(statement, globals=names) for statement in statements]
    with initwatch.arm(0):
        # Interleaved, and the best of many short rounds, so that a busy machine treats all alike.
        rounds = [[timer.timeit(5000) for timer in timers] for _ in range(300)]
    loop, *best = (min(column) for column in zip(*rounds, strict=True))
    nothing, store, method, checkpoint, phase = (each - loop for each in best)
    row("checkpoint() / a bare function that stores monotonic()", checkpoint / store, "times", 1.2)
    row("checkpoint() / a method of pull request 17531's shape", checkpoint / method, "times", 1)
    row("entering and leaving phase() / an empty call", phase / nothing, "times", 100)


_START = """
import sys, time
before, began = set(sys.modules), time.perf_counter()
{}
took = time.perf_counter() - began
loaded = [name for name in sys.modules if name not in before]
rss = [int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmRSS")][0]
import json
print(json.dumps([took, rss / 1000, loaded]))
"""


def start_up() -> None:
    def once(code: str) -> tuple[float, float, list[str]]:
        return json.loads(subprocess.check_output([sys.executable, "-c", _START.format(code)]))

    compileall.compile_dir(os.path.dirname(initwatch.__file__), quiet=1)  # As an installed package is.
    pairs = [(once("import logging"), once("import initwatch; initwatch.arm(0)")) for _ in range(25)]
    times, sizes = ([[run[part] for run in runs] for runs in zip(*pairs, strict=True)] for part in (0, 1))
    row("import initwatch and arm() / import logging", min(times[1]) / min(times[0]), "times", 3)
    row(
        "memory after that, beyond logging's",
        statistics.median(sizes[1]) - statistics.median(sizes[0]),
        "MB",
        4,
    )
    outside = {name.partition(".")[0] for name in pairs[0][1][2]} - sys.stdlib_module_names - {"initwatch"}
    row("third-party modules loaded", len(outside), "", 0)


def idle() -> None:
    def cpu(process: psutil.Process) -> float:
        paths = (f"/proc/{process.pid}/task/{thread.id}/schedstat" for thread in process.threads())
        return sum(int(pathlib.Path(path).read_text().split()[0]) for path in paths) / 1e9

    with initwatch.Monitor(1) as monitor:
        command = [sys.executable, "-c", "import initwatch; initwatch.arm(0); input(); initwatch.disarm()"]
        rank = psutil.Popen(command, env={**os.environ, **monitor.env()}, stdin=subprocess.PIPE)
        while monitor.poll(0.1).to_dict()["ranks"][0]["liveness"] == "unseen":
            pass
        time.sleep(10)  # Past the first look, which warms its caches.
        both = [rank, witness_of(rank.pid)]
        before = sum(map(cpu, both))
        time.sleep(IDLE_SEC)
        row(
            "an armed, idle rank and its witness, with a monitor",
            (sum(map(cpu, both)) - before) / IDLE_SEC * 100,
            "% core",
            0.2,
        )
        row("the witness's private memory", both[1].memory_full_info().uss / 1e6, "MB", 15)
        rank.communicate(b"\n")


if __name__ == "__main__":
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    calls()
    start_up()
    idle()
