"""Which processes are ranks, and what may be said of those out of sight. No process runs here."""

import pytest

from initwatch._model.evidence import Exit, Frame, Snapshot, Thread
from initwatch._witness.attach.conclusion import Scene, conclude
from initwatch._witness.roles import Candidate, worlds


def ranks_by_pid(*processes):
    return [{member.process.pid: member.rank for member in world} for world in worlds(processes)]


def test_torchrun_under_srun_is_no_rank():
    agent = Candidate(10, (1,), launched=(0, 2))
    workers = [Candidate(11 + rank, (10, 1), launched=(rank, 4)) for rank in range(2)]
    assert ranks_by_pid(agent, *workers) == [{11: 0, 12: 1}]


def test_under_a_wrapper_script_the_straggler_lies_as_deep_as_those_that_wait():
    wrappers = [Candidate(10 + rank, (1,), launched=(rank, 2), waits_for_child=True) for rank in range(2)]
    inner = [Candidate(20 + r, (10 + r, 1), launched=(r, 2), waits_for_peers=r == 0) for r in range(2)]
    assert ranks_by_pid(*wrappers, *inner) == [{20: 0, 21: 1}]


@pytest.mark.parametrize("task", [(0, 1), (1, 2)])
def test_a_slurm_task_that_spawns_workers_is_their_launcher(task):
    workers = [
        Candidate(11 + rank, (10, 1), launched=task, claimed=(rank, 2), waits_for_peers=rank == 0)
        for rank in range(2)
    ]
    assert ranks_by_pid(Candidate(10, (1,), launched=task), *workers) == [{11: 0, 12: 1}]


def test_the_proxy_of_an_mpi_pool_is_no_second_rank_0():
    workers = [Candidate(11 + rank, (2, 1), launched=(rank, 2)) for rank in range(2)]
    assert ranks_by_pid(Candidate(10, (2, 1), launched=(0, 1)), *workers) == [{11: 0, 12: 1}]


def test_a_process_title_numbers_workers_that_show_no_other_rank():
    workers = [
        Candidate(11 + at, (10,), f"VLLM::Worker_TP{rank}", waits_for_peers=rank != 1)
        for at, rank in enumerate((2, 0, 1))
    ]
    others = [Candidate(10, (), "vllm serve", named=True), Candidate(19, (10,), "VLLM::Detokenizer")]
    assert ranks_by_pid(*others, *workers) == [{11: 2, 12: 0, 13: 1}]


def test_workers_with_no_sign_of_a_rank_are_numbered_as_started_and_marked():
    workers = [Candidate(pid, (10,), "python x.py") for pid in (12, 11)]
    (world,) = worlds([Candidate(10, named=True), *workers])
    assert [(each.process.pid, each.rank, each.guessed) for each in world] == [(12, 0, True), (11, 1, True)]


def test_a_workers_forked_helper_is_no_rank():
    workers = [Candidate(11 + rank, (10,), claimed=(rank, 2)) for rank in range(2)]
    assert ranks_by_pid(Candidate(10), *workers, Candidate(20, (11, 10), claimed=(0, 2))) == [{11: 0, 12: 1}]


def test_two_whole_worlds_are_told_apart_but_a_rank_claimed_twice_is_not():
    def engine(port, first):
        return [Candidate(first + rank, (1,), launched=(rank, 2), rendezvous=port) for rank in range(2)]

    assert ranks_by_pid(*engine("1", 10), *engine("2", 20)) == [{10: 0, 11: 1}, {20: 0, 21: 1}]
    assert ranks_by_pid(*engine("1", 10), engine("1", 20)[1]) == [{10: 0, 11: 1, 21: 1}]


def seen(rank, code="comm.Barrier()", size=8, blocked="", **fields):
    thread = Thread("MainThread", (Frame("x.py", 3, "main", code),), lead=True, blocked=blocked)
    times = {"period": 3.0, "elapsed_sec": 4.0, "quiet_sec": 4.0, "looked_sec": 4.0}
    return Snapshot(rank, "node1", 100 + rank, world_size=size, threads=(thread,), **times, **fields)


def causes(report):
    return [(each.cause, each.culprits) for each in report.findings]


@pytest.mark.parametrize(
    "scene",
    [
        Scene([seen(rank) for rank in range(4, 8)], local_size=4),
        Scene([seen(rank) for rank in range(0, 8, 2)], local_size=4),
        Scene([seen(0, peers=("10.0.0.2:29500",), endpoints=("10.0.0.1:4000",))]),
        Scene([seen(0, "loop.run()")], local_size=1),
        Scene([seen(0)], refused=[7]),
    ],
)
def test_ranks_out_of_sight_are_never_blamed(scene):
    report = conclude(scene)
    assert causes(report) == [("unknown", [])]
    assert "not looked at" in report.findings[0].summary
    assert "no rank is missing" not in " ".join(report.findings[0].evidence)
    assert [each.rank for each in report.snapshots] == list(range(8))


def test_a_straggler_on_this_host_is_named_although_other_hosts_are_unseen():
    scene = Scene([seen(4), seen(5, "time.sleep(9)", blocked="sleep"), seen(6), seen(7)], local_size=4)
    assert causes(conclude(scene)) == [("straggler", [5])]


def test_a_gap_in_this_hosts_share_of_the_ranks_is_named():
    assert causes(conclude(Scene([seen(4), seen(5), seen(7)], local_size=4))) == [("never_started", [6])]


def test_a_job_that_ends_cleanly_while_watched_has_no_culprit():
    gone = {"liveness": "dead", "exit": Exit(status=0), "ending_sec": 1.0}
    report = conclude(Scene([seen(rank, size=2, **gone) for rank in range(2)]))
    assert (report.state, report.findings) == ("ready", [])
