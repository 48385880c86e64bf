"""initwatch beside its peers, in one run. docs/measurements.md has the rules.

python -m benchmarks.peers                                        everything
python -m benchmarks.peers --rows lock jit --tools faulthandler   a part
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import costs, tables, trial
from .scoring import Trial
from .watching import TOOLS


def _usable(tool: str) -> bool:
    """Prints its version, or why it cannot run."""
    about = TOOLS[tool]
    done = subprocess.run([sys.executable, "-c", f"import {about.module}"], capture_output=True, text=True)
    if done.returncode:
        print(f"{tool}: not run: {(done.stderr.strip().splitlines() or ['its import crashed'])[-1]}")
    elif about.distribution:
        print(f"{tool}: {about.distribution} {importlib.metadata.version(about.distribution)}")
    return not done.returncode


def _trials(tools: list[str], options: argparse.Namespace) -> list[Trial]:
    trials = []
    # Processes, not threads: each trial ends all the descendants that appeared while it ran.
    pool = ProcessPoolExecutor(options.jobs)
    try:
        pairs = [(tool, row) for row in options.rows for tool in tools]
        for future in [pool.submit(trial.run, *pair, options.period, options.seed) for pair in pairs]:
            trials.append(done := future.result())
            print(f"{done.row:<14} {done.tool:<18} {tables.cell(done)}", file=sys.stderr)
            if options.keep:
                options.keep.mkdir(parents=True, exist_ok=True)
                record = json.dumps(dataclasses.asdict(done), indent=1)
                (options.keep / f"{done.row}.{done.tool}.json").write_text(record)
    finally:
        pool.shutdown(cancel_futures=True)
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.peers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    rows = list(trial.FIELD_ROWS)
    parser.add_argument("--rows", nargs="*", choices=rows, default=rows, metavar="ROW", help=" ".join(rows))
    parser.add_argument(
        "--tools", nargs="+", choices=TOOLS, default=TOOLS, metavar="TOOL", help=" ".join(TOOLS)
    )
    parser.add_argument("--no-costs", action="store_true", help="leave out heartbeats and memory")
    parser.add_argument("--period", type=float, default=1.5, help="seconds; every peer's timeout too")
    parser.add_argument("--seed", type=int, default=1, help="chooses the rank at fault")
    parser.add_argument("--jobs", type=int, default=3, help="hangs to run at once")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="save what each tool printed")
    options, began = parser.parse_args(), time.monotonic()

    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, period {options.period} s")
    tools = [tool for tool in options.tools if _usable(tool)]
    if not tools:
        sys.exit("None of these tools can run. `make peers` installs them.")
    trials = _trials(tools, options)
    measured = {} if options.no_costs else costs.measure(tools)
    if trials:
        print("", tables.by_row(trials), "", tables.LEGEND, *tables.omissions(trials), sep="\n")
    print("", tables.summary(tools, trials, measured), "", f"Took {time.monotonic() - began:.0f} s", sep="\n")


if __name__ == "__main__":
    main()
