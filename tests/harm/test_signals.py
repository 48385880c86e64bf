"""Schedulers signal every process of a job, to ask for a checkpoint or to warn of the end. Ours outlast that."""

import os
import signal

import psutil
import pytest

import initwatch
from tests.harm.startup import complaints
from tests.integrations.watched import PYTHON, report, run
from tests.integrations.watched import verdict as saved_verdict
from tests.jobs import PATIENCE, relay_of, running, until, verdict

NAMES = ["SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP", "SIGALRM", "SIGXCPU", "SIGPWR", "SIGRTMIN"]
HANDLES = f"""
import initwatch, os, signal
for name in {NAMES}:
    signal.signal(signal.Signals[name], lambda number, _: os.write(1, b"got %d\\n" % number))
with initwatch.arm(0):
    print("armed", os.environ["INITWATCH_MONITOR"])
    input()
"""


def test_the_witness_and_the_relay_outlast_signals_to_the_whole_job(jobs, log):
    with initwatch.Monitor(1, stall_warn_sec=0.5, logger=log) as monitor:
        job = jobs.python(HANDLES, env=monitor.env())
        job.expect("armed")
        everyone = [psutil.Process(job.pid), job.witness(), relay_of(monitor.env())]
        for name in NAMES * 2:
            before = job.output.count("got")
            for process in everyone:
                process.send_signal(signal.Signals[name])
            until(lambda before=before: job.output.count("got") > before)
        log.expect("STALLED: rank 0 is stuck", count=len(log.matching("STALLED: rank 0 is stuck")) + 4)
        verdict(monitor, "straggler", [0])
        assert all(map(running, everyone))
        job.tell()
        assert monitor.poll(PATIENCE).state == "ready"
    assert not complaints(job.finish()) and not log.matching("unreachable|lost its relay")


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGPWR"])
def test_under_run_a_signal_to_each_process_of_the_tree_reaches_the_job_once(jobs, name):
    job, number = run(jobs, PYTHON, "-c", HANDLES, period=0.5), signal.Signals[name]
    saved_verdict(jobs, "straggler", [0])
    top = psutil.Process(job.pid)
    for count in (1, 2, 3):
        for process in [*top.children(recursive=True), top]:
            process.send_signal(number)
        # `run` takes signals in the order of their numbers, so this one is passed on after the other.
        os.kill(job.pid, signal.SIGRTMIN)
        until(lambda count=count: job.output.count(f"got {signal.SIGRTMIN:d}\n") == count)
    job.tell()
    assert job.finish().count(f"got {number:d}\n") == 3 and not complaints(job.output)
    assert report(jobs)["state"] == "ready"


@pytest.mark.parametrize("adopts", [0, 1])
def test_a_rank_that_ends_its_children_and_waits_for_them_is_not_held_up_by_its_witness(jobs, adopts):
    job = jobs.python(f"""
        import ctypes, initwatch, psutil
        ctypes.CDLL(None).prctl(36, {adopts})  # PR_SET_CHILD_SUBREAPER
        with initwatch.arm(0):
            children = psutil.Process().children()
            for child in children: child.terminate()
            print("left:", len(children), psutil.wait_procs(children)[1])
    """)
    assert f"left: {adopts} []" in job.finish()
