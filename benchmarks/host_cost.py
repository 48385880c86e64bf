"""What the witness costs a host under `initwatch run`, at the default period. Usage: python benchmarks/host_cost.py

Each rank has eight pool workers, and makes no checkpoint, so it is sampled all the time.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time

import psutil
from overhead import row

HELPERS = 8
SETTLE_SEC, MEASURE_SEC = 40, 90  # Past the first 30 s, in which the processes are listed more often.
_RANK = f"""
import multiprocessing, os
with multiprocessing.get_context("fork").Pool({HELPERS}):
    os.read(0, 1)
"""
_LAUNCHER = """
import os, subprocess, sys
size = sys.argv[2]
variables = ({**os.environ, "RANK": str(rank), "WORLD_SIZE": size} for rank in range(int(size)))
for rank in [subprocess.Popen([sys.executable, "-c", sys.argv[1]], env=each) for each in variables]:
    rank.wait()
"""


def cpu_seconds(process: psutil.Process) -> float:
    """With that of the children that it has reaped, which are py-spy's runs."""
    return sum(process.cpu_times()[:4])


def measure(ranks: int, seconds: float) -> tuple[float, float]:
    """The witness's share of a core in percent, and its private memory in MB."""
    command = [
        sys.executable,
        "-m",
        "initwatch",
        "run",
        "--",
        sys.executable,
        "-c",
        _LAUNCHER,
        _RANK,
        str(ranks),
    ]
    with psutil.Popen(command, stdin=subprocess.PIPE) as job:
        time.sleep(SETTLE_SEC)
        (witness,) = (each for each in job.children() if any("_witness" in word for word in each.cmdline()))
        before = cpu_seconds(witness)
        time.sleep(seconds)
        return (cpu_seconds(witness) - before) / seconds * 100, witness.memory_full_info().uss / 1e6


if __name__ == "__main__":
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    _, alone = measure(1, 1)
    share, together = measure(8, MEASURE_SEC)
    print(f"the witness's private memory: {alone:.1f} MB with one rank, {together:.1f} MB with eight")
    row("its memory for each further rank", (together - alone) / 7, "MB", 2)
    row(f"its CPU time for 8 ranks and {8 * HELPERS} helpers", share, "% core", 1)
