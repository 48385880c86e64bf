import json
import pickle
import sys

import pytest

from initwatch._cli.main import main
from tests.jobs import BIN
from tests.logs import logs


def explain(capsys, *arguments, status=0):
    assert main(["explain", *map(str, arguments)]) == status
    shown = capsys.readouterr()
    return shown.err if status else shown.out


def verdict(capsys, *paths):
    report = json.loads(explain(capsys, *paths, "--json"))
    return [(each["cause"], each["culprits"], each["waiting"]) for each in report["findings"]]


def saved(tmp_path, text):
    (tmp_path / "job.log").write_text(text)
    return tmp_path / "job.log"


def test_the_first_line_is_the_answer_and_equal_stacks_are_merged(tmp_path, capsys):
    lines = explain(
        capsys, saved(tmp_path, logs.interleaved(logs.py_spy, "[{r}] ", logs.ONE_LATE))
    ).splitlines()
    assert lines[0] == "initwatch: STALLED: rank 2 is at engine.py:52, while ranks 0-1,3 wait in barrier"
    titles = [line.strip().partition(", thread")[0] for line in lines if "most recent call" in line]
    assert titles == ["rank 2", "ranks 0-1,3"]


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_standard_input_is_read(jobs, arguments):
    job = jobs.start(BIN / "initwatch", "explain", "--json", *arguments)
    job.tell(logs.in_turn(logs.faulthandler, logs.ONE_LATE, "{r}: "))
    job.popen.stdin.close()
    assert json.loads(job.finish())["findings"][0]["culprits"] == [2]


def test_a_folder_of_logs_is_read(tmp_path, capsys):
    for rank, stack in logs.ONE_LATE.items():
        (tmp_path / f"rank{rank}.err").write_text(logs.in_turn(logs.faulthandler, {rank: stack}))
    assert verdict(capsys, tmp_path) == logs.RANK_2_IS_LATE


@pytest.mark.parametrize("content", ["", "all is well\n", "Traceback (most recent call last):\nValueError\n"])
def test_a_log_with_no_dump_is_refused_in_one_line(tmp_path, capsys, content):
    said = explain(capsys, saved(tmp_path, content), status=2)
    assert "no stack dump" in said and "job.log" in said and said.count("\n") == 1


def test_a_pickle_among_a_folders_logs_is_passed_over(tmp_path, capsys):
    saved(tmp_path, logs.in_turn(logs.py_spy, logs.ONE_LATE))
    (tmp_path / "optimizer.pkl").write_bytes(pickle.dumps(tmp_path))
    assert verdict(capsys, tmp_path) == logs.RANK_2_IS_LATE
    assert "more than plain data" in explain(capsys, tmp_path / "optimizer.pkl", status=2)


def test_input_that_cannot_be_used_is_named(tmp_path, capsys):
    assert "nothing.log: No such file" in explain(capsys, tmp_path / "nothing.log", status=2)
    assert "no report.json" in explain(capsys, tmp_path, status=2)
    (tmp_path / "a.gz").write_bytes(b"\x1f\x8b" + b"\xff" * 40)
    assert "a.gz: its compressed data is damaged" in explain(capsys, tmp_path / "a.gz", status=2)


def test_no_output_costs_a_log(tmp_path, capsys):
    text = logs.in_turn(logs.py_spy, logs.ONE_LATE)
    log, other = saved(tmp_path, text), tmp_path / "dump"
    other.write_text(text)
    assert "will not overwrite" in explain(capsys, "--html", log, other, status=2)
    assert "will not overwrite" in explain(capsys, other, "--trace", other, status=2)
    assert "no such folder" in explain(capsys, log, "--html", tmp_path / "no" / "page.html", status=2)
    assert "the same file" in explain(
        capsys, log, "--html", tmp_path / "a", "--trace", tmp_path / "a", status=2
    )
    assert log.read_text() == other.read_text() == text


