"""Stacks as people paste them: from a debugger, in JSON, under a caption, or behind a prefix that we do not know."""

import html
import json
import random

import pytest

from tests.logs import logs
from tests.logs.logs import BARRIER, FORMATS, LOADING, MAIN, ONE_LATE, RANK_2_IS_LATE, TORCH
from tests.logs.test_timeouts import CHATTER, WRAPPERS

PYTHON = [
    "_PyEval_EvalFrameDefault (tstate=0x1, frame=0x2) at Python/ceval.c:5020",
    "Py_RunMain () from /lib/libpython3.so",
]
BACKWARD = [*MAIN, (f"{TORCH}/autograd/graph.py", 829, "_engine_run_backward", "run_backward()")]


def gdb(*frames, thread=""):
    lines = [f"#{at:<2} 0x00007f0041c07b8b in {frame}\n" for at, frame in enumerate([*frames, *PYTHON])]
    return (f'Thread {thread} (Thread 0x7f3a (LWP 71{thread}) "python"):\n' if thread else "") + "".join(
        lines
    )


def in_mpi(call, spin="opal_progress"):
    return f"{spin} () from /lib/libopen-pal.so.40", f"PMPI_{call} () from /lib/libmpi.so.40"


SLEEP = "__GI___clock_nanosleep (clock_id=1, req=0x7ffc) at ../sysdeps/unix/clock_nanosleep.c:71"
GLOO_THREAD = "c10d::ProcessGroupGloo::runLoop(int) () from /lib/libtorch_cpu.so"
IN_NCCL = "?? () from /lib/libnccl.so.2", "ncclCommInitRank () from /lib/libnccl.so.2"
IN_GLOO = (
    "std::condition_variable::wait(std::unique_lock<std::mutex>&) () from /lib/libstdc++.so.6",
    ("c10d::Work::wait(std::chrono::duration<long, std::ratio<1l, 1000l> >) () from /lib/libtorch_cpu.so"),
)


@pytest.mark.parametrize(
    ("stacks", "expected"),
    [
        ([gdb(*in_mpi("Barrier")), gdb(SLEEP), gdb(*in_mpi("Barrier", "sched_yield"))], [1]),
        ([gdb(*IN_NCCL), gdb(*IN_NCCL), gdb(SLEEP)], [2]),
        ([gdb(GLOO_THREAD, thread=2) + gdb(*main, thread=1) for main in ([SLEEP], IN_GLOO, IN_GLOO)], [0]),
        ([*(gdb(*in_mpi("Allreduce", spin)) for spin in "abc"), gdb(*in_mpi("Barrier"))], [3]),
        ([gdb(*in_mpi("Barrier", spin)) for spin in "abc"], []),
        ([*[gdb(*in_mpi("Barrier"))] * 2, gdb(*in_mpi("Barrier")).partition("#1")[0]], []),
    ],
)
@pytest.mark.parametrize("heading", ["=== rank {} ===\n(gdb) bt\n", "Attaching to process 71{}\n", ""])
def test_gdb(stacks, expected, heading):
    parts = [heading.format(rank) + stack for rank, stack in enumerate(stacks)]
    names = [f"rank{rank}.txt" for rank in range(len(stacks))]
    assert (
        logs.culprits(CHATTER + "".join(parts)) if heading else logs.culprits(*parts, names=names)
    ) == expected


def test_gdbs_python_frames_come_innermost_first():
    def py_bt(rank, stack):
        lines = [
            f'  File "{file}", line {line}, in {name}\n    {code}'
            for file, line, name, code in reversed(stack)
        ]
        return ["Traceback (most recent call first):", *"\n".join(lines).split("\n")]

    assert logs.main_stacks(logs.in_turn(py_bt, ONE_LATE, "{r}: ")) == logs.bare(ONE_LATE)


@pytest.mark.parametrize(
    ("stacks", "expected"),
    [
        ([BACKWARD, BACKWARD, LOADING], [2]),
        ([BACKWARD, LOADING, LOADING], []),
        ([BACKWARD] * 3, []),
        (
            [
                BACKWARD,
                BACKWARD,
                [*MAIN, (f"{TORCH}/nn/utils/clip_grad.py", 9, "clip_grad_norm_", "")],
                LOADING,
            ],
            [3],
        ),
        ([BACKWARD, BACKWARD, BACKWARD, BARRIER], [3]),
        ([BACKWARD, BARRIER, BARRIER, LOADING], [3]),
    ],
)
def test_backward_is_a_wait_where_most_ranks_wait(stacks, expected):
    assert logs.culprits(logs.in_turn(logs.py_spy, dict(enumerate(stacks)))) == expected


