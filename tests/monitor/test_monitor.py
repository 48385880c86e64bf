"""The monitor, with real ranks."""

import json
import os
import signal
import stat

import pytest

import initwatch
from tests.corpus.hangs import free_ports
from tests.jobs import PATIENCE, running, until, verdict

INCOMPLETE = "initialization has not completed after"
TOLD = """
    import initwatch
    with initwatch.arm():
        print("armed")
        exec(input())
    print("ready")
    exec(input())
"""


def liveness(monitor):
    return [rank["liveness"] for rank in monitor.poll(0.02).to_dict()["ranks"]]


def started(jobs, monitor, count, source=TOLD):
    ranks = jobs.ranks(source, count, env=monitor.env())
    until(lambda: "unseen" not in liveness(monitor))
    return ranks


def failure(monitor):
    assert monitor.poll(PATIENCE).state == "failed"
    with pytest.raises(initwatch.StartupFailed) as raised:
        monitor.wait()
    return raised.value, [
        (each["cause"], each["culprits"]) for each in raised.value.report.to_dict()["findings"]
    ]


@pytest.mark.parametrize("witness", ["process", "thread"])
@pytest.mark.parametrize("leave", ["pass", "import os; os._exit(0)"])
def test_ranks_that_arm_disarm_and_exit_at_once_are_counted_ready(jobs, log, witness, leave):
    with initwatch.Monitor(3, logger=log) as monitor:
        source = f"import initwatch\ninitwatch.arm()\ninitwatch.disarm()\n{leave}"
        ranks = jobs.ranks(source, 3, env={**monitor.env(), "INITWATCH_WITNESS": witness})
        assert monitor.poll(PATIENCE).state == monitor.wait().state == "ready"
    assert log.records == [] and all(rank.finish() is not None for rank in ranks)


def test_a_slow_healthy_startup_is_reported_throughout_and_finishes_untouched(jobs, log):
    """PR 16973: a startup deadline ended a healthy cold start."""
    source = """
        import initwatch, select, sys
        with initwatch.arm(), initwatch.phase("load"):
            while not select.select([sys.stdin], [], [], 0.02)[0]:
                initwatch.checkpoint()
    """
    with initwatch.Monitor(2, stall_warn_sec=0.5, logger=log) as monitor:
        fast, slow = started(jobs, monitor, 2, source)
        fast.tell()
        log.expect("PROGRESSING: rank 1 is slow.*checkpoint", count=6)
        assert monitor.poll().state == "progressing"
        slow.tell()
        assert monitor.wait().state == "ready"
    assert "initialization completed" in log.records[-1]
    assert sum("\n" in record for record in log.matching("PROGRESSING: rank 1 is")) == 1
    slow.finish()


def test_a_straggler_is_named_and_the_clearing_is_said(jobs, log):
    with initwatch.Monitor(3, stall_warn_sec=0.5, logger=log) as monitor:
        ranks = started(jobs, monitor, 3)
        for rank in (0, 2):
            ranks[rank].tell("pass")
        verdict(monitor, "straggler", [1])
        record = log.expect(f"{INCOMPLETE}.*STALLED: rank 1 ")
        assert f"pid {ranks[1].pid}" in record.split("\n")[1] and "exec(input())" in record
        ranks[1].tell("import time; [(initwatch.checkpoint(), time.sleep(0.02)) for _ in range(9999)]")
        log.expect("The stall has cleared. PROGRESSING")


def test_a_death_ends_the_wait_although_a_forked_child_lives_on(jobs, log):
    with initwatch.Monitor(2, logger=log) as monitor:
        ranks = started(jobs, monitor, 2)
        ranks[1].tell("import os, time; os.fork() or time.sleep(600); os.kill(os.getpid(), 9)")
        error, findings = failure(monitor)
    assert findings == [("died", [1])] and "rank 1 died: killed by SIGKILL" in str(error)
    assert len(log.matching(f"{INCOMPLETE}.*FAILED")) == 1 and ranks[0].popen.poll() is None


def test_a_ready_rank_killed_before_the_others_is_a_death_but_a_clean_exit_is_not(jobs, log):
    with initwatch.Monitor(3, logger=log) as monitor:
        ranks = started(jobs, monitor, 3)
        ranks[1].tell("pass\npass")
        until(lambda: liveness(monitor)[1] == "dead")
        assert monitor.poll().state == "starting"
        ranks[2].tell("pass")
        ranks[2].expect("ready")
        ranks[2].popen.kill()
        assert failure(monitor)[1] == [("died", [2])]


