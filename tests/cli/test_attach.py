"""`initwatch attach` on real jobs that never import initwatch."""

import json
import os
import signal
import socket
import sys
import textwrap

import psutil
import pytest

from initwatch._model.evidence import Snapshot
from initwatch._witness.attach import conclusion, observation
from initwatch._witness.roles import candidate
from tests.corpus.hangs import free_ports
from tests.fuse_mount import fuse_mount
from tests.jobs import BIN, running, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="attach reads /proc")

# Rank 1 has the fault. The others wait for it.
JOB = """
import ctypes, fcntl, os, socket, sys, threading, time
def barrier():
    time.sleep(600)
def there():
    os.write(1, b"there %d\\n" % os.getpid())
def fault():
{fault}
if os.environ["RANK"] == "1":
    fault()
there()
barrier()
"""


def start(jobs, fault, count=3, **options):
    source = JOB.replace("{fault}", textwrap.indent(textwrap.dedent(fault), "    "))
    ranks = jobs.ranks(source, count, **options)
    for rank in ranks:
        rank.expect("^there")
    return ranks


def attach(jobs, *processes, seconds=1, form=("--json",)):
    pids = [process.pid for process in processes]
    output = jobs.start("initwatch", "attach", "--seconds", seconds, *form, *pids).finish()
    return json.loads(output) if "--json" in form else output


def once_stalled(jobs, job):
    """A library may still have work to do between the job's last word and its wait."""
    return until(lambda: (report := attach(jobs, job))["state"] != "progressing" and report, "a stall")


def verdict(report):
    return [(each["cause"], each["culprits"]) for each in report["findings"]]


def launched(jobs, *command, count):
    job = jobs.start(*command)
    job.expect(rf"(?s)(there.*){{{count}}}")
    return job


def test_attach_names_the_straggler_first_and_leaves_the_job_alone(jobs):
    ranks = start(jobs, "there(); time.sleep(600)")
    lines = attach(jobs, *ranks, form=()).splitlines()
    assert "STALLED: rank 1 is stuck at job1.py:" in lines[0]
    assert f"pid {ranks[1].pid}" in lines[1]
    assert "time.sleep(600)" in lines[2]
    assert "ranks 0,2 in barrier" in lines[3]
    assert [psutil.Process(rank.pid).status() for rank in ranks] == [psutil.STATUS_SLEEPING] * 3


def test_attach_sees_a_stopped_rank_and_does_not_resume_it(jobs):
    ranks = start(jobs, "there(); time.sleep(600)")
    os.kill(ranks[1].pid, signal.SIGSTOP)
    report = attach(jobs, *ranks)
    assert verdict(report) == [("stopped", [1])]
    assert [each["liveness"] for each in report["ranks"]] == ["alive", "stopped", "alive"]
    assert psutil.Process(ranks[1].pid).status() == psutil.STATUS_STOPPED


def test_attach_sees_native_code_keep_the_gil(jobs):
    report = attach(jobs, *start(jobs, "there(); ctypes.PyDLL(None).sleep(600)"))
    assert verdict(report) == [("gil_held", [1])]
    assert report["ranks"][1]["liveness"] == "frozen"


def test_attach_names_the_outside_holder_of_a_lock_with_a_long_path(jobs, tmp_path):
    path = tmp_path / f"{'é' * 40}{'x' * 150}.lock"
    taking = f"import filelock; lock = filelock.FileLock({str(path)!r})"
    holder = jobs.python(f"{taking}; lock.acquire(); print('holding'); input()")
    holder.expect("holding")
    report = attach(jobs, *start(jobs, f"{taking}; there(); lock.acquire()"))
    assert verdict(report) == [("lock_held", [1])]
    assert f"{path}, held by pid {holder.pid}" in report["findings"][0]["summary"]


