"""`initwatch run` on real launchers."""

import os
import re
import shutil
import socket

import pytest

from tests.integrations import slurm
from tests.integrations.watched import (
    GLOO_STRAGGLER,
    HOLD,
    MPI_STRAGGLER,
    PYTHON,
    events,
    free_port,
    release,
    report,
    run,
    straggles_then_finishes,
    verdict,
)
from tests.jobs import BIN, until, witness_of
from tests.namespaces import two_hosts

TORCHRUN = ("torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port")
QUIET = {"OMP_NUM_THREADS": 1}  # Or torchrun says that it sets this.
MPICH = (BIN / "mpiexec", "-n")


def phases(jobs, rank):
    return [event["name"] for event in events(jobs, "phase") if event["rank"] == rank]


@pytest.mark.torch
def test_torchrun_names_the_straggler_and_shows_the_steps(jobs):
    job = run(jobs, *TORCHRUN, free_port(), jobs.script(GLOO_STRAGGLER))
    straggles_then_finishes(jobs, job)
    assert len(events(jobs, "armed")) == 2
    assert phases(jobs, 0)[-2:] == ["init_process_group", "new_group"]
    assert "import torch.distributed" in phases(jobs, 0)


@pytest.mark.torch
@pytest.mark.slow
def test_a_healthy_training_loop_logs_nothing(jobs):
    source = """if True:
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print("training")
        end, go = time.monotonic() + 5, torch.ones(1)
        while go:
            (torch.ones(64, 64) @ torch.ones(64, 64)).sum()
            go.fill_(time.monotonic() < end)
            dist.all_reduce(go, dist.ReduceOp.MIN)
        dist.destroy_process_group()
    """
    output = run(jobs, *TORCHRUN, free_port(), jobs.script(source), period=1.5, env=QUIET).finish()
    assert "has not" not in output.rpartition("training")[2]
    assert report(jobs)["state"] == "ready"


@pytest.mark.torch
@pytest.mark.slow
def test_a_torchrun_restart_is_a_new_attempt(jobs):
    source = f"""{HOLD}
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if os.environ["RANK"] == "0":
        raise MemoryError("first try")
    time.sleep(600)
if os.environ["RANK"] == "1":
    hold()
"""
    job = run(jobs, *TORCHRUN, free_port(), "--max-restarts", 1, jobs.script(source))
    job.expect("FAILED: rank 0 raised MemoryError: first try")
    verdict(jobs, "straggler", [1])
    release(job)
    assert job.finish().count("FAILED: ") == 1
    assert (report(jobs)["state"], report(jobs, "report/worlds/1")["state"]) == ("ready", "failed")


WORKERS = f"""{HOLD}
import sys, torch.distributed as dist, torch.multiprocessing as mp
def worker(index, size, ports, fault):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{{ports[index]}}", rank=index % size, world_size=size)
    if index == len(ports) - 1:
        exec(fault)
    dist.barrier()
    dist.destroy_process_group()
if __name__ == "__main__":
    method, size, fault, *ports = sys.argv[1:]
    mp.start_processes(worker, (int(size), ports, fault), len(ports), start_method=method)
"""


@pytest.mark.torch
@pytest.mark.slow
def test_spawned_workers_take_their_rank_from_the_call_even_inside_a_task(jobs):
    step = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_ID": 0}
    job = run(jobs, PYTHON, jobs.script(WORKERS), "spawn", 2, "hold()", *[free_port()] * 2, env=step)
    straggles_then_finishes(jobs, job)


@pytest.mark.torch
@pytest.mark.slow
def test_forked_engines_are_separate_worlds_and_the_gravest_leads(jobs):
    first = free_port()
    second = until(lambda: (port := free_port()) != first and port)
    job = run(jobs, PYTHON, jobs.script(WORKERS), "fork", 2, "hold()", first, first, second, second)
    straggles_then_finishes(jobs, job)
    assert [report(jobs, f"report/worlds/{number}")["state"] for number in (1, 2)] == ["ready", "ready"]
    assert "claimed twice" not in job.output


@pytest.mark.torch
@pytest.mark.slow
def test_a_worker_with_another_port_is_a_fault_and_not_a_world(jobs):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run(jobs, PYTHON, jobs.script(WORKERS), "fork", 3, "", *[free_port()] * 2, closed.getsockname()[1])
        assert "master port" in verdict(jobs, "rendezvous", [2])["findings"][0]["summary"]


@pytest.mark.torch
def test_a_worker_that_raises_is_named(jobs):
    job = run(jobs, PYTHON, jobs.script(WORKERS), "fork", 2, "{}['bad shard']", *[free_port()] * 2, period=60)
    assert re.search("FAILED: rank 1 raised KeyError: 'bad shard'", job.finish(1))


