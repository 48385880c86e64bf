import json
import re
import sys

import pytest

from tests.jobs import BIN, ROOT, until


def proxy(jobs, *options):
    job = jobs.start(sys.executable, ROOT / "examples/mpi_proxy.py", "--report-dir", "report", *options)
    output = job.finish()
    until(lambda: not jobs.survivors(), "the example to have ended its workers", patience=20)
    return output, json.loads((jobs.folder / "report/report.json").read_text())


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("wedged", "straggler"),
        ("stopped", "stopped"),
        ("wedged --pool-first", "straggler"),
    ],
)
def test_the_proxy_names_the_worker_at_fault(jobs, options, cause):
    output, report = proxy(jobs, "--period", "1.5", "--culprit", "3", "--fault", *options.split())
    assert [(each["cause"], each["culprits"]) for each in report["findings"]] == [(cause, [3])]
    assert ("holds 0 futures" in output) == ("--pool-first" in options)
    assert re.search(rf"STALLED: rank 3 (.|\n)*cause    {cause}(.|\n)*in load_weights", output)


@pytest.mark.mpi
def test_a_killed_worker_is_one_death_although_mpiexec_then_kills_everything(jobs):
    """Which rank is not asserted: mpiexec kills the rest within milliseconds, and on crowded cores a later
    death can be seen first. The monitor's and the witness's tests hold that the first one seen is named."""
    output, report = proxy(jobs, "--fault", "killed")
    ((cause, (culprit,)),) = [(each["cause"], each["culprits"]) for each in report["findings"]]
    assert (report["state"], cause) == ("failed", "died")
    assert f"FAILED: rank {culprit} died: killed by SIGKILL" in output


@pytest.mark.mpi
@pytest.mark.parametrize("options", ["healthy", "healthy --pool-first", "slow --period 1.5"])
def test_healthy_workers_become_ready(jobs, options):
    output, report = proxy(jobs, "--period", "60", "--fault", *options.split())
    assert report["state"] == "ready" and "the workers are ready" in output
    assert ("PROGRESSING: rank 2 is slow" in output) == ("slow" in options)
    assert "STALLED: rank 2 is stuck" not in output and ("initwatch:" in output) == ("slow" in options)


@pytest.mark.torch
@pytest.mark.slow
def test_the_torchrun_job_reports_its_bootstrap_and_finishes(jobs):
    job = jobs.start(
        BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2",
        ROOT / "examples/torchrun_job.py", "--late-rank=1", "--late-sec=3",
        env={"INITWATCH_STALL_WARN_SEC": 1, "CUDA_VISIBLE_DEVICES": ""},
    )  # fmt: skip
    output = job.finish()
    assert re.search(r"rank 1 .* has not finished initialization .* phase nccl_bootstrap", output)
    assert output.count("of 2 is ready on gloo") == 2