@pytest.mark.parametrize("leave", ["os._exit(0)", "sys.exit(3)"])
def test_a_rank_that_exits_while_armed_has_died(jobs, log, leave):
    with initwatch.Monitor(1, logger=log) as monitor:
        jobs.python(f"import initwatch, os, sys\ninitwatch.arm()\n{leave}", env=monitor.env())
        error, findings = failure(monitor)
    assert findings == [("died", [0])] and "died" in str(error)


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    with initwatch.arm(): load()\nexcept OSError: input()",
        "initwatch.arm()\ntry: load()\nexcept OSError as error: initwatch.fail(error); input()",
        "initwatch.arm()\nthreading.Thread(target=input).start()\nload()",
        "initwatch.arm()\nsys.excepthook = sys.__excepthook__\nload()",
    ],
    ids=["with", "fail", "bare and lingering", "bare under another excepthook"],
)
def test_a_rank_that_raises_has_failed_with_its_traceback(jobs, log, source):
    prelude = "import initwatch, sys, threading\n@initwatch.phase('weights')\n"
    prelude += "def load(): raise OSError('no\\nconfig')\n"
    with initwatch.Monitor(2, logger=log) as monitor:
        jobs.python(prelude + source, env={**monitor.env(), "RANK": 1})
        error, findings = failure(monitor)
    assert findings == [("failed", [1])] and "OSError: no\\nconfig" in str(error)
    assert "line 3, in load" in log.records[0] and "phase weights" in log.records[0]


def test_leaving_by_an_exception_after_disarm_reports_nothing(jobs):
    with initwatch.Monitor(2) as monitor:
        ranks = started(jobs, monitor, 2)
        ranks[0].tell("initwatch.disarm(); 1 / 0")
        until(lambda: liveness(monitor)[0] == "dead")
        ranks[1].tell("pass")
        assert monitor.wait().state == "ready"


def test_no_news_from_the_host_proves_nothing(log):
    """PR 16973: "0/0 futures running" was taken for proof of life."""
    with initwatch.Monitor(2, stall_warn_sec=0.1, error_check=lambda: None, logger=log) as monitor:
        verdict(monitor, "never_started", [0, 1])
        assert liveness(monitor) == ["unseen", "unseen"]


def test_the_hosts_own_error_and_ready_signals_end_the_wait(log):
    import threading

    errors, callers = [None, KeyError("only once"), None], set()

    def check():
        callers.add(threading.current_thread())
        return errors.pop() if errors else None

    with initwatch.Monitor(2, error_check=check, logger=log) as monitor:
        error, findings = failure(monitor)
    assert findings == [("failed", [])] and isinstance(error.__cause__, KeyError)
    assert callers == {threading.current_thread()} and "only once" in log.records[0]
    with initwatch.Monitor(2, ready_check=iter([False, False, True]).__next__) as monitor:
        assert monitor.wait().state == "ready"


def test_a_ready_signal_that_cannot_be_delivered_is_logged_and_retried(jobs, monkeypatch):
    """PR 16973: the leader's ready signal was lost in silence. Here the rank starts before the monitor."""
    address = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    job = jobs.python(TOLD, env={"INITWATCH_MONITOR": address, "INITWATCH_TOKEN": "shared"})
    job.tell("pass")
    job.expect("ready signal of rank 0 could not be delivered")
    job.expect("^ready$")
    witness = job.witness()
    monkeypatch.setenv("INITWATCH_TOKEN", "shared")
    with initwatch.Monitor(1, listen=address) as monitor:
        assert monitor.poll(PATIENCE).state == "ready"
        until(lambda: not job.popen.poll() and not witness.is_running(), "the witness to be reaped")


def test_a_rank_outlives_the_monitor_and_reports_for_itself(jobs):
    with initwatch.Monitor(1, stall_warn_sec=0.3) as monitor:
        (job,) = started(jobs, monitor, 1)
    job.expect("has not finished initialization.*STALLED")
    job.tell("pass\npass")
    job.finish()


def test_a_ticket_serves_a_worker_that_was_started_first(jobs):
    job = jobs.python("import initwatch\nwith initwatch.arm(monitor=input()):\n    input()")
    with initwatch.Monitor(1, stall_warn_sec=0.3) as monitor:
        job.tell(monitor.ticket)
        job.expect("has not finished initialization")  # With the monitor's period.
        job.tell()
        assert monitor.poll(PATIENCE).state == "ready"


