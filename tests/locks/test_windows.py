"""Windows Python under Wine. Only filelock is installed there, unless a test asks for more."""

import json
import re

import pytest

from tests.locks import stress, wine

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def prefix():
    if reason := wine.missing():
        pytest.skip(reason)
    with wine.prefix() as variables:
        yield variables


@pytest.fixture
def windows(jobs, prefix):
    def start(source, *arguments, **env):
        script = wine.windows_path(jobs.script(source))
        return jobs.start(*wine.PYTHON, script, *arguments, env={**prefix, **env})

    return start


def test_publish_and_read_outlast_the_sharing_violations_that_fail_plain_calls(windows):
    job = windows("""
        import _winapi, os, threading, time, initwatch
        from pathlib import Path

        def outlasts(plain, ours, let_go):
            try:
                plain()
            except PermissionError:
                print("plain failed")
            # The obstacle goes only when our call has met it and sleeps.
            real_sleep, met = time.sleep, threading.Event()
            time.sleep = lambda seconds: (met.set(), real_sleep(seconds))
            threading.Thread(target=lambda: (met.wait(), let_go()), daemon=True).start()
            print("ours gave", ours(), "after a retry" if met.is_set() else "at once")
            time.sleep = real_sleep

        Path("entry").write_bytes(b"old")
        Path("draft").write_bytes(b"plain")
        reader, new = open("entry", "rb"), lambda: initwatch.publish("entry", b"n\\n")
        outlasts(lambda: os.replace("draft", "entry"), new, reader.close)
        unshared = _winapi.CreateFile("entry", _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
        outlasts(
            lambda: open("entry", "rb"),
            lambda: initwatch.read_published("entry"),
            lambda: _winapi.CloseHandle(unshared),
        )
    """)
    assert job.finish().splitlines() == [
        "plain failed",
        "ours gave None after a retry",
        "plain failed",
        r"ours gave b'n\n' after a retry",
    ]


def test_a_loaded_dll_with_the_same_bytes_is_success_and_with_others_an_error(windows, cache):
    job = windows("""
        import ctypes, os, sys, initwatch
        from pathlib import Path
        from initwatch._locks import retrying

        retrying.RETRY_SEC = 0.2
        dll, data = Path("cache/kernel.dll").absolute(), Path(sys.prefix, "zlib.dll").read_bytes()
        initwatch.publish(dll, data)
        loaded = ctypes.CDLL(str(dll))
        Path("draft").write_bytes(data)
        for name, action in {
            "plain": lambda: os.replace("draft", dll),
            "same": lambda: initwatch.publish(dll, data),
            "other": lambda: initwatch.publish(dll, data[::-1]),
        }.items():
            try:
                print(name, action())
            except PermissionError as error:
                print(name, "failed", "in use" in str(error), type(error.__cause__).__name__)
        print(initwatch.read_published(dll) == data, os.listdir("cache"))
    """)
    assert job.finish().splitlines() == [
        "plain failed False NoneType",
        "same None",
        "other failed True PermissionError",
        "True ['kernel.dll']",
    ]


def test_a_crowd_publishes_and_reads_where_plain_calls_fail(jobs, prefix, cache):
    def run(way):
        command = (
            *wine.PYTHON,
            wine.windows_path(stress.__file__),
            way,
            wine.windows_path(cache / way),
            200,
            8,
        )
        return json.loads(jobs.start(*command, env=prefix).finish())

    assert run("plain")["failed_publishes"] > 0
    ours = run("publish")
    assert ours.pop("publishes") == 200 and ours.pop("reads") >= 200
    assert ours == {"torn": 0, "failed_publishes": 0, "failed_reads": 0}


def test_a_waiter_names_the_builder_and_takes_over_when_it_is_killed(windows, cache):
    source = """
        import os, initwatch

        def build(temp):
            temp.mkdir()
            (temp / "part").write_text(os.environ["RANK"])
            print("building as pid", os.getpid())
            if input() == "die":
                os.kill(os.getpid(), 9)

        print("built by", open(initwatch.build_once("cache/k", build) + "/part").read())
    """
    first = windows(source, RANK=1)
    pid = first.expect(r"building as pid (\d+)\s")[1]
    second = windows(source, RANK=2, INITWATCH_STALL_WARN_SEC=0.1)
    second.expect(rf"has waited .*k\.build\.lock.* held by pid {pid} on host .*, rank 1, since")
    first.tell("die")
    second.tell()
    assert "built by 2" in second.finish()
    assert {path.name for path in cache.iterdir()} <= {"k", "k.build.lock"}


def test_file_lock_and_a_plain_filelock_exclude_each_other(windows):
    job = windows("""
        import filelock, initwatch

        for outer, inner in (
            (initwatch.file_lock("a.lock"), filelock.FileLock("A.LOCK", timeout=0)),
            (filelock.FileLock("a.lock"), initwatch.file_lock("A.LOCK", timeout=0)),
        ):
            try:
                with outer, inner:
                    print("both")
            except TimeoutError:
                print("excluded")
    """)
    assert job.finish().split() == ["excluded", "excluded"]


@pytest.mark.parametrize("packages", [(), ("for-witness",)], ids=["alone", "with a witness"])
def test_the_watcher_reports_a_stall(windows, packages):
    job = windows(
        """
        import initwatch

        def load_weights():
            input()

        with initwatch.arm(3, stall_warn_sec=0.3), initwatch.phase("weights"):
            load_weights()
        print("ready")
        """,
        PYTHONPATH=wine.python_path(*packages),
    )
    job.expect(r"rank 3.*has not finished initialization.*weights[\s\S]*in load_weights")
    job.tell()
    assert re.search("^ready", job.finish(), re.M) and "Traceback" not in job.output


def test_the_hang_detector_fires(windows):
    job = windows("""
        import threading, initwatch

        def decode_step():
            detector.checkpoint()
            fired.wait()

        fired = threading.Event()
        with initwatch.HangDetector(timeout=1, on_detected=fired.set) as detector:
            decode_step()
            print("detected", detector.detected())
    """)
    assert re.search(r"Hang detected after 1 seconds[\s\S]*in decode_step", job.finish())
    assert "detected True" in job.output


def test_a_monitor_hears_a_rank_and_sees_a_worker_die(windows):
    job = windows(
        """
        import initwatch, os, subprocess, sys

        for source in ("import initwatch; initwatch.arm(0); initwatch.disarm(); input()", "raise SystemExit(3)"):
            with initwatch.Monitor(1) as monitor:
                environ = {**os.environ, **monitor.env()}
                with subprocess.Popen([sys.executable, "-c", source], env=environ, stdin=subprocess.PIPE) as worker:
                    monitor.watch([worker])
                    print("result:", monitor.poll(None).state)
                    worker.kill()
        """,
        PYTHONPATH=wine.python_path("for-witness"),
    )
    assert re.findall(r"result: (\w+)", job.finish()) == ["ready", "failed"], job.output
