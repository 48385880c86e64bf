"""Real CUDA and NCCL. Each verdict's evidence is saved in tests/replays, where CI runs it again with no GPU."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.corpus.hangs import free_ports
from tests.integrations.watched import report, run
from tests.jobs import until
from tests.replays import cases

pytestmark = pytest.mark.gpu
PERIOD = 8


@pytest.fixture(scope="module", autouse=True)
def _a_gpu():
    asked = "import torch.distributed as d, torch; exit(not (torch.cuda.is_available() and d.is_nccl_available()))"
    if subprocess.run([sys.executable, "-c", asked], capture_output=True).returncode:
        pytest.skip("this Python has no torch with a GPU and NCCL")


def train(jobs, fault):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
    ]
    environ = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ADDR": f"127.0.0.1:{free_ports(1)[0]}"}
    command = [*launcher, f"--master-port={free_ports(1)[0]}", Path(__file__).with_name("train.py"), fault]
    return run(jobs, *command, period=PERIOD, env=environ)


def record(jobs, name, planted, is_wanted):
    """Returns the report. It is recorded even if it is wrong, since such evidence is the most useful."""
    until(lambda: is_wanted(report(jobs)), lambda: f"a verdict, in {report(jobs)}", patience=200)
    copy = shutil.copytree(jobs.folder / "report", jobs.folder / "recorded")
    cases.add(f"gpu {name}", copy, planted)
    return report(jobs, "recorded")


@pytest.mark.parametrize(
    ("fault", "cause", "told"),
    [
        ("missing-at-start", "straggler", "ncclCommInitRank"),
        ("missing", "straggler", "rank 1 has not issued all_reduce"),
        ("skipped", "diverged", "the others broadcast"),
        ("endless-kernel", "straggler", "a kernel that does not end"),
    ],
)
def test_a_hang_names_its_rank(jobs, fault, cause, told):
    job = train(jobs, fault)
    found = record(jobs, fault, [[cause, [1], [0, 2]]], lambda now: now["state"] in ("stalled", "failed"))[
        "findings"
    ]
    assert [(each["cause"], each["culprits"]) for each in found] == [(cause, [1])], job.output
    job.expect(told)


def test_a_loop_that_is_bound_by_its_gpu_is_no_stall(jobs):
    job = train(jobs, "none")
    until(
        lambda: report(jobs).get("elapsed_sec", 0) > 3 * PERIOD or report(jobs)["state"] == "ready",
        patience=200,
    )
    assert "STALLED" not in job.finish(patience=200)
