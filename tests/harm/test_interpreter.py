"""The interpreter's own state is the same with and without initwatch: subinterpreters, the collector, names."""

import importlib.util
import sys

import pytest

from tests.harm import cpython
from tests.integrations.watched import PYTHON, report, run

LONE = ["--world-size", 1]
IN_A_SUBINTERPRETER = """
import sys
def inside(source):
    if sys.version_info >= (3, 13):
        import _interpreters as module
    elif sys.version_info >= (3, 12):
        import _xxsubinterpreters as module
    else:
        return __import__("_testcapi").run_in_subinterp(source)
    module.run_string(made := module.create(), source)
    module.destroy(made)
"""
needs_subinterpreters = pytest.mark.skipif(
    sys.version_info < (3, 12) and not importlib.util.find_spec("_testcapi"),
    reason="this Python lacks _testcapi",
)


@needs_subinterpreters
def test_a_rank_may_make_run_and_end_subinterpreters(jobs):
    busy = "import time\ndef deep(n): return deep(n - 1) if n else time.sleep(0.001)\nfor _ in range(150): deep(20)"
    script = jobs.script(f"{IN_A_SUBINTERPRETER}\nfor _ in range(4): inside({busy!r})\nprint('done')")
    assert "done" in run(jobs, PYTHON, script, period=0.1, options=LONE).finish()
    assert report(jobs)["state"] == "ready"


@needs_subinterpreters
def test_a_subinterpreter_that_arms_gets_no_thread_and_may_end(jobs):
    arms = "import initwatch\ninitwatch.arm(0, monitor='tcp://127.0.0.1:1#600#token')\ninitwatch.HangDetector().start()"
    assert "done" in jobs.python(f"{IN_A_SUBINTERPRETER}\ninside({arms!r})\nprint('done')").finish()


def test_the_job_never_sees_the_collector_changed(jobs):
    job = jobs.python("""
        import gc, initwatch, sys, threading, time, types
        def deep(n): return deep(n - 1) if n else time.sleep(600)
        for _ in range(100): threading.Thread(target=deep, args=(40,), daemon=True).start()
        sys.setswitchinterval(1e-5)
        dumps, seen = [], {(gc.isenabled(), gc.get_threshold())}
        with initwatch.arm(0, stall_warn_sec=0.05, logger=types.SimpleNamespace(warning=dumps.append)):
            while len(dumps) < 5:
                seen.add((gc.isenabled(), gc.get_threshold()))
        print("states:", len(seen))
    """)
    assert "states: 1\n" in job.finish()


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="its collector runs only between bytecodes")
@pytest.mark.parametrize("was_on", [True, False])
def test_the_collector_is_off_only_during_a_read_even_one_that_fails(jobs, was_on):
    job = jobs.python(f"""
        import gc
        from initwatch._inprocess.frames import without_collection
        {was_on} or gc.disable()
        print(without_collection(gc.isenabled), gc.isenabled())
        try: without_collection(int, "x")
        except ValueError: print(gc.isenabled())
    """)
    assert job.finish().split() == ["False", str(was_on), str(was_on)]


def test_what_is_wrapped_keeps_its_names(jobs):
    script = jobs.script("""
        import _frozen_importlib, os, sys, threading
        for each in (os.kill, os.killpg, sys.excepthook, threading.excepthook, _frozen_importlib._ModuleLockManager):
            print(each.__name__, each.__qualname__)
    """)
    assert run(jobs, PYTHON, script, period=600, options=LONE).finish() == jobs.start(PYTHON, script).finish()


@pytest.mark.system
@pytest.mark.parametrize("module", cpython.QUICK)
def test_cpythons_own_tests_pass_in_a_watched_rank(module):
    if not cpython.has_tests(PYTHON):
        pytest.skip("this Python was installed without its tests")
    count, broken, output = cpython.broken_by_watching(PYTHON, module)
    assert count and not broken, output[-6000:]
