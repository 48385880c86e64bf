"""How `initwatch run` judges a startup when its command ends: a failed start is never ready."""

import http.server
import re
import threading

import pytest

from tests.integrations.watched import PYTHON, events, free_port, report, run, verdict
from tests.jobs import BIN, until

# A server's shape: a parent that is no rank, and two workers. Each says when its witness has been heard.
PARENT = """
import json, os, signal, socket, subprocess, sys, time
def start(*bodies):
    workers = [
        subprocess.Popen([sys.executable, "-c", "import initwatch, os, signal, sys, time\\n" + body],
                         env=dict(os.environ, RANK=str(rank), WORLD_SIZE=str(len(bodies))), stdin=subprocess.PIPE,
                         start_new_session=True)
        for rank, body in enumerate(bodies)
    ]
    while [each["pid"] for each in json.load(open("report/report.json"))["ranks"]] != [w.pid for w in workers]:
        time.sleep(0.02)
    return workers
def finish(workers):
    for worker in workers: worker.communicate(b"\\n")
while not os.path.exists("report/report.json"): time.sleep(0.02)
"""
WAITS = "input()"


def serve(jobs, body, *, url=True, period=600, port=None):
    options = ["--ready-url", f"tcp://127.0.0.1:{port or free_port()}"] * url
    return run(jobs, PYTHON, jobs.script(PARENT + body), period=period, options=options)


def outcome(jobs):
    saved = report(jobs)
    return saved["state"], [(each["cause"], each["culprits"]) for each in saved["findings"]]


def never_ready(jobs, output):
    states = [each["state"] for each in events(jobs, "verdict")]
    return "ready" not in states and "initialization completed" not in output


@pytest.mark.parametrize(("url", "status"), [(True, 1), (True, 0), (False, 1)])
def test_workers_that_exit_cleanly_after_their_parent_has_failed_are_not_ready(jobs, url, status):
    job = serve(jobs, f"finish(start({WAITS!r}, {WAITS!r})); sys.exit({status})", url=url)
    assert never_ready(jobs, job.finish(status)) and outcome(jobs) == ("failed", [("failed", [])])
    assert f"FAILED: the command exited with status {status}" in job.output.lstrip().splitlines()[0]
    assert [each["ready"] for each in report(jobs)["ranks"]] == [False, False] and not events(jobs, "ready")


def test_without_a_url_clean_exits_are_ready_once_the_command_has_ended_well(jobs):
    job = serve(jobs, f"finish(start({WAITS!r}, {WAITS!r})); input()", url=False)
    until(lambda: "All ranks have exited" in str(report(jobs).get("notes")), "the workers to exit")
    assert outcome(jobs) == ("starting", [])
    job.tell()
    assert job.finish() == "" and outcome(jobs) == ("ready", [])
    assert [each["ready"] for each in report(jobs)["ranks"]] == [True, True]


@pytest.mark.parametrize(
    ("worker", "said"), [("initwatch.disarm(); input()", "are ready"), (WAITS, "have exited")]
)
def test_with_a_url_the_ranks_alone_make_nothing_ready_and_the_wait_is_logged(jobs, worker, said):
    body = f"workers = start({worker!r}); {'finish(workers)' * (worker == WAITS) or 'pass'}; input()\n"
    port = free_port()
    job = serve(
        jobs, body + f"server = socket.create_server(('127.0.0.1', {port})); input()", period=0.5, port=port
    )
    # It is a note if the command's own wait for the test is already seen as a stall.
    job.expect(f"(has not completed after .*|note +) All ranks {said}, but --ready-url does not answer")
    assert never_ready(jobs, job.output)
    job.tell()
    job.expect("initialization completed")


def test_a_ready_servers_ranks_are_ready_and_its_later_crash_is_only_noted(jobs):
    port = free_port()
    body = f"workers = start({WAITS!r}, {WAITS!r}); server = socket.create_server(('127.0.0.1', {port}))\n"
    job = serve(jobs, body + "input(); finish(workers); sys.exit(3)", port=port)
    until(lambda: report(jobs)["state"] == "ready", "readiness")
    assert [each["ready"] for each in report(jobs)["ranks"]] == [True, True]
    job.tell()
    assert job.finish(3) == ""
    assert (outcome(jobs), report(jobs)["notes"]) == (
        ("ready", []),
        ["Later the command exited with status 3."],
    )


@pytest.mark.parametrize("url", [True, False])
def test_a_command_that_fails_before_any_rank_exists_has_failed(jobs, url):
    output = serve(jobs, "sys.exit(4)", url=url).finish(4)
    assert outcome(jobs) == ("failed", [("failed", [])])
    assert ("FAILED: the command exited with status 4 before tcp://" in output) if url else output == ""


