"""Under `run`, a rank that the hooks cannot arm is watched from outside."""

import os
import signal
import sys
import sysconfig
import venv

import pytest

from tests.integrations.watched import (
    GLOO_STRAGGLER,
    HOLD,
    PYTHON,
    free_port,
    release,
    report,
    run,
    straggles_then_finishes,
    verdict,
)
from tests.jobs import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
MPI = f"""{HOLD}
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 1:
    hold()
MPI.COMM_WORLD.Barrier()
"""
LONE = {"RANK": 0, "WORLD_SIZE": 1}


@pytest.fixture
def bare(jobs):
    """A Python with the libraries of this one, but not initwatch."""
    venv.create(folder := jobs.folder / "bare", symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in os.scandir(sysconfig.get_path("purelib")):
        if "initwatch" not in entry.name and not entry.name.endswith(".pth"):
            (packages / entry.name).symlink_to(entry.path)
    return folder / "bin/python"


def causes_ever(jobs):
    return (jobs.folder / "report/events.jsonl").read_text()


@pytest.mark.mpi
@pytest.mark.parametrize(
    "python", [[PYTHON, "-I"], ["env", "PYTHONPATH=own", PYTHON]], ids=["-I", "sitecustomize"]
)
def test_a_straggler_is_named_with_its_stack(jobs, python):
    (jobs.folder / "own").mkdir()
    (jobs.folder / "own/sitecustomize.py").touch()
    job = run(
        jobs,
        "mpiexec",
        "-n",
        3,
        *python,
        jobs.script(MPI),
        period=2,
        options=["--world-size", 3],
    )
    straggles_then_finishes(jobs, job, 3)
    assert "in hold" in job.output and "watched from outside" in job.output
    assert "never_started" not in causes_ever(jobs)


@pytest.mark.torch
@pytest.mark.slow
def test_torchrun_in_a_python_that_lacks_initwatch(jobs, bare):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    straggles_then_finishes(jobs, run(jobs, bare, *launch, jobs.script(GLOO_STRAGGLER), period=2))


@pytest.mark.torch
@pytest.mark.slow
def test_workers_with_no_variables_are_numbered_by_their_arguments(jobs):
    source = f"""{HOLD}
import torch.distributed as dist, torch.multiprocessing as mp
def work(rank):
    dist.init_process_group("gloo", "file://{jobs.folder}/store", rank=rank, world_size=2)
    if rank == 1:
        hold()
    dist.barrier()
mp.start_processes(work, nprocs=2, start_method="fork")
"""
    straggles_then_finishes(jobs, run(jobs, PYTHON, "-I", jobs.script(source), period=2))


@pytest.mark.mpi
def test_one_world_may_have_ranks_of_both_kinds(jobs):
    script = jobs.script(MPI)
    job = run(jobs, "mpiexec", "-n", 1, PYTHON, script, ":", "-n", 1, PYTHON, "-I", script, period=2)
    straggles_then_finishes(jobs, job)
    assert not (jobs.folder / "report/worlds").exists()


@pytest.mark.mpi
def test_a_script_that_sets_the_variables_and_then_becomes_the_rank(jobs):
    rank = jobs.script(f"{HOLD}\nhold()")
    job = run(jobs, "sh", "-c", f"read go; RANK=0 WORLD_SIZE=1 exec {PYTHON} -I {rank}", period=2)
    until(lambda: report(jobs).get("processes"), "the shell to be listed")
    job.tell()
    assert "watched from outside" in str(verdict(jobs, "straggler", [0], [])["findings"])


@pytest.mark.mpi
def test_a_crash_is_named(jobs):
    job = run(jobs, "mpiexec", "-n", 3, PYTHON, "-I", jobs.script(MPI))
    verdict(jobs, "straggler", [1])
    os.kill(int(job.expect(r"holding (\d+)")[1]), signal.SIGSEGV)
    job.finish(None)
    assert [(each["cause"], each["culprits"]) for each in report(jobs)["findings"]] == [("died", [1])]


@pytest.mark.mpi
def test_a_waiting_rank_that_gives_up_is_not_blamed(jobs):
    """From outside, its timeout looks like any other error."""
    gives_up = "import threading\nthreading.Thread(target=lambda: (input(), os._exit(1))).start()\n"
    source = MPI.replace("if MPI", f"if MPI.COMM_WORLD.rank == 0: exec({gives_up!r})\nif MPI")
    job = run(jobs, "mpiexec", "-n", 2, PYTHON, "-I", jobs.script(source))
    verdict(jobs, "straggler", [1])
    job.tell()
    job.finish(None)
    assert report(jobs)["state"] == "failed"
    assert 0 not in [rank for each in report(jobs)["findings"] for rank in each["culprits"]]


@pytest.mark.parametrize(
    "then",
    [
        "import initwatch\nwith initwatch.arm(): print('rank', os.getpid(), flush=True), input()",
        "import subprocess\nsubprocess.run([sys.executable, '-c', 'import os; print(\"rank\", os.getpid()); input()'])",
    ],
    ids=["it arms", "its child arms"],
)
def test_it_gives_way_to_a_rank_that_arms(jobs, then):
    job = run(jobs, PYTHON, "-I", jobs.script(f"{HOLD}\nimport sys\nhold()\n{then}"), env=LONE, period=0.5)
    verdict(jobs, "straggler", [0])
    release(job)
    pid = int(job.expect(r"rank (\d+)$")[1])

    def is_armed():
        saved = report(jobs)
        return saved["findings"] and saved["ranks"][0]["pid"] == pid and "from outside" not in str(saved)

    until(is_armed, lambda: f"pid {pid} armed in {report(jobs)}")
    job.tell()
    job.finish()
    assert report(jobs)["state"] == "ready" and not (jobs.folder / "report/worlds").exists()
    assert "rendezvous" not in causes_ever(jobs)


def test_a_process_that_has_turned_initwatch_off_is_no_rank(jobs):
    job = run(
        jobs, "env", "INITWATCH_DISABLE=1", PYTHON, jobs.script(f"{HOLD}\nhold()"), env=LONE, period=0.5
    )
    job.expect(r"STALLED: python \S+ \(pid")
    assert [each["pid"] for each in report(jobs)["ranks"]] == [None]
