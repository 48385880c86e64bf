"""Under gevent and eventlet, initwatch's threads are still real ones, and reports show the job's own line."""

import json

import pytest

import initwatch
from tests.harm.startup import STALL, complaints
from tests.integrations.watched import PYTHON, report, run
from tests.integrations.watched import verdict as saved_verdict
from tests.jobs import PATIENCE, until, verdict

PATCHES = {
    "gevent": "import gevent.monkey, gevent as green; gevent.monkey.patch_all()",
    "gevent, after initwatch": "import initwatch, gevent.monkey, gevent as green; gevent.monkey.patch_all()",
    "eventlet": "import warnings; warnings.simplefilter('ignore'); import eventlet as green; green.monkey_patch()",
}
WEDGED = """{}
import initwatch, os, time
def wedge():
    while not os.path.exists("go"): time.sleep(0.5)
def start():
    with initwatch.arm(0): wedge()
{}
print("finished")
"""
each_patch = pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)


@each_patch
def test_a_monitor_works_and_its_wait_lets_other_greenlets_run(jobs, patch):
    proxy = jobs.python(f"""
        {patch}
        import initwatch, json
        with initwatch.Monitor(1, stall_warn_sec=0.3, report_dir="report") as monitor:
            green.spawn(print, json.dumps(monitor.env()))
            print("result:", monitor.wait().state)
    """)
    rank = jobs.python(
        "import initwatch\nwith initwatch.arm(0): input()", env=json.loads(proxy.expect("^{.*}$")[0])
    )
    proxy.expect("STALLED: rank 0 is stuck")
    rank.tell()
    assert proxy.finish().endswith("result: ready\n") and "Traceback" not in proxy.output


@each_patch
@pytest.mark.parametrize("witness", ["process", "thread"])
def test_a_rank_shows_the_greenlet_that_armed(jobs, log, patch, witness):
    call = "task = green.spawn(start); task.get() if hasattr(task, 'get') else task.wait()"
    with initwatch.Monitor(1, stall_warn_sec=0.5, logger=log) as monitor:
        job = jobs.python(WEDGED.format(patch, call), env={**monitor.env(), "INITWATCH_WITNESS": witness})
        assert "stuck at job1.py:4" in verdict(monitor, "straggler", [0])["findings"][0]["summary"]
        job.expect(f'{STALL}(.|\n)*Thread "MainThread"(.|\n)*line 4, in wedge')
        (jobs.folder / "go").touch()
        assert monitor.poll(PATIENCE).state == "ready"
    assert "finished\n" in job.finish() and not complaints(job.output)
    # On a busy machine so short a period can pass inside arm() itself, and a first record then shows that.
    wedged = [record for record in job.output.split("initwatch: ") if "in wedge" in record]
    assert wedged and "/initwatch/_" not in "".join(wedged) and "Traceback" not in job.output


@each_patch
def test_a_rank_that_blocks_its_event_loop_still_reports(jobs, patch):
    source = (
        "import ctypes, initwatch\nwith initwatch.arm(0, stall_warn_sec=0.2): ctypes.CDLL(None).sleep(600)"
    )
    jobs.python(f"{patch}\n{source}").expect(f"{STALL}(.|\n)*line 3, in <module>")


def test_under_run_a_rank_may_patch_after_it_was_armed(jobs):
    script = jobs.script(WEDGED.format(PATCHES["gevent"], "wedge()"))
    job = run(jobs, PYTHON, script, env={"RANK": 0, "WORLD_SIZE": 1})
    until(lambda: "job1.py:4" in saved_verdict(jobs, "straggler", [0])["findings"][0]["summary"], "line 4")
    (jobs.folder / "go").touch()
    assert "finished\n" in job.finish() and "Traceback" not in job.output and not complaints(job.output)
    assert report(jobs)["state"] == "ready"


def test_the_hang_detector_fires_while_the_event_loop_is_blocked(jobs):
    job = jobs.python(f"""
        {PATCHES["gevent"]}
        import ctypes, initwatch
        with initwatch.HangDetector(0.1, lambda: print("called back")) as detector:
            detector.checkpoint()
            ctypes.CDLL(None).sleep(600)
    """)
    job.expect("Hang detected(.|\n)*line 6, in <module>(.|\n)*called back")
