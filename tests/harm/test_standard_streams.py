"""A file that has taken the number of a closed stream gets no report, and a redirected stream gets them all."""

import os
import venv

import pytest

from tests.harm.startup import STALL
from tests.integrations.watched import run

# The provider is asked for each report, so after a few calls the earlier reports have been written.
REPORTS = """
    import ctypes, initwatch, logging, os, sys, threading
    asked = threading.Semaphore(0)
    {before}
    with initwatch.arm(0, stall_warn_sec=0.05):
        {inside}
        initwatch.add_status_provider(asked.release)
        for _ in range(4): asked.acquire()
"""
OPENS = {
    "by Python": "data = open('data', 'wb'); assert data.fileno() == fd",
    "by native code": "assert ctypes.CDLL(None).open(b'data', os.O_RDWR | os.O_CREAT, 0o600) == fd",
}
LOGGING = {
    "none": "fd = 2",
    "to stderr": "fd = 2; logging.basicConfig()",
    "to stdout": "fd = 1; logging.basicConfig(stream=sys.stdout)",
    "stderr wrapped": "fd = 2; sys.stderr = open(2, 'w', closefd=False)",
}


@pytest.mark.parametrize("logging", LOGGING.values(), ids=LOGGING)
@pytest.mark.parametrize(
    ("opens", "before_arming"), [("by Python", 0), ("by Python", 1), ("by native code", 0)]
)
def test_a_data_file_on_a_closed_streams_number_stays_clean(jobs, logging, opens, before_arming):
    swap = f"os.close(fd); {OPENS[opens]}"
    parts = (
        {"before": f"{logging}; {swap}", "inside": ""}
        if before_arming
        else {"before": logging, "inside": swap}
    )
    jobs.python(REPORTS.format(**parts)).finish()
    assert (jobs.folder / "data").read_bytes() == b""


def test_nor_does_a_wait_for_a_lock_write_there(jobs):
    jobs.python("""
        import fcntl, initwatch, os
        fcntl.flock(held := open("a.lock", "w"), fcntl.LOCK_EX)
        os.close(2); data = open("data", "wb")
        try:
            with initwatch.file_lock("a.lock", timeout=0.3): pass
        except TimeoutError: pass
    """, env={"INITWATCH_STALL_WARN_SEC": 0.05}).finish()  # fmt: skip
    assert (jobs.folder / "data").read_bytes() == b""


@pytest.mark.parametrize(
    "redirect",
    [
        "file = open('log', 'w'); os.dup2(file.fileno(), 2); file.close()",
        "file = open('log', 'w+'); os.dup2(file.fileno(), 2)",
        "os.close(2); sys.stderr = open('log', 'w')",
        "os.close(2); logging.basicConfig(filename='log')",
    ],
)
def test_a_log_that_the_job_chose_gets_the_reports(jobs, redirect):
    jobs.python(REPORTS.format(before="", inside=redirect)).finish()
    assert STALL in (jobs.folder / "log").read_text()


@pytest.mark.parametrize("pipe", ["full", "broken"])
def test_an_interpreter_without_initwatch_runs_whatever_its_stderr(jobs, pipe):
    venv.create(jobs.folder / "bare", symlinks=True)
    unread, end = os.pipe()
    os.write(end, bytes(65536)) if pipe == "full" else os.close(unread)
    job = run(
        jobs, jobs.folder / "bare/bin/python", "-c", "print('ran')", stderr=end, env={"PYTHONUNBUFFERED": ""}
    )
    try:
        assert job.finish() == "ran\n"
    finally:
        os.close(end)
        os.close(unread) if pipe == "full" else None
