import contextlib
import os
import re
import shutil
import socket
import sys
import threading
import time

import pytest

from initwatch._sources.look import Order
from initwatch._sources.reader import Limiter, Unanswered
from initwatch._sources.sampler import Sampler
from initwatch._sources.system import locks, mounts, procfs, pyspy, sockets
from tests.jobs import PATIENCE, ROOT, until


def test_a_hung_probe_is_not_run_again_until_it_returns_and_its_late_answer_is_dropped():
    limit, release, calls = Limiter(0.05), threading.Event(), []

    def hang():
        calls.append(1)
        release.wait(PATIENCE)
        return "late"

    def ask(probe):
        try:
            return limit("mount", probe)
        except Unanswered:
            return None

    assert (ask(hang), ask(hang)) == (None, None)
    limit.seconds = PATIENCE
    assert limit("other", lambda: "fine") == "fine"
    release.set()
    assert (until(lambda: ask(lambda: "fresh")), calls) == ("fresh", [1])
    limit.close()


def test_a_probe_that_always_takes_longer_than_the_limit_still_answers():
    limit = Limiter(0.1)

    def ask():
        with contextlib.suppress(Unanswered):
            return limit("slow", lambda: time.sleep(0.15) or "answer")

    assert until(ask) == "answer"
    limit.close()


@pytest.mark.system
def test_the_oldest_py_spy_that_we_allow_reads_the_newest_python_that_we_support(jobs, tmp_path, monkeypatch):
    python = shutil.which("python3.14", path=f"/opt/initwatch-python-3.14/bin:{os.environ['PATH']}")
    if python is None:
        pytest.skip("Python 3.14 is not installed")
    oldest = re.search(r'"py-spy>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    jobs.start(sys.executable, "-m", "pip", "install", "--target", tmp_path, f"py-spy=={oldest}").finish()
    monkeypatch.setattr(pyspy, "program", lambda: str(tmp_path / "bin/py-spy"))
    job = jobs.start(python, "-c", "def wedge(): input('up\\n')\nwedge()")
    job.expect("up")
    assert pyspy.dump(job.pid, PATIENCE)[0]["frames"][-1][2] == "wedge"


@pytest.mark.parametrize(
    "take",
    [
        "fcntl.flock(file, fcntl.LOCK_EX)",
        "fcntl.lockf(file, fcntl.LOCK_EX)",
        "fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, 0, 0, 0))",
        "fcntl.flock(file, fcntl.LOCK_EX); os.fork() and os._exit(0)",
    ],
    ids=["flock", "posix", "ofd", "inherited by a forked child"],
)
def test_the_holder_of_each_kind_of_lock_is_found(jobs, tmp_path, take):
    job = jobs.python(
        f"import fcntl, os, struct\nfile = open('a.lock', 'w')\n{take}\nprint(os.getpid())\ninput()"
    )
    holder = int(job.expect(r"^\d+$")[0])
    if holder != job.pid:
        job.popen.wait()
    assert locks.kernel_holders(str(tmp_path / "a.lock")) == [holder]


def test_looking_for_a_holder_does_not_drop_our_own_posix_lock(tmp_path):
    import fcntl

    with open(tmp_path / "a.lock", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert locks.kernel_holders(file.name) == locks.kernel_holders(file.name) == [os.getpid()]


def test_received_bytes_are_counted():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        with server.accept()[0] as accepted:
            accepted.sendall(bytes(5000))
            client.recv(5000, socket.MSG_WAITALL)
            files = procfs.descriptors(os.getpid())
            found, counted = sockets.tcp_sockets(os.getpid(), files)
        ours = found[files[client.fileno()]]
        assert (counted, ours.received, ours.peer) == (True, 5000, f"127.0.0.1:{server.getsockname()[1]}")
        assert found[files[server.fileno()]].listening


def test_the_deepest_and_latest_mount_counts():
    table = [("/", "ext4"), ("/home/", "ext4"), ("/home/", "nfs4"), ("/home/u2/", "tmpfs")]
    assert [mounts.lookup(table, path) for path in ("/homework", "/home/u", "/home")] == [
        "ext4",
        "nfs4",
        "nfs4",
    ]


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel does not count runs")
def test_stacks_are_read_again_only_once_the_process_has_run(jobs):
    job = jobs.python(
        "def first(): input('in first\\n')\ndef second(): input('in second\\n')\nfirst(), second()"
    )

    def function():
        return sampler.look(Order()).threads[0].frames[-1].function

    def is_reused():
        before = sampler.known.stacks
        return function() == "first" and sampler.known.stacks is before

    job.expect("in first")
    with contextlib.closing((sampler := Sampler(job.pid)).read):
        until(is_reused, "a look that needs no py-spy")
        job.tell()
        job.expect("in second")
        assert function() == "second"
