"""Under `initwatch run` most of initwatch loads late. A job that forks meanwhile must not suffer for it."""

import pytest

from tests.integrations.watched import PYTHON, run

# One thread is held at the start of a module's body, with that module's import lock, while the other forks.
# It imports nothing new before that, since any import may set off our own.
FORKS = """
import _signal, _thread, os, sys, time
held, first = _thread.allocate_lock(), [True]
held.acquire()
def hold(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith({file!r}) and first and first.pop():
        held.release()
        time.sleep(3600)
def keep_importing():
    while first:
        sys.modules.pop({module!r}, None)
        import {module}
sys.addaudithook(hold)
_thread.start_new_thread(keep_importing, ())
held.acquire()
if (child := os.fork()) == 0:
    _signal.alarm(30)
    import initwatch
    with initwatch.phase("load"): os._exit(7)
print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
os._exit(0)
"""


def run_a_helper(jobs, source):
    """It is no rank, so nothing has armed it."""
    return run(
        jobs, "sh", "-c", '"$@"; true', "sh", PYTHON, "-W", "ignore", jobs.script(source), period=600
    ).finish()


def test_the_jobs_own_import_loads_all_that_a_rank_calls(jobs):
    source = """
        import sys
        print("initwatch._inprocess.api" in sys.modules)
        import initwatch
        before = set(sys.modules)
        initwatch.arm, initwatch.checkpoint, initwatch.HangDetector
        print(set(sys.modules) - before)
    """
    assert run_a_helper(jobs, source).split()[:2] == ["False", "set()"]


@pytest.mark.parametrize(
    ("module", "file"),
    [
        pytest.param("model", "_inprocess/marks.py", id="our own import"),
        pytest.param("socket", "/socket.py", id="the job's import of what we need"),
    ],
)
def test_a_child_forked_during_an_import_can_still_load_initwatch(jobs, module, file):
    (jobs.folder / "model.py").touch()
    assert "status 7" in run_a_helper(jobs, FORKS.format(module=module, file=file))
