"""Under gVisor, whose /proc lacks much. What cannot be read is missing evidence, and never a stall."""

import re
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.system
# The sandbox has a network of its own, so the monitor and the rank both run inside.
PROXY = """
import initwatch, os, subprocess, sys, tempfile
os.chdir(tempfile.mkdtemp())
with initwatch.Monitor(1, stall_warn_sec=2) as monitor:
    rank = subprocess.Popen([sys.executable, "-c", sys.argv[1]], env={**os.environ, **monitor.env()})
    while (report := monitor.poll(0.1)).state not in ("ready", "failed"):
        if report.state == "stalled" and report.findings[0].cause == sys.argv[2]:
            break
    print("result:", report.state, flush=True)
    rank.kill()
"""
PRELUDE = "import filelock, initwatch, mmap, os, socket, subprocess, sys, threading, time\n"
HEALTHY = {
    "a read": """
open("weights", "wb").write(bytes(10 << 20))
with initwatch.arm(0), open("weights", "rb", 0) as file:
    while file.read(1 << 16): time.sleep(0.05)
""",
    "a mapped file": """
open("weights", "wb").write(bytes(160 << 20))
with initwatch.arm(0), open("weights", "rb") as file:
    data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for at in range(0, len(data), 1 << 20): data[at : at + (1 << 20)]; time.sleep(0.05)
""",
    "a download": """
server = socket.create_server(("127.0.0.1", 0))
if not os.fork():
    link = server.accept()[0]
    for _ in range(160): link.sendall(bytes(1 << 14)); time.sleep(0.05)
    os._exit(0)
with initwatch.arm(0), socket.create_connection(server.getsockname()).makefile("rb") as answer:
    answer.read()
""",
    "a build under a lock": '''
build = """import filelock, time
with filelock.FileLock("a.lock"):
    print(flush=True); until = time.time() + 8
    while time.time() < until: pass"""
subprocess.Popen(["setsid", "-f", sys.executable, "-c", build], stdout=subprocess.PIPE).stdout.readline()
with initwatch.arm(0), filelock.FileLock("a.lock"): pass
''',
}


def run_in_sandbox(jobs, source, *arguments):
    runsc = ["runsc", f"--root={jobs.folder}/runsc", "--network=none", "do"]
    if not shutil.which("runsc") or subprocess.run([*runsc, "true"], capture_output=True).returncode:
        pytest.skip("this needs root and gVisor's runsc")
    return jobs.start(*runsc, sys.executable, "-c", source, *arguments).finish(patience=240)


def watch_in_sandbox(jobs, rank, until_cause=""):
    return run_in_sandbox(jobs, PROXY, PRELUDE + rank, until_cause)


@pytest.mark.parametrize("work", HEALTHY)
def test_healthy_work_is_never_a_stall(jobs, work):
    output = watch_in_sandbox(jobs, HEALTHY[work])
    assert "result: ready" in output and "PROGRESSING" in output, output
    # The sandbox may take longer than a period to start a Python.
    assert not re.search("STALLED: (?!rank 0 has never started)|Error", output), output
    assert work != "a read" or "rank 0 is slow: reading" in output, output


def test_a_rank_that_never_runs_is_still_stuck(jobs):
    output = watch_in_sandbox(
        jobs, "def wedge(): time.sleep(600)\nwith initwatch.arm(0): wedge()", "straggler"
    )
    assert "STALLED: rank 0 is stuck at <string>:2" in output


def test_a_death_is_still_seen(jobs):
    output = watch_in_sandbox(jobs, "initwatch.arm(0); time.sleep(1); os.kill(os.getpid(), 9)")
    assert re.search("FAILED: rank 0 died: (ended, with an unknown status|killed by SIGKILL)", output), output


ZOMBIES = """
import subprocess, sys, time
from initwatch._sources.system import procfs
for source in ("pass", "threading.Thread(target=input).start(); ctypes.CDLL(None).pthread_exit(0)"):
    command = [sys.executable, "-c", f"import ctypes, threading; {source}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
        while procfs.stat(child.pid).state != "Z":
            time.sleep(0.01)
        print(procfs.is_alive(child.pid))
        child.kill()
"""


def test_a_zombie_is_dead_unless_one_of_its_threads_runs_on(jobs):
    assert run_in_sandbox(jobs, ZOMBIES).split() == jobs.python(ZOMBIES).finish().split() == ["False", "True"]
