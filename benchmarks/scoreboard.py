"""Runs the corpus of real hangs and scores the verdicts.

python benchmarks/scoreboard.py                  every row, once
python benchmarks/scoreboard.py --healthy 11     the healthy rows and scripts, 11 times each, with every core kept busy
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from initwatch._model.report import CAUSES
from initwatch._output import text

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.corpus.hangs import ROWS
from tests.integrations import healthy
from tests.jobs import ROOT, Jobs


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count() or 1)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def host_drops_off() -> bool | None:
    """This row needs its monitor in a network namespace, so its test is run whole. None if it was skipped."""
    test = "tests/corpus/test_corpus.py::test_a_host_that_drops_off_is_unreachable_and_recovers"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", test], cwd=ROOT, capture_output=True, text=True
    )
    return None if "1 skipped" in done.stdout else done.returncode == 0


def every_row(seed: int) -> int:
    right = ran = innocents = 0
    print(f"{'hang':<22} {'expected':<14} {'found':<14} {'culprits':<13} lines  verdict")
    for row in ROWS:
        try:
            outcome = row.run(seed)
        except pytest.skip.Exception as reason:
            print(f"{row.name:<22} skipped: {reason}")
            continue
        mistakes, report = row.mistakes(outcome), outcome.reports[-1]
        found, culprits = (
            (report.findings[0].cause, report.findings[0].culprits) if report.findings else ("", [])
        )
        lines = text.render(report).count("\n") + 1
        verdict = "; ".join(mistakes) or "right"
        print(
            f"{row.name:<22} {row.hang.cause:<14} {found:<14} {culprits!s:<13} {lines:>5}  {verdict}",
            flush=True,
        )
        ran, right = ran + 1, right + (not mistakes)
        innocents += any("innocent" in mistake for mistake in mistakes)
    if (recovered := host_drops_off()) is not None:
        print(f"{'host-drops-off':<22} {'unreachable':<50} {'right' if recovered else 'WRONG'}")
        ran, right = ran + 1, right + recovered
    print(f"\n{right} of {ran} right in the first five lines; an innocent rank blamed in {innocents}")
    return ran - right


def is_called_stalled(name: str, seed: int) -> bool:
    outcome = next(row for row in ROWS if row.name == name).run(seed)
    return any(each.state == "stalled" for each in outcome.reports)


def raises_an_alarm(name: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder))
        try:
            found = healthy.alarms(jobs, name)
        finally:
            jobs.reap()
    print(*found[:1], sep="", end="", flush=True)
    return bool(found)


def healthy_rows(seed: int, runs: int) -> int:
    rows = [row.name for row in ROWS if CAUSES[row.hang.cause] == "progressing"]
    seeds = range(seed, seed + runs)
    with busy_cores(), ProcessPoolExecutor(4) as pool:
        started = {name: [pool.submit(is_called_stalled, name, one) for one in seeds] for name in rows}
        started |= {name: [pool.submit(raises_an_alarm, name) for _ in seeds] for name in healthy.JOBS}
        false_alarms = 0
        for name, results in started.items():
            alarms = sum(result.result() for result in results)
            print(f"{name:<40} an alarm in {alarms} of {runs} runs", flush=True)
            false_alarms += alarms
    print(f"\nan alarm in {false_alarms} of {len(started) * runs} runs")
    return false_alarms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=1, help="chooses the rank at fault")
    parser.add_argument("--healthy", type=int, metavar="RUNS")
    options = parser.parse_args()
    sys.exit(
        bool(healthy_rows(options.seed, options.healthy) if options.healthy else every_row(options.seed))
    )