def test_env_carries_both_spellings_and_either_suffices(jobs):
    with initwatch.Monitor(1, stall_warn_sec="10m") as monitor:
        environ = monitor.env()
        assert environ["INITWATCH_STALL_WARN_SEC"] == environ["TRTLLM_INITWATCH_STALL_WARN_SEC"] == "600.0"
        forwarded = {name: value for name, value in environ.items() if name.startswith("TRTLLM")}
        jobs.python("import initwatch\nwith initwatch.arm(): pass", env=forwarded)
        assert monitor.poll(PATIENCE).state == "ready"


def test_with_no_period_it_still_learns_of_death(jobs, log):
    with initwatch.Monitor(1, stall_warn_sec=0, logger=log) as monitor:
        (job,) = started(jobs, monitor, 1)
        job.popen.terminate()
        assert failure(monitor)[1] == [("died", [0])]
    assert len(log.records) == 1 and "SIGTERM" in log.records[0]


def test_disabled_it_relies_on_the_hosts_checks_and_says_so(monkeypatch, log):
    monkeypatch.setenv("INITWATCH_DISABLE", "1")
    with initwatch.Monitor(2, ready_check=iter([False, True]).__next__, logger=log) as monitor:
        assert monitor.env()["INITWATCH_DISABLE"] == "1" and monitor.wait().state == "ready"
    assert "relies on the host's checks alone" in log.records[0]


def test_an_exception_that_leaves_the_with_is_the_failure_and_stays_as_it_is(log):
    class Unprintable(Exception):
        def __str__(self):
            raise AttributeError

    with pytest.raises(Unprintable), initwatch.Monitor(1, logger=log):
        raise Unprintable
    log.expect("FAILED: the host reports .*Unprintable")


@pytest.mark.parametrize("error_check", [None, lambda: None])
def test_a_wait_that_cannot_learn_of_readiness_neither_returns_nor_hangs(monkeypatch, log, error_check):
    monkeypatch.setenv("INITWATCH_DISABLE", "1")
    with initwatch.Monitor(2, error_check=error_check, logger=log) as monitor:
        with pytest.raises(RuntimeError, match=r"cannot tell .*INITWATCH_DISABLE.* ready_check"):
            monitor.wait()


@pytest.mark.parametrize(
    ("setting", "arguments"),
    [
        (
            {
                "INITWATCH_STALL_WARN_SEC": "soon",
                "INITWATCH_WITNESS": "maybe",
                "INITWATCH_MONITOR": "nowhere",
            },
            {},
        ),
        ({"INITWATCH_REPORT_DIR": "/dev/null/x"}, {}),
        ({}, {"stall_warn_sec": "nan", "listen": "nowhere"}),
    ],
)
def test_disabled_it_minds_no_wrong_setting(monkeypatch, log, setting, arguments):
    for name, value in {"INITWATCH_DISABLE": "1", **setting}.items():
        monkeypatch.setenv(name, value)
    with initwatch.Monitor(1, ready_check=lambda: True, logger=log, **arguments) as monitor:
        with initwatch.arm(0), initwatch.phase("load", stall_warn_sec="soon"):
            assert monitor.wait().state == "ready"


@pytest.mark.parametrize("fault", ["time.sleep(600)", "1 / 0"])
def test_a_handler_or_provider_that_hangs_or_raises_does_not_stop_reports(jobs, log, fault):
    source = f"""
        import initwatch, logging, time
        class Broken(logging.Handler):
            def emit(self, record): {fault}
            def createLock(self): self.lock = None
            def handle(self, record): self.emit(record)
        logging.getLogger("initwatch").addHandler(Broken())
        def later(): input()
        with initwatch.arm():
            initwatch.add_status_provider(lambda: {fault})
            input()
            later()
    """
    with initwatch.Monitor(1, stall_warn_sec=0.3, logger=log) as monitor:
        job = jobs.python(source, env=monitor.env())
        log.expect("STALLED: rank 0 is stuck", count=3)
        job.tell()
        log.expect("in later")
        job.tell()
        assert monitor.poll(PATIENCE).state == "ready"
        job.finish()


