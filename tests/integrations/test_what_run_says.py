"""The wording and the shape of records under `initwatch run`, from real jobs."""

import fcntl
import json
import os
import pty
import re
import signal

import pytest

from tests.integrations.watched import PYTHON, report, run, verdict
from tests.jobs import until

TWO_RANKS = "import os, sys, time\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\n"


def mpi(jobs, source, **options):
    return run(jobs, "mpiexec", "-n", 2, PYTHON, jobs.script(TWO_RANKS + source), **options)


def test_sigterm_in_a_lock_hang_leaves_the_finding_at_the_default_period(jobs):
    with open(jobs.folder / "a.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        source = "import fcntl\nfcntl.flock(file := open('a.lock'), fcntl.LOCK_EX)"
        options = ["--world-size", 1, "--termination-log", "last"]
        job = run(jobs, PYTHON, jobs.script(source), period=600, options=options)
        until(lambda: "lock_held" in jobs.start("initwatch", "status", "report").finish(None))
        job.popen.terminate()
        output = job.finish(-signal.SIGTERM)
    assert re.search(
        rf"told to stop. STALLED \(provisional\): rank 0 waits for the lock .* {os.getpid()}", output
    )
    (finding,) = report(jobs)["findings"]
    assert (finding["cause"], finding["provisional"]) == ("lock_held", True)
    assert "a.lock" in (jobs.folder / "last").read_text()


@pytest.mark.mpi
def test_a_rank_that_is_ahead_is_called_so_on_a_line_of_its_own(jobs):
    source = "sys.stderr.write('\\r 50%|##')\nif comm.rank == 0:\n    comm.Barrier()\ntime.sleep(600)"
    job = mpi(jobs, source)
    job.expect(r"^initwatch: .* STALLED: rank 1 (.|\n)*next     it is ahead, not behind")
    assert "has not finished" not in job.output


@pytest.mark.mpi
def test_a_rank_at_a_later_line_of_the_same_loop_is_not_called_ahead(jobs):
    mpi(jobs, "while True:\n    comm.Barrier()\n    time.sleep(600 * comm.rank)")
    assert "ahead" not in json.dumps(verdict(jobs, "straggler", [1]))


def test_a_read_from_the_terminal_is_a_prompt(jobs):
    ours, theirs = pty.openpty()
    source = "import initwatch, sys\nwith initwatch.phase('login'):\n    sys.stdin.readline()"
    try:
        job = run(jobs, PYTHON, jobs.script(source), options=["--world-size", 1], stdin=theirs)
        job.expect("STALLED: rank 0 is stuck at a prompt that nobody sees")
    finally:
        os.close(ours)
        os.close(theirs)


def test_equal_threads_are_merged_in_a_ranks_own_report(jobs):
    job = jobs.python("""
        import initwatch, threading, time
        for _ in range(200):
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        initwatch.arm(0, stall_warn_sec=0.2)
        time.sleep(600)
    """)
    job.expect("and 199 more with this stack")
    assert job.output.count("most recent call last") == 2


@pytest.mark.torch
def test_a_loader_worker_that_spins_in_training_is_shown_with_the_time_and_the_last_collective(jobs):
    source = """
        import torch, torch.distributed as dist
        class Samples(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield from torch.ones(8 if dist.get_rank() else 99)
                while True:
                    pass
        dist.init_process_group("gloo")
        for sample in torch.utils.data.DataLoader(Samples(), num_workers=1):
            dist.all_reduce(sample)
    """
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    job = run(jobs, *torchrun, jobs.script(source), period=2)
    clock = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+"
    first = rf"^initwatch: running for [\d.]+ s, at {clock}\. PROGRESSING: rank 1's DataLoader"
    job.expect(rf"{first}(.|\n)*last finished collective was all_reduce, number 8 (.|\n)*in __iter__")
    until(lambda: report(jobs)["stage"] == "running")
    (jobs.folder / "log").write_text(job.output)
    explained = json.loads(jobs.start("initwatch", "explain", "--json", "log").finish())
    assert (explained["stage"], explained["findings"][0]["culprits"]) == ("running", [1])
