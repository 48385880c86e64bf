"""A rank on its own: what it logs, and what it leaves behind.

"PR 16973" and "PR 17531" mark tests for findings in the reviews of those TensorRT-LLM pull requests.
"""

import logging
import os
import re
import socket
import threading
import time

import pytest

import initwatch
from initwatch._base.threads import own_threads
from tests.jobs import until

STALL = "has not finished initialization"
both_witnesses = pytest.mark.parametrize("witness", ["process", "thread"])


@pytest.fixture(autouse=True)
def _disarmed():
    yield
    initwatch.disarm()


def ours():
    return [thread.name for thread in list(own_threads.values())]


def test_a_lapse_logs_one_record_with_every_thread(caplog):
    done = threading.Event()
    loader = threading.Thread(target=done.wait, name="loader\nFORGED")
    loader.start()
    with initwatch.arm(3, stall_warn_sec=0.2), initwatch.phase("warmup"), initwatch.phase("jit\x1b[2J"):
        initwatch.add_status_provider(lambda: "42 of 80 layers")
        record = until(lambda: caplog.records)[0]
    done.set()
    loader.join()
    first, *rest = record.getMessage().split("\n")
    assert (record.name, record.levelno) == ("initwatch", logging.WARNING)
    assert (record.rank, record.pid, record.phase) == (3, os.getpid(), ["warmup", "jit\x1b[2J"])
    assert f"rank 3 ({socket.gethostname()}, pid {os.getpid()}) {STALL} after" in first
    assert "phase warmup > jit\\x1b[2J" in first
    titles = re.findall(r'^  Thread "(.*)"', "\n".join(rest), re.M)
    assert {"MainThread", "loader\\nFORGED"} <= set(titles) and not any(
        "initwatch" in each for each in titles
    )
    assert "  status   42 of 80 layers" in rest and any("test_a_lapse_logs_one" in line for line in rest)


def test_further_periods_shrink_to_one_line_until_the_stack_changes(jobs):
    job = jobs.python("""
        import initwatch
        def first(): input()
        def second(): input()
        with initwatch.arm(0, stall_warn_sec=0.2):
            first()
            second()
            initwatch.checkpoint()
            with initwatch.pause():
                input()
    """)
    job.expect(rf"in first\n(\ninitwatch: .*{STALL}.*\n){{2}}")
    job.tell()
    job.expect("in second$")
    job.tell()
    job.expect("is making progress again after")
    job.tell()
    output = job.finish()
    assert (
        output.count(", in first\n") == output.count(", in second\n") == output.count("progress again") == 1
    )


def test_no_report_comes_before_the_period_has_passed(log):
    with initwatch.arm(0, stall_warn_sec=600, logger=log):
        began = time.monotonic()
        with initwatch.phase("short", stall_warn_sec=0.3):  # Long before the outer period.
            log.expect(STALL)
            assert time.monotonic() - began >= 0.3


def test_no_report_comes_inside_a_pause_and_one_comes_after(log):
    with initwatch.arm(0, stall_warn_sec=600, logger=log):
        with initwatch.pause(), initwatch.phase("paused", stall_warn_sec=0.05):
            time.sleep(0.5)  # Ten periods.
        with initwatch.phase("after", stall_warn_sec=0.05):
            log.expect("phase after")
    assert not log.matching("phase paused")


def test_a_checkpoint_takes_no_lock_and_wakes_nobody():
    """PR 17531: a heartbeat that woke another thread cost 12-15 % of a model's throughput."""
    import sys

    calls = []
    with initwatch.arm(0):
        sys.setprofile(
            lambda frame, event, target: calls.append(target.__name__) if event == "c_call" else None
        )
        initwatch.checkpoint()
        sys.setprofile(None)
    assert calls == ["monotonic", "setprofile"]


@both_witnesses
def test_no_stall_report_follows_disarm(log, witness):
    for round_ in range(8):
        initwatch.arm(0, stall_warn_sec=0.05, logger=log, witness=witness)
        time.sleep(0.044 + round_ * 0.002)  # Around the moment of the lapse.
        initwatch.disarm()
        count = len(log.matching(STALL))
        until(lambda: not ours())
        assert len(log.matching(STALL)) == count


def test_a_rank_that_raised_stops_logging(log):
    """PR 16973: a leader that raised kept logging."""
    with pytest.raises(KeyError), initwatch.arm(0, stall_warn_sec=0.05, logger=log):
        log.expect(STALL)
        raise KeyError
    until(lambda: not ours())
    assert not log.matching("is ready")