@pytest.mark.torch
@pytest.mark.slow
def test_a_worker_that_joins_while_it_is_watched_has_the_rank_that_it_joins_with(jobs, tmp_path, monkeypatch):
    source = f"""
    import os, torch.distributed as dist, torch.multiprocessing as mp
    def work(index):
        os.write(1, b"there %d %d\\n" % (2 - index, os.getpid()))
        index or os.read(go, 1)
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=2 - index, world_size=4)
    go = os.dup(0)
    mp.start_processes(work, nprocs=3, start_method="fork")
    """
    job, watch = launched(jobs, sys.executable, jobs.script(source), count=3), observation.Observation.run_for

    def let_it_join(self, seconds):
        job.tell()
        self.run_until(lambda _: sum(bool(candidate(rank).claimed[1]) for rank in self.wanted) >= 3)
        watch(self, seconds)

    monkeypatch.setattr(observation.Observation, "run_for", let_it_join)
    ranks = observation.attach([job.pid], 1.0)[0].to_dict()["ranks"]
    told = [f"there {each['rank']} {each['pid']}" for each in ranks if each["pid"]]
    assert told == sorted(line for line in job.output.splitlines() if line.startswith("there"))


def test_attach_sees_two_threads_deadlock(jobs):
    fault = """
    a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
    def other():
        with b:
            both.wait()
            with a:
                pass
    threading.Thread(target=other).start()
    with a:
        both.wait(); there()
        with b:
            pass
    """
    assert verdict(attach(jobs, *start(jobs, fault))) == [("deadlock", [1])]


def test_attach_follows_a_join_to_a_silent_peer(jobs):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        fault = f"""
        link = socket.create_connection(("127.0.0.1", {port}))
        reader = threading.Thread(target=lambda: link.recv(1))
        reader.start(); there()
        reader.join()
        """
        report = attach(jobs, *start(jobs, fault))
    assert verdict(report) == [("network", [1])]
    assert f"127.0.0.1:{port}" in report["findings"][0]["summary"]


def test_attach_is_not_misled_by_a_spinning_daemon_thread(jobs):
    fault = """
    def spin():
        while True:
            pass
    threading.Thread(target=spin, daemon=True).start(); there()
    time.sleep(600)
    """
    assert verdict(attach(jobs, *start(jobs, fault))) == [("straggler", [1])]


def test_attach_tells_a_slow_read_with_its_rate(jobs):
    fault = """
    with open("weights", "wb") as file:
        file.truncate(1 << 32)
    with open("weights", "rb", buffering=0) as file:
        there()
        while file.read(65536):
            time.sleep(0.02)
    """
    report = attach(jobs, *start(jobs, fault))
    assert (report["state"], verdict(report)) == ("progressing", [("slow", [1])])
    assert "weights at" in report["findings"][0]["summary"]


