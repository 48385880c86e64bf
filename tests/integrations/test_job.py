"""Which rank belongs to which world, on a fake clock."""

import gc
import itertools
import json

import pytest
from msgspec import structs

from initwatch._base.origin import Origin
from initwatch._base.safe_log import SafeLog
from initwatch._cli.printing import gravest_first
from initwatch._model.evidence import Exit, Snapshot
from initwatch._monitor.job import MOST_WORLDS, Job
from initwatch._monitor.transport.messages import Processes
from tests.snapshots import sleeping


def first_snapshot(rank, size, pid, origin, host="a"):
    return Snapshot(
        rank,
        host=host,
        pid=pid,
        session=str(pid),
        world_size=size,
        world=str(origin),
        automatic=True,
        period=600.0,
    )


class Bench:
    """Does what the poller does."""

    def __init__(self, folder=None, size=None, ready_by="ranks"):
        self.now, self.records, self._pids = 100.0, [], itertools.count(1000)
        self.log = SafeLog(self)
        self.job = Job(size, 600.0, self.log, report_dir=folder, ready_by=ready_by, clock=lambda: self.now)

    def warning(self, text):
        self.records.append(text)

    def tell(self, seen, **news):
        seen = structs.replace(seen, **news)
        if (world := self.job.find(seen, self.now)) is not None:
            world.take(seen, self.now)
        self.wait(0.001)
        return world

    def wait(self, seconds):
        for _ in range(3):
            self.now += seconds / 3
            for world in self.job.all():
                world.tick(self.now)

    def arm(self, rank, size=2, host="a", **origin):
        pid = next(self._pids)
        seen = first_snapshot(rank, size, pid, Origin(**origin), host)
        self.tell(seen)
        return seen

    def end(self, *ranks, **how):
        for seen in ranks:
            self.tell(seen, liveness="dead", exit=Exit(**how or {"status": 0}), ending_sec=0.0)

    def worlds(self):
        """The pids of each current world, second claims last."""
        return sorted([seen.pid for seen in report.snapshots] for report in self.job.reports())

    def states(self):
        self.wait(1.0)
        return [report.state for report in self.job.reports()]


def pids(*worlds):
    return sorted([seen.pid if seen else 0 for seen in world] for world in worlds)


def test_engines_are_told_apart_in_whatever_order_their_ranks_arrive():
    for order in itertools.permutations(itertools.product("abc", range(2))):
        bench = Bench()
        ranks = {(port, rank): bench.arm(rank, rendezvous=port) for port, rank in order}
        assert bench.worlds() == pids(*([ranks[port, 0], ranks[port, 1]] for port in "abc")), order


def test_a_rank_with_another_port_stays_in_the_world_but_an_engine_of_another_size_does_not():
    bench = Bench()
    first, other, odd = (
        bench.arm(0, rendezvous="a"),
        bench.arm(1, 3, rendezvous="b"),
        bench.arm(1, rendezvous="c"),
    )
    assert bench.worlds() == pids([first, odd], [None, other, None])


def test_a_second_claim_is_a_fault_until_the_claims_make_a_whole_world():
    bench = Bench()
    first, twin = [bench.arm(0), bench.arm(1)], bench.arm(1)
    assert bench.worlds() == pids([*first, twin])
    last = bench.arm(0)
    assert bench.worlds() == pids(first, [last, twin])


@pytest.mark.parametrize("incomplete_too", [False, True])
def test_a_sealed_world_takes_no_more_ranks(incomplete_too):
    bench = Bench()
    first = [bench.arm(0), None if incomplete_too else bench.arm(1)]
    bench.job.seal(incomplete_too=incomplete_too)
    second = bench.arm(1, 3)
    bench.job.seal(incomplete_too=False)
    third = bench.arm(0, 3)
    assert bench.worlds() == pids(first, [third, second, None])


