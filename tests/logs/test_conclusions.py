"""Frames say what is awaited; only evidence says why."""

import pytest

from tests.logs import logs
from tests.logs.logs import BARRIER, BOOT, DOWNLOADING, FORMATS, LIB, LOADING, MAIN, TORCH, collective

EXTENSION = f"{TORCH}/utils/cpp_extension.py"
BATON = [
    *MAIN,
    (EXTENSION, 2200, "_jit_compile", "baton.wait()"),
    (f"{TORCH}/utils/file_baton.py", 50, "wait", "time.sleep(1)"),
]
BUILDING = [
    *MAIN,
    (EXTENSION, 2180, "_jit_compile", "build()"),
    (f"{LIB}/subprocess.py", 1201, "communicate", "read()"),
]
FORMING = collective("init_process_group")
NATIVE = [*MAIN, ("/app/engine.py", 70, "start", "library.call()")]

SHARED = [*MAIN, ("/app/engine.py", 88, "start", "time.sleep(600) if late else wait()")]

CASES = {
    "all in one collective": ([BARRIER] * 3, [("unknown", [], [0, 1, 2])]),
    "all forming the group": ([FORMING] * 2, [("unknown", [], [0, 1])]),
    "one is late for the group": ([FORMING, LOADING], [("straggler", [1], [0])]),
    "most are in a call that is not known": ([NATIVE, BARRIER, NATIVE], [("unknown", [], [1])]),
    "most are seen not to wait for ranks": (
        [DOWNLOADING, BARRIER, DOWNLOADING],
        [("straggler", [0, 2], [1])],
    ),
    "different collectives": ([BARRIER, collective("all_reduce"), BARRIER], [("diverged", [1], [0, 2])]),
    "a tie": ([BARRIER, collective("all_reduce")], [("diverged", [], [0, 1])]),
    "a send and its receive": ([collective("send"), collective("recv")], [("unknown", [], [0, 1])]),
    "a lock is not called stale": ([BARRIER, BATON], [("lock_held", [1], [0])]),
    "those who wait for a builder": ([BATON, BUILDING, BARRIER], [("straggler", [1], [0, 2])]),
    "a download is no network fault": ([BARRIER, DOWNLOADING], [("straggler", [1], [0])]),
    "nobody is seen to wait": ([NATIVE, NATIVE, LOADING], [("unknown", [], [])]),
    "one rank alone": ([LOADING], [("unknown", [], [])]),
    "a sleep on the line that the others call from": (
        [[*SHARED, BARRIER[-1]], SHARED],
        [("straggler", [1], [0])],
    ),
    "two are late": ([BARRIER, LOADING, DOWNLOADING], [("straggler", [1], [0]), ("straggler", [2], [0])]),
}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_only_what_frames_support_is_concluded(form, case):
    stacks, expected = CASES[case]
    log = logs.in_turn(form, dict(enumerate(stacks)), "{r}: ")
    assert logs.verdict(log) == expected
    for each in logs.findings(log):
        assert (
            "ruled out" not in str(each) and "no progress" not in str(each) and "delete" not in each.next_step
        )


def test_most_ranks_are_blamed_only_where_the_source_shows_that_they_sleep():
    stacks = dict(enumerate([LOADING, BARRIER, LOADING]))
    assert logs.verdict(logs.in_turn(logs.tensorrt_llm, stacks)) == [("straggler", [0, 2], [1])]
    assert logs.verdict(logs.in_turn(logs.py_spy, stacks, "{r}: ")) == [("unknown", [], [1])]


def test_source_lines_show_a_cycle_of_receives():
    stacks = {
        rank: [*MAIN, ("/app/ring.py", 5 + rank, "pass_on", f"comm.recv(source={1 - rank})")]
        for rank in (0, 1)
    }
    assert logs.verdict(logs.in_turn(logs.tensorrt_llm, stacks)) == [("deadlock", [0, 1], [])]


@pytest.mark.parametrize("parts", [1, 3])
def test_py_spys_short_and_bare_paths_are_known(parts):
    def short(stack):
        return [("/".join(file.split("/")[-parts:]), *rest) for file, *rest in stack]

    stacks = {0: short(BARRIER), 1: short(BATON), 2: short(BARRIER)}
    assert logs.verdict(logs.in_turn(logs.py_spy, stacks)) == [("lock_held", [1], [0, 2])]


def test_a_rank_with_no_dump_is_named_but_not_blamed():
    log = logs.in_turn(logs.py_spy, {0: BARRIER, 1: BARRIER, 3: BARRIER}, "{r}: ")
    [found] = logs.findings(log)
    assert (found.cause, found.culprits) == ("unknown", []) and "no whole stack of rank 2" in found.summary
    assert [seen.liveness for seen in logs.read(log).snapshots] == ["alive", "alive", "unseen", "alive"]


@pytest.mark.parametrize("form", FORMATS)
def test_a_rank_may_wait_on_another_thread_than_its_main_one(form):
    log = "".join(f"0: {line}\n" for line in form(0, NATIVE, [*BOOT, *BARRIER[2:]]))
    assert logs.verdict(log + logs.in_turn(form, {1: LOADING, 2: BARRIER}, "{r}: ")) == [
        ("straggler", [1], [0, 2])
    ]
