"""The job of one trial: `python rank.py TOOL ROW PERIOD JOB`. One rank under a launcher, or it forks all four."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from datetime import timedelta

from benchmarks.peers.watching import TOOLS, Startup
from initwatch._demo import ranks
from initwatch._demo.hang import HangRun
from tests.corpus.hangs import ROWS, GlooJob, MpiJob, make_noise

tool, name, period = sys.argv[1], sys.argv[2], float(sys.argv[3])
row = next(row for row in ROWS if row.name == name)


class TimedGlooJob(GlooJob):
    """monitored_barrier needs a group first, so torch's own timeout covers the joining."""

    def join(self) -> None:
        import torch.distributed as dist

        dist.init_process_group("gloo", timeout=timedelta(seconds=period))
        # Or other collectives would time out before the barrier does, and hide its message.
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2 * period))


def note(job: HangRun, what: str) -> None:
    (job.folder / f"{what}-{job.rank}.note").write_text(str(os.getpid()))


def play(job: HangRun) -> None:
    def work() -> None:
        note(job, "watched")
        make_noise(job)
        if not hasattr(row.hang.play, "joins"):
            job.join()
            job.barrier()
        row.hang.play(job)

    # A log for each rank, as `torchrun --redirects` gives, so that every line has a known author.
    with open(job.folder / f"rank-{job.rank}.log", "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    note(job, "started")
    while not (job.folder / "go").exists():  # So that no tool's timeout is spent on another rank's imports.
        time.sleep(0.01)
    os.environ.update(json.loads((job.folder / "go").read_text()))
    TOOLS[tool].watch(Startup(job.rank, period, work, job.barrier, int(job.shared["spare_port"])))


kind = MpiJob if row.group == "mpi" else TimedGlooJob if tool == "monitored_barrier" else GlooJob
job = kind(**vars(ranks.job_from(sys.argv[4])))
importlib.import_module(TOOLS[tool].module)
for module in ("torch.distributed", *row.imports) if row.group == "gloo" else ():
    importlib.import_module(module)
if given := os.environ.get("PMI_RANK", os.environ.get("RANK")):
    job.rank = int(given)
    play(job)
else:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=job.shared["port_of_group"])
    ranks.fork_ranks(job, [rank for rank in range(job.size) if row.hang.launched(job, rank)], play)
