"""Under `run`, waits are followed through the processes that are not ranks."""

import json
import socket
import sys

import pytest

from tests.integrations.watched import PYTHON, report, run
from tests.jobs import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
RANK = {"RANK": 0, "WORLD_SIZE": 1}
ASK = """
import os, socket, sys
def ask():
    os.write(1, b"asking %d\\n" % os.getpid())
    socket.create_connection(("127.0.0.1", int(sys.argv[1]))).recv(1)
"""


@pytest.fixture
def port():
    """Of a server that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def stalled_on(jobs, pid):
    def reached():
        saved = report(jobs)
        found = saved["findings"] if saved["state"] == "stalled" else []
        return (
            len(found) == 1 and [each["pid"] for each in found[0].get("processes", [])] == [pid] and found[0]
        )

    return until(reached, lambda: f"a stall of pid {pid} in {report(jobs)}")


def test_a_parent_that_sticks_before_any_rank_is_named_through_its_shell(jobs, port):
    script = jobs.script(f"{ASK}\nask()")
    job = run(jobs, "sh", "-c", f"{PYTHON} {script} {port}; true")
    pid = int(job.expect(r"asking (\d+)")[1])
    finding = stalled_on(jobs, pid)
    assert (finding["cause"], finding["culprits"]) == ("network", [])
    assert finding["processes"] == [
        {"pid": pid, "host": socket.gethostname(), "role": f"python {script.name} {port}"}
    ]
    assert finding["processes"][0] in report(jobs)["processes"]
    job.expect(rf"STALLED: python \S+ {port} \(pid {pid}\) waits on a silent connection to 127.0.0.1:{port}")
    job.expect(r"line 5, in ask")
    for source in (jobs.folder / "report", jobs.folder / "report/report.json"):
        assert json.loads(jobs.start("initwatch", "explain", "--json", source).finish())["findings"] == [
            finding
        ]
    assert "line 5, in ask" in jobs.start("initwatch", "explain", jobs.folder / "report").finish()


@pytest.mark.parametrize(
    ("wait", "role"),
    [
        ("with multiprocessing.Pool(3) as pool: pool.apply(ask)", "pool worker"),
        ("(pipe := multiprocessing.Pipe(), Process(target=ask).start()); pipe[0].recv()", "python"),
        ("(queue := multiprocessing.Queue(), Process(target=ask).start()); queue.get(timeout=600)", "python"),
        ("(child := Process(target=ask)).start(); child.join()", "python"),
    ],
    ids=["pool", "unix socket", "pipe", "child"],
)
def test_a_ranks_helper_is_named_and_its_other_children_are_not(jobs, port, wait, role):
    bystander = "Process(target=time.sleep, args=(600,)).start()"
    source = f"{ASK}\nimport multiprocessing, time\nProcess = multiprocessing.get_context('fork').Process\n"
    source += f"multiprocessing.set_start_method('fork')\n{bystander}\n{wait}"
    job = run(jobs, PYTHON, jobs.script(source), port, env=RANK)
    finding = stalled_on(jobs, int(job.expect(r"asking (\d+)")[1]))
    assert (finding["cause"], finding["culprits"], finding["processes"][0]["rank"]) == ("network", [0], 0)
    job.expect(f"STALLED: rank 0's {role}.* waits on a silent connection")


def test_a_server_with_no_ranks_is_idle_and_nothing_is_logged(jobs):
    job = run(jobs, PYTHON, "-m", "http.server", "--bind", "127.0.0.1", "0")
    until(lambda: report(jobs).get("elapsed_sec", 0) > 3 and report(jobs)["findings"], "three periods")
    assert "IDLE: the job is idle" in jobs.start("initwatch", "status", jobs.folder / "report").finish()
    assert report(jobs)["state"] == "progressing" and "initwatch" not in job.output


@pytest.mark.torch
def test_a_worker_that_sticks_before_it_has_a_rank_gets_the_one_that_is_missing(jobs, port):
    source = f"""{ASK}
import torch.distributed as dist, torch.multiprocessing as mp
def work(number):
    if number == 1:
        ask()
    dist.init_process_group("gloo", "file://{jobs.folder}/store", rank=number, world_size=2)
mp.start_processes(work, nprocs=2, start_method="fork")
"""
    job = run(jobs, PYTHON, jobs.script(source), port)
    pid = int(job.expect(r"asking (\d+)")[1])
    job.expect(r"STALLED: rank 1 waits on a silent connection(.|\n)*in ask")
    until(lambda: [each["pid"] for each in report(jobs)["ranks"]][1:] == [pid], "its pid in the roster")


@pytest.mark.torch
def test_an_agent_that_finds_no_rendezvous_names_the_endpoint(jobs):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        port = nobody.getsockname()[1]
        options = (
            f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-conf is_host=0,read_timeout=600"
        )
        job = run(jobs, "torchrun", *options.split(), jobs.script(""), period=2)
        job.expect(rf"STALLED: torchrun agent \(pid \d+\) finds nobody listening at localhost:{port}")
