"""The launcher of a hang: forks the ranks, each of which arms, plays the hang and disarms."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

from .._base.threads import OwnThread
from .._inprocess.api import arm
from .hang import Hang, HangRun


def job_from(text: str) -> HangRun:
    fields = json.loads(text)
    return HangRun(**{**fields, "folder": Path(fields["folder"])})


def play(hang: Hang, job: HangRun) -> None:
    with arm(job.rank):
        hang.play(job)
        job.barrier()


def _end_with_the_proxy() -> None:
    """Kills the ranks when the proxy closes our stdin, so that even a killed demo leaves none behind."""
    os.read(0, 1)
    if os.getpgid(0) == os.getpid():
        os.killpg(0, 9)


def fork_ranks(job: HangRun, ranks: Iterable[int], main: Callable[[HangRun], None]) -> None:
    for rank in ranks:
        if os.fork() == 0:
            job.rank = rank
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(job.size))
            try:
                main(job)
            except Exception:
                traceback.print_exc()
                sys.exit(1)
            sys.exit(0)
    OwnThread("demo", _end_with_the_proxy).start()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _main(name: str, text: str) -> None:
    from .hangs import HANGS

    hang, job = next(hang for hang in HANGS if hang.name == name), job_from(text)
    launched = (rank for rank in range(job.size) if hang.launched(job, rank))
    fork_ranks(job, launched, lambda job: play(hang, job))


if __name__ == "__main__":
    _main(*sys.argv[1:])
