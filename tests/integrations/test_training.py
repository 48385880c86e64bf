"""Hangs in the middle and at the end of training, in the log of `initwatch run -- torchrun`."""

import pytest

from tests.corpus.hangs import free_ports
from tests.integrations.watched import report, run

pytestmark = [pytest.mark.torch, pytest.mark.slow]

JOB = """
import datetime, sys, threading, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
group = dist.new_group(timeout=datetime.timedelta(seconds=int(sys.argv[1])))

def compute():
    while True: pass

def monitor():
    while True: time.sleep(0.2)

for step in range(10):
    if (dist.get_rank(), step) == (1, 5):
        FAULT
    dist.all_reduce(torch.ones(4), group=group)
dist.destroy_process_group()
"""


def train(jobs, fault, period, timeout=3600):
    launcher = [
        "torchrun",
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
        f"--master-port={free_ports(1)[0]}",
    ]
    return run(jobs, *launcher, jobs.script(JOB.replace("FAULT", fault)), timeout, period=period)


@pytest.mark.parametrize(("fault", "period"), [("time.sleep(3600)", 8), ("compute()", 600)])
def test_those_that_time_out_are_never_the_culprits(jobs, fault, period):
    output = train(jobs, fault, period, timeout=8).finish(1)
    line = next(line for line in output.splitlines() if "FAILED: " in line)
    assert "FAILED: rank 1 " in line and line.endswith("timed out waiting for other ranks")
    assert [each["culprits"] for each in report(jobs)["findings"]] == [[1], []]


def test_a_thread_that_keeps_a_rank_alive_after_the_others_is_logged(jobs):
    job = train(jobs, "threading.Thread(target=monitor, name='GpuMonitor').start()", period=2)
    job.expect('STALLED: rank 1 cannot exit: its thread "GpuMonitor" does not end')


def test_a_rank_that_only_computes_is_logged_once_the_others_have_waited_a_period(jobs):
    job = train(jobs, "compute()", period=2)
    job.expect(r"PROGRESSING: rank 1 is computing \(job1.py:8\)(.|\n)*waiting  ranks 0,2 in all_reduce")
