"""Runs one hang of the corpus under one tool, and records what was printed and whether the job lived."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import pytest

import initwatch
from initwatch._demo.hang import HangRun
from initwatch._model.report import CAUSES
from tests.corpus.hangs import ROWS, Row, free_ports
from tests.jobs import BIN, PATIENCE, ROOT, clean_environ, running

from .children import reaped
from .scoring import Trial
from .watching import CHECK_SEC, TOOLS

SIZE = 4
# A hang whose right answer is `unknown` has no rank and no cause to name.
FIELD_ROWS = {row.name: row for row in ROWS if row.seen_in_the_field and row.hang.cause != "unknown"}


class _Log(list[str]):
    warning = list.append


def _command(tool: str, row: Row, period: float, job: HangRun) -> list[str]:
    described = json.dumps({**dataclasses.asdict(job), "folder": str(job.folder)})
    script = [str(Path(__file__).with_name("rank.py")), tool, row.name, str(period), described]
    if tool == "initwatch-run":
        plain = [str(BIN / "mpiexec"), "-n", str(SIZE)] if row.group == "mpi" else []
        return [
            str(BIN / "initwatch"),
            "run",
            "--stall-warn-sec",
            str(period),
            "--",
            *plain,
            sys.executable,
            *script,
        ]
    if row.group == "mpi":
        return [str(BIN / "mpiexec"), "-n", str(SIZE), sys.executable, *script]
    if tool != "nvrx-launcher":
        return [sys.executable, *script]
    return [
        sys.executable,
        "-m",
        "nvidia_resiliency_ext.fault_tolerance.launcher",
        f"--nproc-per-node={SIZE}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{job.shared['spare_port']}",
        "--local-addr=127.0.0.1",
        "--max-restarts=0",
        f"--monitor-interval={CHECK_SEC}",
        f"--ft-workload-check-interval={CHECK_SEC}",
        f"--ft-rank-section-timeouts=startup:{period}",
        f"--ft-rank-out-of-section-timeout={2 * period}",
        "--ft-enable-nic-monitor=false",
        *script,
    ]


def _why_not(tool: str, row: Row, job: HangRun) -> str:
    if TOOLS[tool].needs_gloo and row.group != "gloo":
        return "it is for torch.distributed jobs"
    if tool == "nvrx-launcher" and not all(row.hang.launched(job, rank) for rank in range(SIZE)):
        return "it launches every rank itself"
    return ""


def _guilty_function(row: Row) -> str:
    return inspect.getclosurevars(row.hang.play).nonlocals.get("fault", row.hang.play).__name__


def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met


def _pids(job: HangRun, note: str) -> list[int]:
    return [int(pid) for path in job.folder.glob(f"{note}-*.note") if (pid := path.read_text())]


def _launch(tool: str, row: Row, period: float, job: HangRun) -> subprocess.Popen[bytes]:
    environ = {**clean_environ(), "TMPDIR": str(job.folder), "OMP_NUM_THREADS": "1"}
    environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    if tool == "nvrx-inprocess":
        environ["TORCH_CPP_LOG_LEVEL"] = "error"  # Or torch warns at each poll of the wrapper's store.
    with open(job.folder / "job.log", "ab") as log:
        command = _command(tool, row, period, job)
        return subprocess.Popen(
            command, env=environ, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        )


def _play(row: Row, period: float, job: HangRun, trial: Trial, stack: contextlib.ExitStack) -> None:
    launcher, job_log = _launch(trial.tool, row, period, job), job.folder / "job.log"
    count = sum(row.hang.launched(job, rank) for rank in range(SIZE))

    def over() -> bool:
        return launcher.poll() is not None

    _within(PATIENCE, lambda: over() or len(_pids(job, "started")) == count)
    if len(_pids(job, "started")) < count:
        last = job_log.read_text(errors="replace").strip().rpartition("\n")[2]
        trial.not_run = f"its ranks did not start: {last}"
        return
    ranks = [psutil.Process(pid) for pid in _pids(job, "started")]
    banner = job_log.stat().st_size  # What a launcher says on a good day too is not counted.

    # Every tool's clock starts here, with the imports done.
    records, settings = _Log(), {}
    if trial.tool == "initwatch":
        settings = stack.enter_context(initwatch.Monitor(SIZE, stall_warn_sec=period, logger=records)).env()
    (job.folder / "settings").write_text(json.dumps(settings))
    (job.folder / "settings").rename(job.folder / "go")
    _within(period, lambda: len(_pids(job, "watched")) == count)
    _within(TOOLS[trial.tool].watched_periods * period, over)
    trial.ended = not all(map(running, ranks))
    if trial.ended:
        _within(period, over)  # For the last words of the launcher and the other ranks.

    trial.job_log = "".join(f"{record}\n" for record in records)
    trial.job_log += job_log.read_bytes()[banner:].decode(errors="replace")
    trial.job_log += TOOLS[trial.tool].afterwards(job.folder)
    for rank in range(SIZE):
        log = job.folder / f"rank-{rank}.log"
        trial.rank_logs.append(log.read_text(errors="replace") if log.exists() else "")


def run(tool: str, name: str, period: float, seed: int) -> Trial:
    row = FIELD_ROWS[name]
    with tempfile.TemporaryDirectory(prefix="peers-") as folder, contextlib.ExitStack() as stack:
        job = HangRun(Path(folder), SIZE, culprit=random.Random(f"{row.hang.name} {seed}").randrange(SIZE))
        healthy = CAUSES[row.hang.cause] == "progressing"
        trial = Trial(tool, name, row.hang.cause, healthy, row.hang.culprits(job), _guilty_function(row))
        if why := _why_not(tool, row, job):
            return dataclasses.replace(trial, not_applicable=why)
        ports = map(str, free_ports(3))
        job.shared.update(zip(("port_of_group", "other_port", "spare_port"), ports, strict=True))
        stack.enter_context(reaped())  # Last of all, for a rank that cannot die until its mount is gone.
        try:
            stack.enter_context(row.hang.around(job))
        except pytest.skip.Exception as reason:
            return dataclasses.replace(trial, not_run=str(reason))
        stack.enter_context(reaped())
        _play(row, period, job, trial, stack)
    return trial
