"""The rules by which the peers benchmark scores text. No peer is needed, and no process is started."""

import dataclasses

import pytest

from benchmarks.peers import tables
from benchmarks.peers.scoring import ALARMS, CAUSE_WORDS, Trial, score
from benchmarks.peers.watching import TOOLS
from initwatch._model.report import CAUSES
from tests.corpus.hangs import ROWS

WAITING = 'Timeout (0:00:01.500000)!\n  File "job.py", line 9 in barrier\n'
GUILTY = 'Timeout (0:00:01.500000)!\n  File "job.py", line 4 in load_weights\n'


def a_trial(tool: str, job_log: str = "", *rank_logs: str, **changes: object) -> Trial:
    trial = Trial(tool, "row", "straggler", False, [2], "load_weights", job_log, list(rank_logs))
    return dataclasses.replace(trial, **changes)


def test_every_tool_and_every_cause_has_its_wording() -> None:
    assert set(ALARMS) == set(TOOLS)
    causes = {row.hang.cause for row in ROWS if row.seen_in_the_field} - {"unknown"}
    assert {cause for cause in causes if CAUSES[cause] != "progressing"} <= set(CAUSE_WORDS)


@pytest.mark.parametrize(
    ("tool", "wording"),
    [
        ("initwatch", "initwatch: STALLED: stuck\n  culprit  rank {} (vm, pid 31)"),
        ("nvrx-launcher", "[WARNING] [RankMonServer31@vm:{}] FT timeout elapsed."),
        ("nvrx-launcher", "failed (exitcode: -9) local_rank: {} (pid: 31)"),
        ("nvrx-inprocess", "Interruption.SOFT_TIMEOUT on ranks={{{}}}"),
        ("monitored_barrier", "[Rank 0]: Ranks {} failed to pass monitoredBarrier in 1500 ms"),
    ],
)
def test_only_the_culprit_and_nobody_else_is_a_right_answer(tool: str, wording: str) -> None:
    right, wrong = wording.format(2), wording.format(1)
    assert score(a_trial(tool, f"hello\n{right}")).rank_at_line == 2 + wording.count("\n")
    assert score(a_trial(tool, wrong)).rank_at_line is None
    assert score(a_trial(tool, f"{wrong}\n{right}")).rank_at_line is None


def test_ranges_of_ranks_are_read_whole() -> None:
    text = "STALLED: stuck\n  culprit  ranks 0,2-3 (vm)"
    assert score(a_trial("initwatch", text, culprits=[0, 2, 3])).rank_at_line
    assert not score(a_trial("initwatch", text, culprits=[0, 2])).rank_at_line


def test_one_right_kind_of_alarm_is_enough() -> None:
    text = "Interruption.EXCEPTION on ranks={0, 1, 3}, Interruption.TERMINATED on ranks={2}"
    got = score(a_trial("nvrx-inprocess", text, cause="died"))
    assert got.rank_at_line and got.cause


def test_dumps_from_all_ranks_single_out_nobody_but_show_the_line() -> None:
    got = score(a_trial("faulthandler", "", WAITING, WAITING, GUILTY, WAITING))
    assert (got.rank_at_line, got.guilty_line, got.findable, got.lines) == (None, True, True, 8)


def test_a_dump_from_the_culprit_alone_singles_it_out() -> None:
    assert score(a_trial("faulthandler", "", "", "", GUILTY, "")).rank_at_line == 1


def test_the_only_silent_rank_can_be_found() -> None:
    assert score(a_trial("faulthandler", "", WAITING, WAITING, "", WAITING)).findable
    assert not score(a_trial("faulthandler", "", WAITING, "", "", WAITING)).findable


def test_a_word_in_a_stack_names_no_cause() -> None:
    stack = '  File "straggler.py", line 4, in main\n    wait_for(straggler)\n'
    assert not score(a_trial("stack-thread", "", stack)).cause
    assert score(a_trial("stack-thread", "", stack + "a straggler\n")).cause


def test_slow_and_idle_threads_are_not_alarms() -> None:
    assert not score(a_trial("initwatch", "PROGRESSING: rank 2 is slow\n  culprit  rank 2")).alarm
    assert not score(a_trial("hanging_threads", "", 'Thread 7 "listener" hangs')).alarm
    assert score(a_trial("initwatch", "", "initwatch: rank 0. STALLED: stuck")).alarm


def test_a_job_is_ended_when_a_rank_is_gone_or_has_raised() -> None:
    raised = "Traceback (most recent call last):\nRuntimeError: timed out\n"
    assert score(a_trial("monitored_barrier", ended=True)).ended
    assert score(a_trial("monitored_barrier", "", raised)).ended
    assert not score(a_trial("monitored_barrier", "", f"Exception in thread poller:\n{raised}")).ended


def test_rows_that_did_not_run_are_neither_hits_nor_misses() -> None:
    trials = [
        a_trial("faulthandler", "", "", "", GUILTY, ""),
        a_trial("faulthandler", row="mpi", not_applicable="no MPI"),
        a_trial("faulthandler", row="oom", not_run="no cgroup"),
        a_trial("faulthandler", "", WAITING, row="jit", cause="slow", healthy=True),
    ]
    totals = tables.totals(trials)
    assert totals["Singles out the rank"] == "1/1"
    assert (totals["Healthy: calls it hung"], totals["Healthy: ends it"]) == ("1/1", "0/1")
    assert [tables.cell(trial) for trial in trials] == ["RG- 2", "n/a", "not run", "H- 2"]
    assert tables.omissions(trials) == [
        "faulthandler: not applicable, no MPI (mpi)",
        "faulthandler: not run, no cgroup (oom)",
    ]