def test_an_answer_numbers_the_worlds_as_the_log_does():
    bench = Bench()
    bench.arm(0, rendezvous="a")
    bench.end(bench.arm(0, rendezvous="b"), status=1)
    bench.wait(1.0)
    first, second = gravest_first(bench.job.reports())
    bench.log.flush(60)
    assert "[world 2]" in bench.records[0]
    assert first.notes[0] == "this is world 2"
    assert first.notes[1].startswith("there are 2 worlds: 1 failed, 1 ")
    assert second.notes == ["this is world 1"]


@pytest.mark.parametrize("news_is_late", [False, True])
def test_a_tasks_next_program_takes_its_place(news_is_late):
    bench = Bench()
    prepare, other = bench.arm(0), bench.arm(1)
    bench.end(other if news_is_late else prepare)
    train = bench.arm(0)
    bench.end(prepare)
    assert (bench.worlds(), bench.states()) == (pids([train, other]), ["starting"])


def test_a_restart_replaces_the_attempt_and_its_late_ranks_are_turned_away():
    bench = Bench()
    bench.end(bench.arm(0), status=1)
    assert bench.states() == ["failed"]
    bench.end(bench.arm(1), signal="SIGTERM")
    fresh = bench.arm(0, attempt=1)
    bench.arm(1)
    assert bench.worlds() == pids([fresh, None])
    bench.end(fresh, signal="SIGKILL")
    assert bench.states() == ["failed"]
    bench.log.flush(5)
    assert [line.partition("\n")[0].rpartition("died: ")[2] for line in bench.records] == [
        "exited with status 1",
        "killed by SIGKILL [attempt 2]",
    ]


def test_hosts_that_count_restarts_differently_are_one_attempt():
    bench = Bench()
    bench.end(bench.arm(0, host="a"), bench.arm(1, host="b"), status=1)
    bench.wait(1.0)
    again = [bench.arm(1, host="b"), bench.arm(0, host="a", attempt=1)]
    assert bench.worlds() == pids(again[::-1])


@pytest.mark.parametrize("parent_is_heard_first", [True, False])
def test_a_launcher_is_dropped_for_its_workers(parent_is_heard_first):
    bench = Bench()
    launcher = first_snapshot(0, 4, 7, Origin("slurm"))
    if parent_is_heard_first:
        bench.tell(launcher)
    workers = [bench.arm(rank, parent=7) for rank in range(2)]
    world = bench.tell(launcher, elapsed_sec=5.0)
    assert world is None or world.over
    assert bench.worlds() == pids(workers)


def test_a_rank_that_starts_the_others_stays_a_rank():
    bench = Bench()
    leader = bench.arm(0)
    follower = bench.arm(1, parent=leader.pid)
    assert bench.worlds() == pids([leader, follower])


def test_replicas_of_one_rank_each_report_their_stall_and_complete_once():
    bench = Bench(ready_by="host")
    for rendezvous in "ab":
        bench.tell(
            bench.arm(0, 1, rendezvous=rendezvous), threads=(sleeping(),), quiet_sec=999, looked_sec=999
        )
    bench.wait(1.0)
    bench.job.host_says_ready()
    bench.log.flush(5)
    *stalls, completed = (record.splitlines()[0] for record in bench.records)
    assert [("STALLED" in line, line[-9:]) for line in stalls] == [(True, "[world 1]"), (True, "[world 2]")]
    assert "initialization completed" in completed and "world" not in completed


def test_no_rank_has_never_started_until_the_witness_has_searched_for_those_that_cannot_arm():
    def cause_after(seconds, searched_sec=None):
        bench.wait(seconds)
        if searched_sec is not None:
            bench.job.take_processes(Processes("w", (), searched_sec=searched_sec), bench.now)
        bench.wait(0.9)
        return bench.job.all()[0].report.findings[0].cause

    bench = Bench(size=2)
    bench.job.expect_a_witness()
    assert cause_after(601) == "slow"
    assert cause_after(1, searched_sec=5) == "slow"
    assert cause_after(1, searched_sec=0) == "never_started"
    bench = Bench(size=2)
    bench.job.expect_a_witness()
    assert cause_after(615) == "never_started"  # The witness has never come.