LATE_FOR_A_BARRIER = """
    import faulthandler, os, threading, time
    import torch.distributed as dist

    def load():
        time.sleep(600)

    def dump():  # With the GIL held: faulthandler's own timer can crash the process.
        while not time.sleep(0.2):
            faulthandler.dump_traceback()

    dist.init_process_group("gloo")
    threading.Thread(target=dump, daemon=True).start()
    print("pid", os.getpid(), "is rank", dist.get_rank())
    if dist.get_rank() == 1:
        load()
    dist.barrier()
"""


@pytest.mark.torch
def test_real_faulthandler_and_py_spy_dumps_under_torchrun(jobs, tmp_path, capsys):
    script = jobs.script(LATE_FOR_A_BARRIER)
    job = jobs.start(
        BIN / "torchrun",
        "--nproc-per-node=2",
        "--tee=3",
        f"--log-dir={tmp_path}/logs",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        script,
    )
    job.expect(r"(?s)in barrier.*in barrier.*<module>")
    job.expect(r"(?s)in load.*in load.*<module>")
    assert verdict(capsys, saved(tmp_path, job.output)) == [("straggler", [1], [0])]
    assert verdict(capsys, tmp_path / "logs") == [("straggler", [1], [0])]
    if sys.platform == "linux":
        dump = jobs.start(
            BIN / "py-spy", "dump", "--nonblocking", "--subprocesses", "--pid", job.pid
        ).finish()
        report = json.loads(explain(capsys, saved(tmp_path, dump), "--json"))
        assert report["findings"][0]["culprits"], dump
        [culprit] = report["findings"][0]["culprits"]
        assert report["ranks"][culprit]["pid"] == int(job.expect(r"pid (\d+) is rank 1")[1])
        assert report["world_size"] == 2


@pytest.mark.mpi
def test_real_dumps_torn_by_mpiexec(jobs, tmp_path, capsys):
    script = jobs.script("""
        import faulthandler
        from mpi4py import MPI

        def barrier():
            MPI.COMM_WORLD.Barrier(); faulthandler.dump_traceback()

        def load():
            MPI.COMM_WORLD.Barrier(); faulthandler.dump_traceback()

        load() if MPI.COMM_WORLD.rank == 2 else barrier()
    """)
    output = jobs.start(BIN / "mpiexec", "-l", "-n", 4, sys.executable, script).finish()
    assert verdict(capsys, saved(tmp_path, output)) == logs.RANK_2_IS_LATE


def test_a_real_pytest_timeout_dump(jobs, tmp_path, capsys):
    (tmp_path / "test_hang.py").write_text(
        "import threading, pytest\n"
        "@pytest.mark.timeout(1, method='thread', func_only=True)\n"
        "def test_hang():\n"
        "    threading.Event().wait()\n"
    )
    output = jobs.start(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "test_hang.py").finish(1)
    shown = explain(capsys, saved(tmp_path, output))
    assert "no culprit can be named" in shown and 'test_hang.py", line 4, in test_hang' in shown


def test_the_records_of_real_ranks(jobs, tmp_path, capsys):
    source = """
        import os, time, initwatch

        def barrier():
            time.sleep(600)

        initwatch.arm(stall_warn_sec=0.3)
        with initwatch.phase("warmup"):
            if os.environ["RANK"] == "1":
                time.sleep(600)
            barrier()
    """
    ranks = jobs.ranks(source, 2)
    ranks[0].expect("line 5, in barrier$")
    ranks[1].expect("line 10, in <module>$")
    report = json.loads(explain(capsys, saved(tmp_path, "".join(each.output for each in ranks)), "--json"))
    assert [(each["cause"], each["culprits"]) for each in report["findings"]] == [("straggler", [1])]
    assert [(each["pid"], each["phase"]) for each in report["ranks"]] == [
        (each.pid, ["warmup"]) for each in ranks
    ]
