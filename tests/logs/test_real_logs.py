"""Logs that the real programs write here: torch on gloo, torchrun, py-spy and gdb."""

import os
import re
import shutil
import signal
import sys

import pytest

from tests.integrations.watched import free_port
from tests.jobs import BIN, until
from tests.logs import logs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="py-spy and gdb read other processes")
TORCHRUN = BIN / "torchrun", "--nproc-per-node=3", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
# Rank 1 is at fault. The others exit only once both have written their errors, so that torchrun cuts none short.
JOB = """
import atexit, datetime, os, pathlib, sys, time
import torch, torch.distributed as dist
rank, fault, soon = int(os.environ["RANK"]), sys.argv[1], datetime.timedelta(seconds=3)

def meet(name, count):
    pathlib.Path(f"{name}{rank}").touch()
    while len([*pathlib.Path().glob(f"{name}?")]) < count:
        time.sleep(0.02)

def load():
    print("loading", flush=True)
    time.sleep(600)

if rank != 1:
    atexit.register(meet, "done", 2)
meet("imported", 3)
if fault == "init":
    load() if rank == 1 else dist.init_process_group("gloo", timeout=soon)
dist.init_process_group("gloo")
if fault != "interrupt":
    dist.distributed_c10d._set_pg_timeout(soon)
meet("formed", 3)
if rank == 1 and fault == "kill":
    os.kill(os.getpid(), 9)
if rank == 1 and fault == "raise":
    raise KeyError("weights")
if rank == 1:
    load()
try:
    dist.monitored_barrier(timeout=soon) if fault == "monitored" else dist.all_reduce(torch.ones(4))
finally:
    pathlib.Path(f"trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
"""


@pytest.mark.torch
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("late", "straggler"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("init", "straggler"),
                ("monitored", "straggler"),
                ("kill", "died"),
                ("raise", "failed"),
            ]
        ),
    ],
)
def test_torchruns_own_output_names_the_culprit(jobs, fault, cause):
    output = jobs.start(*TORCHRUN, "--local-addr=127.0.0.1", jobs.script(JOB), fault).finish(1)
    assert [each[:2] for each in logs.verdict(output)] == [(cause, [1])], output


@pytest.mark.torch
@pytest.mark.slow
def test_py_spy_and_ctrl_c(jobs):
    group = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [jobs.python(JOB, "interrupt", env={**group, "RANK": rank}) for rank in range(3)]
    ranks[1].expect("loading")

    def verdict(*options):
        dumps = [jobs.start(BIN / "py-spy", "dump", *options, "--pid", each.pid).finish() for each in ranks]
        return logs.verdict("".join(f"=== rank {rank} ===\n{dump}" for rank, dump in enumerate(dumps)))

    until(lambda: verdict("--json") == [("straggler", [1], [0, 2])], "the others to wait")
    assert verdict("--json", "--native") == [("straggler", [1], [0, 2])]
    for each in ranks:
        os.kill(each.pid, signal.SIGINT)
    output = "".join(
        each.expect(r"(?s).*\n\[rank\d\]: (KeyboardInterrupt|RuntimeError).*\n")[0] for each in ranks
    )
    assert logs.culprits(output) == [1], output


@pytest.mark.torch
@pytest.mark.slow
def test_the_flight_recorders_pickles(jobs):
    source = """
        import os, pathlib, pickle, torch, torch.distributed as dist
        dump = torch._C._distributed_c10d._dump_fr_trace
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        dist.all_reduce(torch.ones(3), group=dist.new_group([0, 1, 2]))
        dist.barrier()
        # gloo's own thread marks a collective as ended, a moment after the call has returned.
        while not all(entry["retired"] for entry in pickle.loads(dump())["entries"]):
            os.sched_yield()
        work = rank != 2 and dist.all_reduce(torch.ones(4), async_op=True)
        pathlib.Path(f"trace_{rank}").write_bytes(dump())
        print("written", flush=True)
        input()
    """
    for each in jobs.ranks(source, 3, env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}):
        each.expect("written")
    paths = sorted(jobs.folder.glob("trace_*"))
    [found] = logs.findings(*(path.read_bytes() for path in paths), names=[*map(str, paths)])
    assert found.summary == "rank 2 did not come: ranks 0-1 wait in all_reduce, number 2 of the default group"


@pytest.mark.system
@pytest.mark.mpi
def test_gdb_and_py_spys_native_frames_of_mpi_ranks(jobs):
    if shutil.which("gdb") is None:
        pytest.skip("gdb is not installed")
    source = """
        import os, time
        from mpi4py import MPI
        os.write(1, b"rank %d is %d\\n" % (MPI.COMM_WORLD.rank, os.getpid()))
        time.sleep(600) if MPI.COMM_WORLD.rank == 1 else MPI.COMM_WORLD.Barrier()
    """
    job = jobs.start(BIN / "mpiexec", "-n", 3, sys.executable, jobs.script(source))
    pids = [job.expect(rf"rank {rank} is (\d+)")[1] for rank in range(3)]
    gdb = ["gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", "-ex"]
    for command in (
        [*gdb, "bt", "-p"],
        [*gdb, "thread apply all bt", "-p"],
        [BIN / "py-spy", "dump", "--native", "--pid"],
    ):
        log = "".join(f"rank {rank}:\n{jobs.start(*command, pid).finish()}" for rank, pid in enumerate(pids))
        assert logs.verdict(log) == [("straggler", [1], [0, 2])], log
        assert re.search("Barrier|MPI", logs.findings(log)[0].summary)
