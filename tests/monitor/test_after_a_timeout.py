"""A stall that a timeout ends is that failure's cause. Rank 1 sticks in each case, and ranks 0 and 2 wait for it."""

from pathlib import Path

import pytest
from msgspec import structs

from initwatch._model.evidence import Exit, Failure, Frame
from initwatch._model.report import Finding
from initwatch._monitor.world import World
from initwatch._output.folder.reader import read
from tests.integrations.watched import GLOO_STRAGGLER, free_port, release, run, verdict
from tests.monitor.test_world import Clocked
from tests.snapshots import causes, collective, did, rank, sleeping, thread

ELSEWHERE = (Frame("/job/engine.py", 56, "train"),)
ABORTED = Failure("DistBackendError: NCCL communicator was aborted on rank 0. ", ELSEWHERE)
ENDINGS = {
    "abort's error": {"stage": "failed", "failure": ABORTED},
    "any error": {"stage": "failed", "failure": Failure("ValueError: the loss is nan", ELSEWHERE)},
    "watchdog": {"liveness": "dead", "exit": Exit(signal="SIGABRT")},
}
BLAMED = "failed", [("straggler", [1]), ("failed", [])]


def stalled(period=10.0):
    """With a period of 600 s the stall is still provisional, as it is when NCCL's timeout comes."""
    clock = Clocked(3)
    clock.world = World(3, period, clock, None, clock.now)
    clock.timed = lambda snapshot: lambda: structs.replace(snapshot, period=period, **(
        {} if snapshot.quiet_sec < 1 else dict.fromkeys(("quiet_sec", "looked_sec", "elapsed_sec"), clock.now)
    ))  # fmt: skip
    clock.stuck = clock.timed(rank(1, sleeping()))
    waiting = [clock.timed(rank(number, collective())) for number in (0, 2)]
    assert clock.run(70, clock.stuck, *waiting)[1] == [("straggler", [1])]
    return clock


def released(clock, number):
    """It has got through its wait, and is at the same line again."""
    return clock.timed(rank(number, structs.replace(collective(), arrived_sec=30.0), returned={1: 0.0}))


def ended(clock, **how):
    return clock.timed(rank(0, thread("loss.backward()"), ending_sec=0.1, **how))


@pytest.mark.parametrize("period", [10.0, 600.0])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_rank_that_never_moved_has_not_recovered_and_is_the_cause(period, ending):
    clock = stalled(period)
    others = clock.stuck, released(clock, 2)
    assert clock.run(73, released(clock, 0), *others)[1] == [("straggler", [1])]
    assert clock.run(76, ended(clock, **ENDINGS[ending]), *others) == BLAMED
    assert clock.world.report.findings[0].waiting == [0, 2]
    assert "FAILED: rank 1 is stuck" in clock.records[-1][1]
    assert not any("cleared" in text or "FAILED: rank 0" in text for _, text in clock.records)


def test_so_it_is_when_the_hosts_own_timeout_ends_the_job():
    clock = stalled()
    clock.world.host_says_failed(
        Finding("failed", [], [], "the host reports TimeoutError", [], ""), clock.now
    )
    assert clock.run(72, clock.stuck) == BLAMED


def test_an_error_after_a_real_recovery_is_the_ranks_own():
    clock = stalled()
    recovered = clock.timed(rank(1, thread("load()"), progress=did("read")))
    assert clock.run(73, recovered, ended(clock, **ENDINGS["any error"])) == ("failed", [("failed", [0])])


def test_a_culprit_that_has_moved_and_then_pauses_does_not_get_its_stall_back():
    clock = stalled()

    def paused():
        return rank(
            1, sleeping(), period=0.0, paused=True, quiet_sec=clock.now - 69, looked_sec=clock.now - 69
        )

    while clock.now < 85:
        assert clock.run(clock.now + 0.5, paused, released(clock, 0), released(clock, 2))[0] == "progressing"


def test_a_waiting_rank_that_runs_out_of_memory_has_not_timed_out():
    clock = stalled()
    killed = ended(clock, liveness="dead", exit=Exit(signal="SIGKILL", oom=True))
    assert clock.run(73, clock.stuck, killed) == ("failed", [("died", [0])])


def test_a_stall_clears_if_the_others_keep_going_without_the_culprit():
    clock = stalled()
    assert clock.run(85, clock.stuck, released(clock, 0), released(clock, 2))[0] == "progressing"


@pytest.mark.parametrize("ending", ["abort's error", "watchdog"])
def test_a_timeout_that_comes_before_any_verdict_names_the_absent_rank_too(ending):
    first = rank(0, collective(), ending_sec=0.1, period=600.0, **ENDINGS[ending])
    snapshots = [first, rank(1, sleeping(), period=600.0), rank(2, collective(), period=600.0)]
    assert causes(snapshots) == BLAMED[1]


def test_an_abort_is_the_ranks_own_if_the_wait_may_have_ended_since_the_last_sample():
    first = rank(0, collective(), ending_sec=0.1, period=600.0, **ENDINGS["watchdog"])
    assert causes([first, rank(1, sleeping(), period=600.0, sample_age=5.0)]) == [("died", [0])]


@pytest.mark.parametrize(
    ("own_wait", "others"),
    [(collective(), collective()), (thread("child.wait()", blocked="child"), sleeping())],
)
def test_an_error_is_the_ranks_own_if_it_was_not_seen_to_wait_for_a_culprit(own_wait, others):
    clock = Clocked(2)
    assert clock.run(30, lambda: rank(0, own_wait), lambda: rank(1, others))[0] == "stalled"
    raised = clock.run(
        33, lambda: rank(0, own_wait, ending_sec=0.1, **ENDINGS["any error"]), lambda: rank(1, others)
    )
    assert raised == ("failed", [("failed", [0])])


def test_the_last_snapshots_of_a_real_nccl_timeout():
    """Recorded on an H100 with torch 2.11. Rank 1's loader was made to wait for ever."""
    assert causes(read(Path(__file__).with_name("timeout-on-a-gpu.json")).snapshots) == BLAMED[1]


@pytest.mark.torch
@pytest.mark.parametrize("recovers", [False, True])
def test_real_ranks(jobs, recovers):
    """Rank 0 leaves its wait when it is told to, as an abort would have it, and then raises an error of its own."""
    wait = """
work = dist.barrier(async_op=True)
if dist.get_rank() == 0:
    threading.Thread(target=work.wait, daemon=True).start()
    threading.Thread(target=lambda: (open("fifo").read(), woken.append(True)), daemon=True).start()
    while not woken and not work.is_completed(): time.sleep(0.05)
    raise ValueError("the loss is nan")
time.sleep(600)
"""
    script = jobs.script("import threading" + GLOO_STRAGGLER.replace("dist.barrier()\n", wait))
    jobs.start("mkfifo", "fifo").finish()
    launcher = "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    job = run(jobs, *launcher, script, period=2)
    verdict(jobs, "straggler", [1], [0])
    release(job) if recovers else (jobs.folder / "fifo").write_text("")
    assert job.expect(r"FAILED: rank (\d)")[1] == ("0" if recovers else "1")