@pytest.mark.parametrize("url", [True, False])
@pytest.mark.parametrize("status", [0, 1])
def test_a_command_that_was_told_to_stop_is_neither_failed_nor_ready(jobs, url, status):
    body = f"workers = start({WAITS!r}, {WAITS!r})\n"
    body += (
        f"signal.signal(15, lambda *_: (finish(workers), sys.exit({status}))); print('up'); time.sleep(600)"
    )
    job = serve(jobs, body, url=url)
    job.expect("^up")
    job.popen.terminate()
    assert re.fullmatch(r"up\n(\ninitwatch: .* told to stop. PROGRESSING.*\n)?", job.finish(status))
    assert report(jobs)["state"] == "starting"
    assert "told to stop" in report(jobs)["notes"][0]


def test_a_url_that_another_server_answers_does_not_make_a_failed_start_ready(jobs):
    class Health(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Health) as other:
        threading.Thread(target=other.serve_forever, args=(0.02,), daemon=True).start()
        options = ["--ready-url", f"http://127.0.0.1:{other.server_port}/health"]
        job = run(jobs, "sh", "-c", "read x; exit 98", options=options)
        until(lambda: report(jobs)["state"] == "ready", "the other server's answer")
        job.tell()
        assert "is another server" in job.finish(98) and report(jobs)["state"] == "failed"
        other.shutdown()


ENDS = {
    "SIGTERM": "[each.terminate() for each in workers]",
    "SIGKILL": "[each.kill() for each in workers]",
    "SIGINT, which they raise for": "[each.send_signal(2) for each in workers]",
    "their groups": "[os.killpg(each.pid, 9) for each in workers]",
    "the last, after one has left": "finish(workers[:1]); workers[1].kill()",
}


@pytest.mark.parametrize("url", [True, False])
@pytest.mark.parametrize("ending", ENDS.values(), ids=ENDS)
def test_ranks_that_their_parent_ends_are_not_the_cause(jobs, url, ending):
    worker = "signal.signal(2, signal.default_int_handler); print('listening'); input()"
    job = serve(
        jobs,
        f"workers = start({worker!r}, {worker!r}); input(); {ending}\n[w.wait() for w in workers]; sys.exit(1)",
        url=url,
    )
    until(lambda: job.output.count("listening") == 2)
    job.tell()
    output = job.finish(1)
    assert outcome(jobs) == ("failed", [("failed", [])]) and never_ready(jobs, output)
    assert "ended by" in output and "dmesg" not in output


def test_a_rank_that_failed_first_is_named_though_its_parent_then_ends_them_all(jobs):
    body = f"workers = start({WAITS!r}, 'input(); os._exit(3)'); finish(workers[1:]); workers[0].kill(); sys.exit(1)"
    serve(jobs, body).finish(1)
    assert outcome(jobs) == ("failed", [("died", [1])])


def test_a_rank_that_a_stranger_kills_is_named_though_its_peer_had_finished(jobs):
    body = f"first, last = start({WAITS!r}, {WAITS!r}); finish([first]); print('left'); sys.exit(last.wait() != 0)"
    job = serve(jobs, body, url=False)
    job.expect("^left")
    jobs.start("sh", "-c", f"kill -9 {report(jobs)['ranks'][1]['pid']}").finish()
    job.finish(1)
    assert outcome(jobs) == ("failed", [("died", [1])])


def test_a_program_that_ends_its_workers_when_all_has_gone_well_is_ready(jobs):
    job = serve(jobs, f"[(each.terminate(), each.wait()) for each in start({WAITS!r}, {WAITS!r})]", url=False)
    assert job.finish() == "" and outcome(jobs) == ("ready", [])


def test_a_program_that_ends_a_stalled_worker_and_exits_cleanly_is_not_ready(jobs):
    body = "workers = start('initwatch.disarm()', 'time.sleep(600)'); input(); workers[1].kill(); workers[1].wait()"
    job = serve(jobs, body, url=False, period=0.5)
    verdict(jobs, "straggler", [1])
    job.tell()
    assert re.search("FAILED: rank 1 is stuck .*; rank 1 was ended by the job itself", job.finish())
    assert outcome(jobs) == ("failed", [("straggler", [1]), ("failed", [])])


@pytest.mark.parametrize(
    ("worker", "ending", "told"),
    [
        ("with initwatch.phase('load'): print('in'); input()", "terminate", "still in phase load"),
        ("print('in'); input()", "kill", "ended by"),
    ],
)
def test_a_program_that_gives_up_on_a_worker_before_the_period_is_not_ready(jobs, worker, ending, told):
    job = serve(jobs, f"(worker,) = start({worker!r}); input(); worker.{ending}(); worker.wait()", url=False)
    job.expect("^in")
    job.tell()
    assert told in job.finish() and outcome(jobs) == ("failed", [("failed", [])])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("os.kill(os.getpid(), 11)", "died"), ("time.sleep(1.1); raise ValueError('bad')", "failed")],
)
def test_a_signal_that_a_rank_has_outlived_does_not_excuse_its_own_fault(jobs, fault, cause):
    worker = f"signal.signal(15, lambda *_: None); print('in'); input(); {fault}"
    job = serve(
        jobs, f"workers = start({worker!r}); input(); workers[0].terminate(); finish(workers)", url=False
    )
    job.expect("^in")
    job.tell()
    job.finish()
    assert outcome(jobs) == ("failed", [(cause, [0])])