def test_the_report_folder_is_private_current_and_free_of_the_token(jobs, log, tmp_path):
    folder = tmp_path / "reports" / "today"
    with initwatch.Monitor(2, stall_warn_sec=0.3, report_dir=folder, logger=log) as monitor:
        ranks = started(jobs, monitor, 2)
        ranks[0].tell("with initwatch.phase('load'): pass")
        expected = verdict(monitor, "straggler", [1])["ranks"]
        until(lambda: json.loads((folder / "report.json").read_text())["ranks"] == expected)
        command_lines = " ".join(word for process in jobs.survivors() for word in process.cmdline())
        ranks[1].popen.send_signal(signal.SIGKILL)
        failure(monitor)
        token = monitor.env()["INITWATCH_TOKEN"]
    assert json.loads((folder / "report.json").read_text())["state"] == "failed"
    events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    assert {"start", "armed", "phase", "ready", "exited", "verdict"} == {each["event"] for each in events}
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    everything = [
        command_lines,
        *log.records,
        ranks[0].output,
        *(path.read_text() for path in folder.iterdir()),
    ]
    assert not any(token in text for text in everything)


def test_witnesses_leave_when_the_startup_is_over(jobs):
    with initwatch.Monitor(2) as monitor:
        ranks = started(jobs, monitor, 2)
        witnesses = [rank.witness() for rank in ranks]
        ranks[0].tell("pass")
        until(lambda: monitor.poll().to_dict()["ranks"][0]["ready"])
        assert running(witnesses[0])
        ranks[1].tell("pass")
        monitor.wait()
        until(lambda: not any(witness.is_running() for witness in witnesses), "the witnesses to be reaped")


def test_it_refuses_a_world_beyond_the_hard_limit_on_descriptors_and_changes_no_limit(jobs):
    job = jobs.python("""
        import resource, initwatch
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 4096))
        try:
            initwatch.Monitor(2000).close()
            initwatch.Monitor(4090)
        except ValueError as error:
            print(error, resource.getrlimit(resource.RLIMIT_NOFILE))
    """)
    assert "world_size=4090" in job.finish() and "`initwatch monitor` (256, 4096)" in job.output


def test_forked_workers_and_a_closed_monitor_leave_nothing_behind(jobs):
    job = jobs.python("""
        import initwatch, multiprocessing, os, psutil
        from tests.jobs import until
        def work(rank, ticket):
            with initwatch.arm(rank, monitor=ticket): pass
        before = len(os.listdir("/proc/self/fd"))
        with initwatch.Monitor(2) as monitor:
            Process = multiprocessing.get_context("fork").Process
            workers = [Process(target=work, args=(rank, monitor.ticket)) for rank in (0, 1)]
            for worker in workers: worker.start()
            print(monitor.wait().state)
        for worker in workers: worker.join(), worker.close()
        until(lambda: (psutil.Process().num_threads(), len(os.listdir("/proc/self/fd"))) == (1, before), patience=20)
    """, env={"PYTHONPATH": os.getcwd(), "PYTHONWARNINGS": "ignore"})  # fmt: skip
    assert job.finish().endswith("ready\n")


def test_a_death_just_after_arming_again_is_a_death(jobs, log):
    source = "import initwatch, os\nwith initwatch.arm(0): pass\ninitwatch.arm(0)\nos.kill(os.getpid(), 9)"
    with initwatch.Monitor(2, logger=log) as monitor:
        jobs.python(source, env=monitor.env())
        assert failure(monitor)[1] == [("died", [0])]


def test_an_error_that_the_host_returns_as_the_ranks_become_ready_is_not_lost(jobs, log):
    def check():
        jobs.python("import initwatch\nwith initwatch.arm(0): pass", env=monitor.env())
        until(lambda: monitor._world.over)
        return KeyError("only once")

    with initwatch.Monitor(1, error_check=check, logger=log) as monitor:
        assert failure(monitor)[1] == [("failed", [])]


def test_the_witness_leaves_when_the_monitor_has_closed(jobs):
    with initwatch.Monitor(2) as monitor:
        job = jobs.python(TOLD, env=monitor.env())
        until(lambda: liveness(monitor)[0] == "alive")
    witness = job.witness()
    job.tell("pass")
    until(lambda: not witness.is_running())
    assert job.popen.poll() is None


def test_a_phase_with_a_shorter_period_is_reported_at_once_with_those_who_wait(jobs, log):
    source = """
        import initwatch, os, time
        def barrier():
            while True: time.sleep(0.05)
        with initwatch.arm():
            os.environ["RANK"] == "0" and barrier()
            with initwatch.phase("load", stall_warn_sec=0.3): input()
    """
    with initwatch.Monitor(2, stall_warn_sec=600, logger=log) as monitor:
        started(jobs, monitor, 2, source)
        assert "phase load" in log.expect("STALLED: rank 1 is stuck")
        until(lambda: monitor.poll().to_dict()["findings"][0]["waiting"] == [0])
