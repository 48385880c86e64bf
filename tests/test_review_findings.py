"""What reviewers found in TensorRT-LLM's pull requests 16973 and 17531: each has a test, and that test can fail.

Here each behaviour is taken out of a copy of the package, and its test is run against the copy.
"""

import shutil
import sys

import pytest

from tests.jobs import ROOT

FINDINGS = {
    "a startup deadline": (
        "_monitor/world.py",
        'self.over |= report.state == "ready"',
        'self.over |= report.state == "ready" or report.elapsed_sec > 3 * self.period',
        "monitor/test_monitor.py::test_a_slow_healthy_startup_is_reported_throughout_and_finishes_untouched",
    ),
    "nan as the period": (
        "_base/settings.py",
        'if not float("-inf") < seconds < float("inf"):',
        "if False:",
        "test_base/settings.py::test_a_bad_period_raises_in_rank_and_proxy_and_names_its_variable",
    ),
    "no futures taken for life": (
        "_monitor/roster.py",
        'liveness="unseen"',
        'liveness="alive"',
        "monitor/test_monitor.py::test_no_news_from_the_host_proves_nothing",
    ),
    "an undelivered ready signal": (
        "_witness/monitor_client.py",
        "return self._owed is None",
        "return True",
        "monitor/test_monitor.py::test_a_ready_signal_that_cannot_be_delivered_is_logged_and_retried",
    ),
    "logging after raising": (
        "_api.py",
        "if self._lineage is not None:",
        "if self._lineage is not None and error is None:",
        "rank/test_watcher.py::test_a_rank_that_raised_stops_logging",
    ),
    "a heartbeat that wakes a thread": (
        "_rank/marks.py",
        "store.\n    _cells[0] = monotonic()",
        "store.\n    _cells[0] = monotonic()\n    __import__('threading').Event().set()",
        "rank/test_watcher.py::test_a_checkpoint_takes_no_lock_and_wakes_nobody",
    ),
    "start() erasing a checkpoint": (
        "_rank/hang_detector.py",
        "thread.start()",
        "thread.start(); self._stamp = NEVER",
        "rank/test_hang_detector.py::test_start_does_not_erase_a_concurrent_checkpoint",
    ),
    "a store by the watcher": (
        "_rank/hang_detector.py",
        "self._fire(voice, stop)",
        "self._stamp = NEVER; self._fire(voice, stop)",
        "rank/test_hang_detector.py::test_the_detectors_thread_never_writes_the_checkpoint",
    ),
    "sleeping through a timeout": (
        "_rank/hang_detector.py",
        "now + min(timeout, 60)",
        "now + 2 * timeout",
        "rank/test_hang_detector.py::test_a_disarmed_detector_never_sleeps_past_a_deadline_that_could_be_set_meanwhile",
    ),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_its_test_fails_without_the_behaviour(jobs, tmp_path, finding):
    file, behaviour, without, test = FINDINGS[finding]
    path = shutil.copytree(ROOT / "src/initwatch", tmp_path / "initwatch") / file
    assert path.read_text().count(behaviour) == 1
    path.write_text(path.read_text().replace(behaviour, without))
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", f"tests/{test}"]
    output = jobs.start(*command, cwd=ROOT, env={"PYTHONPATH": tmp_path, "TEST_PATIENCE": 3}).finish(1)
    assert f"FAILED tests/{test}" in output