def test_no_attempt_of_a_retry_loop_that_fails_is_ever_ready(jobs):
    attempt = jobs.script(PARENT + f"finish(start({WAITS!r})); sys.exit(1)")
    wait = "until grep -q 'All ranks have exited' report/report.json; do sleep 0.05; done"
    job = run(jobs, "sh", "-c", f"{PYTHON} {attempt}; {wait}; {PYTHON} {attempt}", period=600)
    assert never_ready(jobs, job.finish(1)) and report(jobs)["state"] == "failed"
    assert report(jobs, "report/worlds/1")["state"] == "starting"


def test_a_script_that_signals_its_own_group_as_it_fails_was_not_told_to_stop(jobs):
    options = ["--ready-url", f"tcp://127.0.0.1:{free_port()}"]
    job = run(jobs, "bash", "-c", "trap 'kill 0' EXIT; false", options=options, start_new_session=True)
    assert "FAILED: the command" in job.finish(None) and report(jobs)["state"] == "failed"


def test_a_kill_from_a_finalizer_at_shutdown_is_still_sent(jobs):
    source = """if True:
        import subprocess
        class Server:
            child = subprocess.Popen(["sleep", "600"])
            def __del__(self): self.child.terminate(); print(self.child.wait())
        server = Server()
    """
    assert run(jobs, PYTHON, jobs.script(source), period=600).finish() == "-15\n"


def test_ranks_that_a_shell_ends_together_are_not_blamed(jobs):
    ranks = f"for r in 0 1; do RANK=$r WORLD_SIZE=2 {PYTHON} -c 'import time; time.sleep(600)' & all=\"$all $!\"; done"
    job = run(jobs, "sh", "-c", f"{ranks}; read x; kill $all; wait; exit 1", period=600)
    until(lambda: [bool(each["pid"]) for each in report(jobs)["ranks"]] == [True, True])
    job.tell()
    assert "ranks 0-1 were ended together" in job.finish(1) and outcome(jobs) == ("failed", [("failed", [])])


def test_the_wrapped_kill_works_as_the_native_one(jobs):
    source = """if True:
        import os, pickle
        class Holder: kill = os.kill
        Holder().kill(os.getpid(), 0)
        print(pickle.loads(pickle.dumps(os.killpg)) is os.killpg, os.kill.__name__)
        try: os.kill(2**22 + 1, 15)
        except ProcessLookupError: print("no such process")
    """
    assert run(jobs, PYTHON, "-c", source, period=600).finish() == "True kill\nno such process\n"


def under_mpiexec(jobs, fault, then):
    script = jobs.script(f"""
        import json, os, pickle, sys, time
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        while not all(each["pid"] for each in json.load(open("report/report.json"))["ranks"]): time.sleep(0.02)
        comm.Barrier()
        if comm.rank == 1: {fault}
        {then}
    """)
    output = run(jobs, BIN / "mpiexec", "-n", 3, PYTHON, "-m", "mpi4py", script, period=600).finish(None)
    assert output.count("FAILED: ") == 1, output
    return output


@pytest.mark.mpi
@pytest.mark.parametrize("then", ["comm.Barrier()", "'the others finish'"])
@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("pickle.load(open(os.devnull, 'rb'))", "EOFError"),
        ("raise ConnectionResetError(104, 'Connection reset by peer')", "ConnectionResetError"),
        ("sys.exit(3)", "SystemExit: 3"),
    ],
)
def test_an_error_is_the_cause_when_no_peer_went_before_it(jobs, fault, told, then):
    output = under_mpiexec(jobs, fault, then)
    assert outcome(jobs) == ("failed", [("failed", [1])]) and f"FAILED: rank 1 raised {told}" in output
    assert "points at another rank" not in output


@pytest.mark.mpi
@pytest.mark.parametrize("code", [0, 3])
def test_ranks_that_mpi_abort_kills_are_not_blamed(jobs, code):
    output = under_mpiexec(jobs, f"comm.Abort({code})", "comm.Barrier()")
    assert outcome(jobs) == ("failed", [("failed", [])]) and "were ended together" in output


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), 9)", "os.kill(os.getpid(), 15)", "os._exit(0)"])
def test_an_error_is_a_consequence_when_a_peer_did_go_first(jobs, fault):
    script = jobs.script(f"""
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1: {fault}
        dist.barrier()
    """)
    torchrun = ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    run(jobs, *torchrun, script, period=600).finish(1)
    assert outcome(jobs) == ("failed", [("died", [1])])
