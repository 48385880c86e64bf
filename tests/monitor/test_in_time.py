"""What the monitor says before the period has passed, when told to stop, and how briefly. On a fake clock."""

import itertools
import tracemalloc

import pytest
from msgspec import structs

from initwatch._model.evidence import Frame, Span
from initwatch._monitor.world import World
from initwatch._output.text import BRIEF_LINES
from tests.snapshots import collective, did, rank, sleeping, thread


class Clocked:
    """Two ranks, whose threads have stood still since the start."""

    def __init__(self, period=600.0, **options):
        self.records, self.now, self.period = [], 0.0, period
        self.world = World(2, period, self, None, self.now, **options)

    def say(self, text, fields):
        self.records.append((round(self.now), text))

    def run(self, until, first, second, step=5.0, **of_second):
        while self.now < until:
            self.now += step
            times = dict.fromkeys(("elapsed_sec", "quiet_sec", "looked_sec"), self.now) | {
                "period": self.period
            }
            self.world.take(rank(0, first, automatic=True, **times), self.now)
            self.world.take(rank(1, second, automatic=True, **{**times, **of_second}), self.now)
            self.world.tick(self.now)
        return self.world.report


def test_a_rank_that_is_waited_for_is_logged_once_at_60_s_and_the_state_waits_for_the_period():
    clock = Clocked()
    report = clock.run(595, collective(), sleeping())
    ((at, record),) = clock.records
    assert at == 60 and "STALLED (provisional): rank 1 is stuck" in record and "\n" in record
    assert (report.state, report.findings[0].provisional) == ("starting", True)
    assert clock.run(610, collective(), sleeping()).state == "stalled"
    assert len(clock.records) == 2 and "STALLED: rank 1" in clock.records[1][1]


def test_a_provisional_stall_that_clears_says_so_once():
    clock = Clocked()
    clock.run(100, collective(), sleeping())
    assert not clock.run(300, collective(), sleeping(), progress=did("read")).findings
    assert clock.records[1:] == [(105, "initwatch: the stall has cleared.")]


@pytest.mark.parametrize(
    ("first", "second", "fields"),
    [
        (collective(), thread("f.read()"), {"progress": did("read")}),
        (collective(), thread("fit()"), {"progress": did("cpu")}),
        (collective(), sleeping(), {"paused": True, "period": 0.0}),
        (collective(), sleeping(), {"period": 3600.0}),
        (sleeping(), sleeping(), {}),
    ],
    ids=["reads", "computes", "paused", "in a long phase", "not waited for"],
)
def test_a_healthy_job_stays_quiet(first, second, fields):
    clock = Clocked()
    clock.run(590, first, second, **fields)
    assert not clock.records


def test_when_told_to_stop_it_logs_and_keeps_a_stall_but_gives_a_working_job_one_line():
    for fields, cause, is_long in (({}, "straggler", True), ({"progress": did("read")}, "slow", False)):
        clock = Clocked(ready_by="host", is_hooked=True)
        clock.run(10, collective(), sleeping(), **fields)
        for _ in range(2):
            clock.world.tell_of_stop(clock.now)
        report = clock.run(20, thread("shutdown()"), thread("shutdown()"))
        ((_, record),) = clock.records
        assert "told to stop" in record and ("\n" in record) == is_long
        assert (report.state, report.findings[0].cause, report.findings[0].culprits) == (
            "starting",
            cause,
            [1],
        )


def test_under_run_repeats_thin_out_up_to_an_hour():
    clock = Clocked(10.0, is_hooked=True)
    clock.run(700, collective(), sleeping())
    clock.run(13_000, collective(), sleeping(), step=50.0)
    gaps = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(clock.records)]
    assert gaps[:4] == [10, 20, 40, 80] and gaps[-2:] == [3600, 3600]


def test_under_run_a_slow_job_is_one_line_and_an_endless_loop_has_its_stack():
    clock = Clocked(10.0, is_hooked=True, ready_by="host")
    clock.run(50, collective(), thread("f.read()"), progress=did("read"))
    assert clock.records and not any("\n" in text for _, text in clock.records)
    clock.run(100, collective(), thread("fit()"), progress=did("cpu"))
    (record,) = [text for _, text in clock.records if "\n" in text]
    assert "rank 1, thread" in record and "culprit" not in record


def test_a_deep_stack_and_many_threads_fit_a_brief_record_with_the_jobs_own_frames():
    library = [Frame(f"/v/site-packages/trainer/loop{number}.py", 5, "run") for number in range(40)]
    frames = (
        Frame("/job/train.py", 3, "<module>"),
        *library[:20],
        Frame("/job/hooks.py", 9, "on_step"),
        *library[20:],
    )
    stuck = structs.replace(sleeping(), frames=frames)
    others = [sleeping(tid=tid, line=tid % 7, name=f"t{tid}", daemon=True) for tid in range(2, 500)]
    clock = Clocked(10.0, is_hooked=True)
    for now in (11.0, 70.0):
        clock.world.take(rank(0, collective()), now)
        clock.world.take(rank(1, stuck, *others), now)
        clock.world.tick(now)
    ((_, record),) = clock.records
    assert (
        len(record.splitlines()) <= BRIEF_LINES
        and "stuck at hooks.py:9 > loop39.py:5" in record.splitlines()[0]
    )
    assert "line 9, in on_step" in record and "train.py" in record and "more with this stack" in record


def test_a_server_idles_for_days_in_silence_and_constant_memory_and_that_time_is_no_stall():
    clock, leader, follower = (
        Clocked(ready_by="host", keep_watching=True),
        thread("requests.get()", blocked="pipe_read"),
        collective("broadcast"),
    )
    clock.run(5, follower, leader)
    clock.world.host_says_ready(clock.now)
    sizes = []
    tracemalloc.start()
    try:
        for day in (1, 2, 3):
            report = clock.run(day * 86400, follower, leader, step=600.0, spans=(Span("step", day, day + 1),))
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert (report.state, clock.records) == ("ready", []) and sizes[2] - sizes[1] < 20_000
    asked = clock.now
    assert clock.run(asked + 590, collective("all_reduce"), sleeping()).state == "ready"
    report = clock.run(asked + 610, collective("all_reduce"), sleeping())
    assert (report.state, report.stage, report.findings[0].culprits) == ("stalled", "running", [1])
    assert [at - asked for at, _ in clock.records] == [60, 605]