def test_arming_twice_starts_one_watcher_and_arming_again_works(log):
    arming = [threading.Thread(target=initwatch.arm, args=(0,)) for _ in range(4)]
    for thread in arming:
        thread.start()
    for thread in arming:
        thread.join()
    assert ours() == ["initwatch-watcher"]
    initwatch.disarm()
    with initwatch.arm(1, stall_warn_sec=0.05, logger=log):
        assert "rank 1 " in log.expect(STALL)


@pytest.mark.parametrize("environ", [{"INITWATCH_DISABLE": "1"}, {"TRTLLM_WORKER_INIT_STALL_WARN_SEC": "0"}])
def test_switched_off_it_starts_nothing(jobs, environ):
    source = """
        import initwatch, psutil
        with initwatch.arm(), initwatch.phase("load"), initwatch.pause():
            initwatch.checkpoint()
            initwatch.add_status_provider(str)
            print(psutil.Process().num_threads(), psutil.Process().children())
    """
    assert jobs.python(source, env=environ).finish() == "1 []\n"


def test_brief_logs_first_lines_only(log, monkeypatch):
    monkeypatch.setenv("INITWATCH_RANK_LOG", "brief")
    with initwatch.arm(0, stall_warn_sec=0.05, logger=log):
        assert "\n" not in log.expect(STALL)


def test_providers_that_raise_or_hang_do_not_spoil_a_report(log):
    release = threading.Event()
    with initwatch.arm(0, stall_warn_sec=0.3, logger=log):
        for provider in (lambda: 1 / 0, release.wait, lambda: "fine"):
            initwatch.add_status_provider(provider)
        record = log.expect(STALL)
        log.expect(STALL, count=3)
        assert ours().count("initwatch-provider") <= 3
        release.set()
    assert "raised ZeroDivisionError" in record and "Event.wait has not answered" in record


@both_witnesses
def test_nothing_is_left_afterwards(jobs, witness):
    job = jobs.python(f"""
        import initwatch, os, psutil
        from tests.jobs import Log, until
        def state():
            return psutil.Process().num_threads(), psutil.Process().children(), os.listdir("/proc/self/fd")
        before = state()
        for wait in (False, True, False):
            log = Log()
            with initwatch.arm(0, stall_warn_sec=0.3, witness="{witness}", logger=log):
                wait and log.expect("straggler|STALLED|PROGRESSING")
            until(lambda: state() == before, lambda: (state(), before), patience=20)
        print("clean")
    """, env={"PYTHONPATH": os.getcwd()})  # fmt: skip
    assert job.finish() == "clean\n"


def test_a_forked_child_is_unarmed_and_may_arm_itself(jobs):
    job = jobs.python("""
        import initwatch, os, time
        initwatch.arm(0, stall_warn_sec=0.3)
        if os.fork() == 0:
            with initwatch.phase("of the child"):
                initwatch.disarm()
            initwatch.arm(1, stall_warn_sec=0.3)
            while True:
                with initwatch.phase("own"):
                    time.sleep(0.5)
        input()
    """)
    job.expect(rf"rank 1 .*{STALL}.*phase own")
    job.expect(rf"(rank 0 .*{STALL}.*no phase(.|\n)*){{3}}")
    assert "of the child" not in job.output


def test_a_dump_keeps_no_local_alive(jobs):
    job = jobs.python("""
        import gc, initwatch, weakref
        gc.disable()
        class Tensor: pass
        def load():
            tensor = Tensor()
            alive = weakref.ref(tensor)
            input()
            del tensor
            return alive()
        with initwatch.arm(0, stall_warn_sec=0.1):
            print("kept:", load(), gc.isenabled(), gc.get_threshold()[0] < 10**6)
    """)
    job.expect("in load")
    job.tell()
    assert "kept: None False True" in job.finish()


def test_stacks_that_were_lost_are_logged_again(log):
    class Flaky:
        def warning(self, text):
            self.warning = log.warning
            raise OSError

    with initwatch.arm(0, stall_warn_sec=0.1, logger=Flaky()):
        log.expect('Thread "MainThread"')


def test_a_logger_with_a_warning_method_of_its_own_is_called(log):
    logger = type("Own", (logging.Logger,), {"warning": lambda self, text: log.warning(text)})("own")
    with initwatch.arm(0, stall_warn_sec=0.05, logger=logger):
        log.expect(STALL)


def test_a_second_arm_with_a_ticket_keeps_the_rank_and_the_outer_with():
    with initwatch.Monitor(4) as monitor:
        with initwatch.arm(3):
            initwatch.arm(monitor=monitor.ticket)
        until(lambda: monitor.poll().to_dict()["ranks"][3]["ready"])