@pytest.mark.mpi
@pytest.mark.parametrize(
    "start",
    [
        "from mpi4py import MPI",
        "import mpi4py; mpi4py.rc(initialize=False, finalize=True); from mpi4py import MPI\nMPI.Init()",
    ],
    ids=["at import", "by call"],
)
def test_mpich_start_up_is_a_phase_and_the_sleeper_is_named(jobs, start):
    script = jobs.script(MPI_STRAGGLER.replace("from mpi4py import MPI", start))
    stalled = straggles_then_finishes(jobs, run(jobs, *MPICH, 2, PYTHON, script))
    assert stalled["ranks"][0]["phase"][-1] == "MPI_Init"
    assert phases(jobs, 1).count("MPI_Init") == 1


@pytest.mark.mpi
def test_ranks_that_a_proxy_spawns_are_a_world_of_their_own(jobs):
    source = f"""{HOLD}
from mpi4py import MPI, futures
def start():
    if MPI.COMM_WORLD.rank == 1:
        hold()
    MPI.COMM_WORLD.Barrier()
if __name__ == "__main__":
    with futures.MPIPoolExecutor(2) as pool:
        [each.result() for each in [pool.submit(start), pool.submit(start)]]
"""
    job = run(jobs, *MPICH, 1, PYTHON, jobs.script(source))
    straggles_then_finishes(jobs, job)
    assert not re.search(r"no culprit.*\[world 1\]", job.output)


@pytest.mark.mpi
def test_initwatch_may_run_inside_the_launcher_and_connect(jobs):
    address, secret = f"127.0.0.1:{free_port()}", {"INITWATCH_TOKEN": "the secret"}
    inner = [
        "initwatch",
        "run",
        "--stall-warn-sec",
        1,
        "--connect",
        address,
        "--",
        PYTHON,
        jobs.script(MPI_STRAGGLER),
    ]
    job = run(jobs, *MPICH, 2, *inner, options=["--listen", address], env=secret)
    straggles_then_finishes(jobs, job)
    assert "the secret" not in job.output + (jobs.folder / "report/details.json").read_text()


@pytest.mark.system
def test_open_mpi(jobs):
    if shutil.which("mpiexec.openmpi") is None:
        pytest.skip("Open MPI is not installed")
    mpiexec = ["mpiexec.openmpi", "--oversubscribe", "--mca", "btl", "self,vader", "--mca", "pml", "ob1"]
    mpiexec += ["--allow-run-as-root"] * (os.geteuid() == 0)
    check = "\nassert MPI.get_vendor()[0] == 'Open MPI'"
    env = {"MPI4PY_LIBMPI": "libmpi.so.40", "MPI4PY_MPIABI": "openmpi"}  # Or it takes the mpich wheel's.
    job = run(jobs, *mpiexec, "-n", 3, PYTHON, jobs.script(MPI_STRAGGLER + check), env=env)
    stalled = straggles_then_finishes(jobs, job, size=3)
    assert stalled["ranks"][2]["phase"][-1] == "MPI_Init"


@pytest.mark.system
@pytest.mark.parametrize(
    "tasks", [("-n", 2, PYTHON), ("-n", 1, *TORCHRUN, 29500)], ids=["srun", "srun torchrun"]
)
def test_slurm(jobs, tasks):
    meet = "import os\nos.environ.setdefault('RANK', os.environ['SLURM_PROCID'])\n"
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "WORLD_SIZE": 2}
    with two_hosts() as hosts:
        env = {**slurm.start(jobs, hosts.a), **group}
        job = run(jobs, "srun", *tasks, jobs.script(meet + GLOO_STRAGGLER), env=env, prefix=hosts.a.prefix)
        straggles_then_finishes(jobs, job)
    assert len(events(jobs, "armed")) == 2


@pytest.mark.system
def test_two_hosts_with_listen_and_connect(jobs):
    script, env = jobs.script(GLOO_STRAGGLER), {"INITWATCH_TOKEN": "shared", "GLOO_SOCKET_IFNAME": "eth0"}
    with two_hosts() as hosts:
        address = f"tcp://{hosts.a.address}:7700"
        torchrun = ["torchrun", "--nnodes", 2, "--master-addr", hosts.a.address, "--node-rank"]
        far = run(
            jobs,
            *torchrun,
            1,
            script,
            options=["--connect", address],
            folder=None,
            env=env,
            prefix=hosts.b.prefix,
        )
        stranger = run(
            jobs,
            "cat",
            options=["--connect", address],
            folder=None,
            env={"INITWATCH_TOKEN": "other"},
            prefix=hosts.b.prefix,
        )
        near = run(jobs, *torchrun, 0, script, options=["--listen", address], env=env, prefix=hosts.a.prefix)
        far.expect("holding")
        verdict(jobs, "straggler", [1], [0])
        near.expect("STALLED: rank 1 ")
        assert [witness_of(each["pid"]).ppid() for each in report(jobs)["ranks"]] == [near.pid, far.pid]
        stranger.expect(f"no monitor answers at {address}")
        release(far)
        assert "has not completed" not in far.finish()
        near.finish()
    assert report(jobs)["state"] == "ready"
