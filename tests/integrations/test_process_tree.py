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
        {"pid": pid, "host": socket.gethostname(), "role": f"python {script.name} ***"}
    ]
    assert finding["processes"][0] in report(jobs)["processes"]
    job.expect(rf"STALLED: python \S+ \*+ \(pid {pid}\) waits on a silent connection to 127.0.0.1:{port}")
    job.expect(r"waiting +sh .* in a wait for a child process(.|\n)*line 5, in ask")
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


def test_the_stuck_one_is_found_among_more_helpers_than_a_report_holds(jobs, port):
    source = f"""{ASK}
import multiprocessing, threading
def work(_):
    all_have_a_task.wait()
    if multiprocessing.current_process()._identity == (1,):
        ask()
context = multiprocessing.get_context("fork")
all_have_a_task = context.Barrier(20)
context.Pool(20).map(work, range(20), 1)
"""
    job = run(jobs, PYTHON, jobs.script(source), port, env=RANK)
    assert stalled_on(jobs, int(job.expect(r"asking (\d+)")[1]))["cause"] == "network"


def test_only_the_stuck_step_of_a_script_is_named_even_after_ranks_have_come_and_gone(jobs):
    with socket.create_server(("127.0.0.1", 0)) as server:
        step = f"{PYTHON} {jobs.script(ASK + 'ask()')} {server.getsockname()[1]}"
        first = f"RANK=0 WORLD_SIZE=1 {PYTHON} -c pass"
        job = run(jobs, "sh", "-c", f"{first}; sleep 600 & {step} | tee log; kill $!")
        assert stalled_on(jobs, int(job.expect(r"asking (\d+)")[1]))["cause"] == "network"
        job.expect("STALLED: python .* waits on a silent connection")
        server.accept()[0].close()
        job.finish()
    assert report(jobs)["state"] == "ready"


HTTP = (
    "import http.server as h, threading; server = h.HTTPServer(('127.0.0.1', 0), h.BaseHTTPRequestHandler)\n"
)


@pytest.mark.parametrize(
    "serve",
    [
        "server.serve_forever()",
        "import os; os.wait() if os.fork() and os.fork() else server.socket.accept()",
        "threading.Thread(target=server.serve_forever, daemon=True).start(); threading.Event().wait()",
    ],
    ids=["plain", "prefork", "on a thread"],
)
def test_a_server_with_no_ranks_is_idle_and_nothing_is_logged(jobs, serve):
    job = run(jobs, PYTHON, jobs.script(HTTP + serve))
    until(lambda: report(jobs).get("elapsed_sec", 0) > 3 and report(jobs)["findings"], "three periods")
    assert "IDLE: the job is idle" in jobs.start("initwatch", "status", jobs.folder / "report").finish()
    assert report(jobs)["state"] == "progressing" and "initwatch" not in job.output


@pytest.mark.torch
@pytest.mark.slow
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