FAULTS = {
    "polling": (
        "straggler",
        """
        open("status", "w").write("pending " * 100); there()
        while open("status").read() != "done":
            time.sleep(0.05)
        """,
    ),
    "full backlog": (
        "network",
        """
        server = socket.create_server(("127.0.0.1", 0), backlog=0)
        first = socket.create_connection(server.getsockname()); there()
        socket.create_connection(server.getsockname())
        """,
    ),
    "mapping": (
        "slow",
        """
        import mmap
        with open("weights", "w+b") as file:
            file.truncate(1 << 30)
            weights = mmap.mmap(file.fileno(), 0)
        there()
        for at in range(0, 1 << 30, 1 << 16):
            weights[at]; time.sleep(0.02)
        """,
    ),
    "compiler": (
        "slow",
        """
        import subprocess
        compiler = subprocess.Popen([sys.executable, "-c", "while True: pass"]); there()
        compiler.wait()
        """,
    ),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_attach_tells_work_from_waiting(jobs, kind):
    cause, fault = FAULTS[kind]
    assert verdict(attach(jobs, *start(jobs, fault))) == [(cause, [1])]


def test_attach_calls_a_computing_rank_busy_and_not_frozen(jobs):
    report = attach(jobs, *start(jobs, "there()\nwhile True: pass"), seconds=2)
    assert verdict(report) == [("busy", [1])]
    assert report["ranks"][1]["liveness"] == "alive"


def test_attach_names_a_rank_that_has_no_process(jobs):
    report = attach(jobs, *start(jobs, "pass", 4, only=[0, 1, 3], env={"MASTER_PORT": os.getpid()}))
    assert verdict(report) == [("never_started", [2])]
    assert [each["liveness"] for each in report["ranks"]] == ["alive", "alive", "unseen", "alive"]
    assert "arm" not in json.dumps(report["findings"])


def test_attach_to_one_rank_does_not_blame_those_it_was_not_given(jobs):
    ranks = start(jobs, "there(); time.sleep(600)", 2)
    report = attach(jobs, ranks[0])
    assert verdict(report) == [("unknown", [])]
    assert f"add pid {ranks[1].pid}" in " ".join(report["notes"])


def test_attach_leaves_out_helpers_that_inherit_a_ranks_variables(jobs):
    fault = """
    import multiprocessing, subprocess
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pool = multiprocessing.get_context("fork").Pool(2)
    there(); time.sleep(600)
    """
    ranks = start(jobs, fault)
    report = attach(jobs, *ranks)
    assert verdict(report) == [("straggler", [1])]
    assert [each["pid"] for each in report["ranks"]] == [rank.pid for rank in ranks]


WORKERS = """
import multiprocessing, os, threading, time
def barrier():
    time.sleep(600)
def worker(rank, world_size):
    os.write(1, b"there %d %d\\n" % (rank, os.getpid()))
    time.sleep(600) if rank == 0 else barrier()
if __name__ == "__main__":
    for rank in (2, 0, 1):
        multiprocessing.get_context("{method}").Process(target=worker, args=(rank, 3)).start()
    time.sleep(600)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_attach_reads_the_rank_from_a_workers_arguments(jobs, method):
    job = launched(jobs, sys.executable, jobs.script(WORKERS.format(method=method)), count=3)
    report = attach(jobs, job)
    assert verdict(report) == [("straggler", [0])]
    assert [each["pid"] for each in report["ranks"]] == [
        int(job.expect(rf"there {r} (\d+)")[1]) for r in range(3)
    ]


def test_attach_finds_a_killed_rank_that_its_parent_has_not_reaped(jobs):
    job = launched(jobs, sys.executable, jobs.script(WORKERS.format(method="fork")), count=3)
    victim = psutil.Process(int(job.expect(r"there 0 (\d+)")[1]))
    victim.kill()
    until(lambda: not running(victim))
    report = attach(jobs, job)
    assert verdict(report) == [("died", [0])]
    assert "SIGKILL" in report["findings"][0]["summary"]


MPI = """
import os, time
odd = os.environ["PMI_RANK"] == "1"
if odd and {before_init}:
    os.write(1, b"there\\n"); time.sleep(600)
if {before_init}:
    os.write(1, b"there\\n")
from mpi4py import MPI
if not {before_init}:
    os.write(1, b"there\\n")
if odd:
    {fault}
MPI.COMM_WORLD.Barrier()
"""


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("before_init", "fault", "cause"),
    [
        (True, "pass", "straggler"),
        (False, "time.sleep(600)", "straggler"),
        (False, "MPI.COMM_WORLD.allreduce(1)", "diverged"),
        (False, "raise ValueError('bad shard')", "failed"),
    ],
)
def test_attach_to_mpiexec_blames_the_odd_rank_and_not_those_that_spin(jobs, before_init, fault, cause):
    script = jobs.script(MPI.format(before_init=before_init, fault=fault))
    job = launched(jobs, BIN / "mpiexec", "-n", 3, sys.executable, script, count=3)
    report = once_stalled(jobs, job)
    assert verdict(report) == [(cause, [1])]
    assert report["findings"][0]["waiting"] == [0, 2]


GLOO = """
import os, time, torch, torch.distributed as dist
from torch.utils.file_baton import FileBaton
dist.init_process_group("gloo")
rank = dist.get_rank()
def step(name):
    os.write(1, f"{name}\\n".encode())
step("there")
if rank == 1:
    FileBaton("lock").wait()
dist.barrier()
step("again")
dist.all_reduce(torch.ones(1)) if rank != 1 else dist.broadcast(torch.ones(1), src=0)
"""


@pytest.mark.torch
@pytest.mark.slow
def test_attach_to_torchrun_sees_a_stale_lock_and_then_a_divergence(jobs, tmp_path):
    lock = tmp_path / "lock"
    lock.touch()
    os.utime(lock, (0, 0))
    job = launched(
        jobs,
        BIN / "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=3",
        jobs.script(GLOO),
        count=3,
    )
    report = once_stalled(jobs, job)
    assert verdict(report) == [("stale_lock", [1])]
    assert str(lock) in report["findings"][0]["summary"]
    lock.unlink()
    job.expect(r"(?s)(again.*){3}")
    assert verdict(once_stalled(jobs, job)) == [("diverged", [1])]


@pytest.mark.torch
@pytest.mark.slow
def test_attach_reads_ranks_and_a_wrong_size_from_init_process_group(jobs):
    source = f"""
    import os, torch.distributed as dist, torch.multiprocessing as mp
    def work(index):
        os.write(1, b"there\\n")
        size = 4 if index == 2 else 3  # On the store's host, so that no rank gets through by chance.
        dist.init_process_group("gloo", "tcp://127.0.0.1:{free_ports(1)[0]}", rank=2 - index, world_size=size)
        dist.barrier()
    mp.start_processes(work, nprocs=3, start_method="fork")
    """
    job = launched(jobs, sys.executable, jobs.script(source), count=3)
    assert verdict(once_stalled(jobs, job)) == [("rendezvous", [0])]


def test_on_a_tie_the_world_size_that_the_processes_bear_out_is_right():
    snapshots = [Snapshot(2, world_size=4), Snapshot(1), Snapshot(0, world_size=3)]
    assert conclusion._size(snapshots) == 3


@pytest.mark.system
def test_attach_names_the_path_on_a_hung_mount_that_holds_the_source_too(jobs, tmp_path):
    loader = b"def load(path, there):\n    file = open(path, 'rb')\n    there(); input()\n    file.read()\n"
    with fuse_mount(tmp_path / "nfs", files={"weights": bytes(1 << 20), "loader.py": loader}) as mount:
        fault = "sys.path.append(os.path.abspath('nfs')); import loader; loader.load('nfs/weights', there)"
        ranks = start(jobs, fault, env={"PYTHONDONTWRITEBYTECODE": 1})
        mount.stop()
        ranks[1].tell()
        report = attach(jobs, *ranks)
    assert verdict(report) == [("blocked_io", [1])]
    assert str(mount.path / "weights") in report["findings"][0]["summary"]


@pytest.mark.system
def test_attach_as_another_user_says_how_to_get_permission(jobs):
    if os.geteuid():
        pytest.skip("only root can become another user")
    (rank,) = start(jobs, "pass", 1)
    source = """
    import os, sys, encodings.idna, initwatch._cli.attach, initwatch._cli.main
    initwatch._cli.main._parser("attach")  # Loads all that it needs while it may still read the files.
    os.setgid(65534); os.setuid(65534)
    sys.exit(initwatch._cli.main.main(["attach", sys.argv[1]]))
    """
    output = jobs.python(source, rank.pid).finish(2)
    assert output.startswith(
        f"initwatch attach: permission denied for pid {rank.pid}: it belongs to user root"
    )
    assert "sudo" in output
    assert "SYS_PTRACE" in output


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["train.py"], "'train.py' is not a pid"),
        (["0"], "'0' is not a pid"),
        ([""], "'' is not a pid"),
        (["999999999"], "no process with pid 999999999"),
        (["999999999", "--seconds", "nan"], "--seconds 'nan' is not a time"),
    ],
)
def test_attach_refuses_what_it_cannot_use(jobs, arguments, complaint):
    output = jobs.start("initwatch", "attach", *arguments).finish(2)
    assert complaint in output
    assert output.count("\n") == 1


def test_attach_says_when_no_python_runs_there(jobs):
    sleeper = jobs.start("sleep", 600)
    assert "no Python process runs" in jobs.start("initwatch", "attach", sleeper.pid).finish(2)