@pytest.mark.parametrize("indent", [None, 2])
def test_py_spys_json(indent):
    def dump(rank, stack):
        frames = [
            {"name": name, "filename": file, "line": line, "locals": [{"name": "x", "repr": '"line": 3'}]}
            for file, line, name, _ in reversed(stack)
        ]
        threads = [{"pid": 500 + rank, "thread_id": 7, "thread_name": "MainThread", "frames": frames}]
        return json.dumps(threads, indent=indent) + "\n"

    assert logs.main_stacks(CHATTER + "".join(map(dump, ONE_LATE, ONE_LATE.values()))) == logs.bare(ONE_LATE)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "record",
    [
        lambda rank, text: {"rank": rank, "message": text},
        lambda rank, text: {"msg": text, "extra": {"global_rank": str(rank), "local_rank": 0}},
        lambda rank, text: {"log": text, "kubernetes": {"pod_name": f"worker-{rank}"}},
        lambda rank, text: {"log": json.dumps({"event": text, "pid": 500 + rank})},
    ],
)
def test_json_records_are_told_apart_by_their_fields(form, record):
    lines = (line.partition(" ") for line in logs.interleaved(form, "{r} ", ONE_LATE).splitlines())
    log = "".join(json.dumps(record(int(rank), text)) + "\n" for rank, _, text in lines)
    assert logs.main_stacks(log) == logs.bare(ONE_LATE)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "prefix",
    [
        "<w{r}> ",
        "gpu{r}@node ~ ",
        "1741683600.{s}1234 proc#{r} ",
        "{r}|",
        "(EngineCore_DP0 pid=9) (RayWorkerWrapper pid=8{r}) ",
    ],
)
def test_a_prefix_that_is_not_known_still_keeps_processes_apart(form, prefix):
    assert logs.main_stacks(logs.interleaved(form, prefix, ONE_LATE)) == logs.bare(ONE_LATE)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("form", [logs.faulthandler, logs.py_spy])
def test_with_no_prefix_at_all_mixed_lines_make_no_stack(form, seed):
    real = [*logs.bare(ONE_LATE).values()]
    found = logs.read(logs.interleaved(form, "", ONE_LATE, seed))
    stacks = [[(each.file, each.line, each.function) for each in seen.threads[0].frames] for seen in found.snapshots
              if seen.rank not in found.unobserved]  # fmt: skip
    assert [stack for stack in stacks if stack not in real] == []


def bare_frames(stack):
    return "".join(f"{name} ({file}:{line})\n" for file, line, name, _ in reversed(stack[1:]))


@pytest.mark.parametrize(
    ("late", "rest"),
    [
        ("TP2 is here:", "while TP0, TP1 and TP3 are all here:"),
        ("**Rank 2**", "### Ranks 0-1, 3"),
        ("rank2:", "ranks 3, 0 and 1:"),
        ("The odd one is worker 2, which sits here", "Unlike worker 2, the other three are in a barrier"),
        ("Rank 2, unlike rank 0, is stuck here:", "Ranks 0, 1 and 3 are waiting for rank 2 here:"),
        ("=== rank 2/4 (gpu01) ===", "rank 0, 1, 3 on worker7:"),
        ("> Rank 2 (we run TP 4):", "> TP0/TP1/TP3:"),
        ("Rank 2:", "All ranks except rank 2:"),
    ],
)
@pytest.mark.parametrize("is_late_first", [True, False])
def test_captions_typed_by_hand(late, rest, is_late_first):
    parts = [
        f"{caption}\n\n```\n{bare_frames(stack)}```\n"
        for caption, stack in ((late, LOADING), (rest, BARRIER))
    ]
    [(cause, culprits, waiting)] = logs.verdict(
        "It hangs.\n" + "".join(parts if is_late_first else parts[::-1])
    )
    assert (cause, culprits, waiting[:2]) == ("straggler", [2], [0, 1])


def test_ray_gives_the_same_pid_to_workers_on_two_hosts():
    prefixes = [
        "(Worker pid=7) ",
        "(Worker pid=8) ",
        "(Worker pid=7, ip=10.0.0.2) ",
        "(Worker pid=8, ip=10.0.0.2) ",
    ]
    lines = logs.interleaved(logs.faulthandler, "{r}", ONE_LATE).splitlines(keepends=True)
    log = "".join(prefixes[int(line[0])] + line[1:] for line in lines)
    [culprit] = [logs.read(log).snapshots[rank] for rank in logs.culprits(log)]
    assert (culprit.host, culprit.pid) == ("10.0.0.2", 7)


def test_the_one_worker_that_has_not_said_its_rank_has_the_one_that_is_left():
    said = "".join(
        f"(Worker pid=8{3 - rank}) rank {rank} in world size 4 is assigned as DP rank 0\n"
        for rank in (0, 2, 3)
    )
    assert logs.culprits(said + logs.in_turn(logs.faulthandler, ONE_LATE, "(Worker pid=8{r}) ")) == [1]


def test_a_stack_that_has_lost_its_innermost_line_is_not_blamed():
    wrapped = [*BARRIER[:-1], (f"{TORCH}/distributed/c10d_logger.py", 83, "wrapper", ""), BARRIER[-1]]
    assert logs.culprits(
        logs.in_turn(logs.faulthandler, {0: wrapped[:-1], 1: wrapped, 2: LOADING, 3: wrapped}, "{r}: ")
    ) == [2]


def test_a_logs_own_line_about_a_rank_is_no_caption():
    log = "starting rank 7 of 8\n" + logs.in_turn(logs.py_spy, ONE_LATE)
    assert logs.verdict(log) == RANK_2_IS_LATE


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("wrapper", ["grep -n", "grep -n over files", "cat -n", "a viewer", "html", "colon"])
def test_line_numbers_and_html_escapes_are_removed(form, wrapper):
    wrap = {
        "html": lambda at, line: html.escape(line) + "<br>",
        "colon": lambda at, line: f"{at + 1}: {line}",
        **WRAPPERS,
    }
    for log in (
        logs.interleaved(form, "[rank{r}]: ", ONE_LATE, random.Random(1).random()),
        logs.in_turn(form, ONE_LATE),
    ):
        pasted = "".join(f"{wrap[wrapper](*each)}\n" for each in enumerate(log.splitlines()))
        assert logs.main_stacks(pasted) == logs.bare(ONE_LATE)