def test_a_given_size_holds_for_the_job_but_not_for_a_lone_proxy():
    bench = Bench(size=3)
    proxy, worker = bench.arm(0, 1, family="mpi"), bench.arm(0, None, family="mpi spawn")
    assert bench.worlds() == pids([proxy], [worker, None, None])


@pytest.mark.parametrize(("status", "culprits"), [(9, [0]), (137, [0]), (3, []), (0, [])])
def test_of_ranks_killed_together_the_first_is_blamed_only_if_the_launcher_tells_of_a_kill(status, culprits):
    bench = Bench(ready_by="command")
    bench.end(bench.arm(0), bench.arm(1), signal="SIGKILL")
    bench.wait(2.0)
    bench.job.note_status(Exit(status=status))
    bench.job.command_ended(Exit(status=status))
    bench.log.flush(5)
    assert [each.culprits for each in bench.job.reports()[0].findings] == [culprits]
    assert len(bench.records) == 1


def test_a_command_that_ends_well_does_not_make_ready_a_rank_that_was_never_heard_to_end():
    bench = Bench(ready_by="command")
    bench.end(bench.arm(0))
    bench.job.command_ended(Exit(status=0))
    (report,) = bench.job.reports()
    assert report.state == "starting" and "not every rank was heard to end" in report.notes[0]


def test_deaths_that_were_asked_for_are_no_news():
    bench = Bench()
    ranks = [bench.arm(0), bench.arm(1)]
    bench.job.expect_endings()
    bench.end(*ranks, signal="SIGINT")
    assert (bench.states(), bench.job.is_watching, bench.records) == (["starting"], False, [])


@pytest.mark.parametrize(
    ("family", "signal", "records"), [("", "SIGTERM", 0), ("", "SIGKILL", 1), ("torchrun", "SIGTERM", 1)]
)
def test_a_program_that_terminates_its_workers_when_done_logs_nothing(family, signal, records):
    bench = Bench()
    worker = structs.replace(bench.arm(0, 1, family=family), passed=("init_process_group",))
    bench.end(worker, signal=signal)
    bench.wait(1.0)
    bench.log.flush(5)
    assert len(bench.records) == records


def test_the_folder_shows_the_gravest_world_with_its_own_history(tmp_path):
    bench = Bench(str(tmp_path))
    good, bad = ([bench.arm(rank, rendezvous=port) for rank in range(2)] for port in "ab")
    bench.end(bad[1], signal="SIGSEGV")
    bench.end(*good)
    assert bench.states() == ["failed", "ready"]
    bench.job.close()
    states = [
        json.loads((tmp_path / each / "report.json").read_text())["state"]
        for each in ("", "worlds/1", "worlds/2")
    ]
    assert states == ["failed", "ready", "failed"]
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    last_start = max(at for at, event in enumerate(events) if event["event"] == "start")
    assert [event["pid"] for event in events[last_start:] if event["event"] == "armed"] == pids(bad)[0]


def test_a_job_that_restarts_for_ever_keeps_a_bounded_number_of_things(tmp_path):
    bench = Bench(str(tmp_path))

    def snapshots_after(attempts):
        for attempt in attempts:
            bench.end(bench.arm(0, attempt=attempt), bench.arm(1, attempt=attempt), status=1)
            bench.wait(1.0)
        bench.job.close()
        gc.collect()
        return sum(
            isinstance(each, Snapshot) or type(each).__name__ == "Attempt" for each in gc.get_objects()
        )

    assert snapshots_after(range(40)) + 10 >= snapshots_after(range(40, 300))
    assert len(list((tmp_path / "worlds").iterdir())) == 256


def test_too_many_worlds_at_once_cost_one_line():
    bench = Bench()
    seen = [first_snapshot(0, 2, pid, Origin(f"family {pid}")) for pid in range(MOST_WORLDS + 5)]
    assert sum(bench.job.find(each, bench.now) is None for each in seen) == 5
    bench.log.flush(5)
    assert len(bench.records) == 1
