"""The plugin inside real pytest runs, whose tests start ranks that never import initwatch."""

import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="auto-arming needs a Unix")

RANK = """
import os, time
def barrier():
    time.sleep(600)
def load_weights():
    time.sleep(600)
print("there", flush=True)
load_weights() if os.environ["RANK"] == "1" else barrier()
"""
# The ranks start in a fixture, outside the timeout, so that a crowded machine changes nothing.
PRELUDE = """
import os, subprocess, sys, time, pytest
from initwatch._cli import sources

@pytest.fixture
def ranks():
    started = [
        subprocess.Popen(
            [sys.executable, "rank.py"], env={**os.environ, "RANK": str(rank), "WORLD_SIZE": "3"},
            stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
        )
        for rank in range(3)
    ]
    until(lambda report: report.snapshots[2:] and all(seen.liveness == "alive" for seen in report.snapshots))
    yield started
    for rank in started:
        rank.kill()
        rank.wait()
    until(lambda report: report.state == "failed")

def until(condition):
    line = sources.find(None)
    while not condition(line.read(fresh=False)[0]):
        time.sleep(0.05)
    line.close()
"""
HANGS = """
@pytest.mark.timeout(4, func_only=True)
def test_startup(ranks):
    ranks[0].wait()
"""


def run(jobs, tests, *options, ini="", env=None):
    (jobs.folder / "rank.py").write_text(RANK)
    (jobs.folder / "test_inner.py").write_text(textwrap.dedent(tests))
    (jobs.folder / "pytest.ini").write_text(f"[pytest]\n{ini}\n")
    return jobs.start(sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", *options, env=env)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", ["signal", "thread"])
def test_the_verdict_and_stacks_are_printed_before_the_timeout(jobs, method, workers):
    options = ("--initwatch", f"--timeout-method={method}", f"-n{workers}", "--max-worker-restart=0")
    job = run(jobs, PRELUDE + HANGS, *options)
    job.expect(r"test_inner.py::test_startup is about to time out \(4.0 s\).*\n.*STALLED.*rank 1 is stuck")
    job.expect(r"in load_weights\n(?s:.*)ranks 0,2, thread")
    assert job.popen.wait(60) == 1
    if method == "signal":
        assert "- initwatch -" in job.finish(1)


def test_an_earlier_tests_ranks_are_not_blamed_for_a_later_timeout(jobs):
    tests = """
def test_first(ranks, caplog):
    assert not caplog.records

@pytest.mark.timeout(1, func_only=True)
def test_second():
    time.sleep(600)
"""
    output = run(jobs, PRELUDE + tests, ini="initwatch = true").finish(1)
    assert "1 failed, 1 passed" in output
    assert "no rank was seen" in output
    assert "died" not in output


def test_ranks_that_a_failed_test_left_running_stay_apart_from_the_next_tests(jobs):
    tests = """
def start(size):
    for rank in range(size):
        environ = {**os.environ, "RANK": str(rank), "WORLD_SIZE": str(size)}
        subprocess.Popen([sys.executable, "rank.py"], env=environ, stdout=subprocess.DEVNULL)
    line = sources.find(None)
    while not any(sum(bool(seen.pid) for seen in each.snapshots) == size for each in line.read(fresh=False)):
        time.sleep(0.05)
    line.close()

@pytest.fixture
def three():
    start(3)

def test_first():
    start(2)
    pytest.fail("gave up")

@pytest.mark.timeout(4, func_only=True)
def test_second(three):
    time.sleep(600)

@pytest.mark.timeout(1, func_only=True)
def test_third():
    time.sleep(600)
"""
    job = run(jobs, PRELUDE + tests, "--initwatch", "--tb=no")
    second = job.expect(r"test_second is about to time out((?s:.*))test_third is about")[1]
    assert second.count("initialization has not completed") == 1
    assert "ranks 0,2 in barrier" in second
    job.expect("these ranks were started before this test")


def test_a_test_that_ends_in_time_prints_nothing_and_keeps_no_timer(jobs):
    tests = """
    import pytest
    from initwatch._base.threads import own_threads

    @pytest.mark.timeout(600)
    def test_first():
        pass

    def test_second():
        assert "initwatch-countdown" not in [thread.name for thread in list(own_threads.values())]
    """
    assert "initwatch" not in run(jobs, tests, "--initwatch", "-q").finish(0)


def test_without_pytest_timeout_a_stall_is_printed_after_its_period(jobs):
    tests = PRELUDE + "def test_startup(ranks): ranks[0].wait()"
    job = run(jobs, tests, "--initwatch", "-p", "no:timeout", env={"INITWATCH_STALL_WARN_SEC": 1})
    assert job.expect("STALLED: rank 1 is stuck")


def test_the_plugin_is_inert_unless_asked_for(jobs):
    tests = """
    import os, sys, threading

    def test_nothing_has_changed(pytestconfig):
        assert pytestconfig.pluginmanager.has_plugin("initwatch")
        assert not [name for name in os.environ if "INITWATCH" in name]
        assert not {"zmq", "msgspec", "initwatch._inprocess.pytest_watch"} & sys.modules.keys()
        assert threading.active_count() == 1
    """
    assert "initwatch:" not in run(jobs, tests).finish(0)


@pytest.mark.parametrize(
    ("ini", "env", "complaint"),
    [
        ("initwatch = maybe", {}, "'maybe'"),
        (
            "initwatch = true",
            {"INITWATCH_STALL_WARN_SEC": "nan"},
            "INITWATCH_STALL_WARN_SEC='nan' is not a period",
        ),
    ],
)
def test_a_wrong_setting_stops_pytest_with_one_line(jobs, ini, env, complaint):
    assert complaint in run(jobs, "def test_nothing(): pass", ini=ini, env=env).finish(4)


@pytest.mark.torch
@pytest.mark.slow
def test_ranks_that_a_test_forks_are_watched(jobs):
    tests = """
    import multiprocessing, time, pytest, torch.distributed as dist

    def work(rank, store, joined):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        joined.release()
        if rank == 1:
            time.sleep(600)
        dist.barrier()

    @pytest.fixture
    def ranks(tmp_path):
        fork = multiprocessing.get_context("fork")
        joined = fork.Semaphore(0)
        for rank in range(2):
            fork.Process(target=work, args=(rank, tmp_path / "store", joined), daemon=True).start()
        joined.acquire(), joined.acquire()

    @pytest.mark.timeout(5, func_only=True)
    def test_startup(ranks):
        time.sleep(600)
    """
    output = run(jobs, tests, "--initwatch").finish(1)
    assert "rank 1 is stuck at test_inner.py" in output
    assert "/pluggy/" not in output
