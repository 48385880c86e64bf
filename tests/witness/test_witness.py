"""The witness reports for a rank that cannot, and stays out of its way."""

import fcntl
import json
import os
import signal
import sys
import time

import pytest

import initwatch
from initwatch._inprocess import stacks
from initwatch._inprocess.shared_state import ENDED_AT, ENDED_BY, FAILED_AT, SharedState
from initwatch._model.evidence import Snapshot
from initwatch._witness.snapshot_builder import SnapshotBuilder
from tests.jobs import PATIENCE, running, until, verdict

FREEZES = {"gil_held": "ctypes.PyDLL(None).sleep(600)", "stopped": "signal.raise_signal(signal.SIGSTOP)"}
FROZEN = """
    import ctypes, signal, initwatch
    def wedge(): {}
    initwatch.arm(0, stall_warn_sec=0.5)
    with initwatch.phase("weights"):
        wedge()
"""
WAITS = "import initwatch\nwith initwatch.arm():\n    print('armed')\n    input()"


@pytest.mark.parametrize("cause", FREEZES)
def test_a_frozen_rank_is_reported_by_its_witness_without_a_monitor(jobs, cause):
    job = jobs.python(FROZEN.format(FREEZES[cause]))
    job.expect(rf"rank 0 \(.*, pid {job.pid}\) has not finished initialization .*phase weights.*STALLED")
    job.expect(rf"cause    {cause}(.|\n)*line 3, in wedge")


@pytest.mark.parametrize("cause", FREEZES)
def test_a_frozen_rank_is_reported_by_its_witness_to_the_monitor(jobs, log, cause):
    with initwatch.Monitor(1, stall_warn_sec=0.5, logger=log) as monitor:
        job = jobs.python(FROZEN.format(FREEZES[cause]), env=monitor.env())
        (rank,) = verdict(monitor, cause, [0])["ranks"]
        assert "line 3, in wedge" in log.expect(f"cause    {cause}")
    liveness = "frozen" if cause == "gil_held" else "stopped"
    assert (rank["pid"], rank["phase"], rank["liveness"]) == (job.pid, ["weights"], liveness)


def test_without_a_monitor_a_ranks_own_report_names_the_locks_holder(jobs, tmp_path):
    with open(tmp_path / "cache.lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        job = jobs.python("""
            import filelock, initwatch
            with initwatch.arm(0, stall_warn_sec=1), filelock.FileLock("cache.lock"):
                pass
        """)
        job.expect(rf"has not finished initialization.*(cache.lock, held by|whose holder,) pid {os.getpid()}")
    job.finish()


def test_without_a_monitor_a_killed_rank_gets_one_line(jobs):
    job = jobs.python(WAITS)
    witness = job.witness()
    job.expect("armed")
    job.popen.kill()
    assert job.finish(-signal.SIGKILL).count("rank 0 died: killed by SIGKILL") == 1
    until(lambda: not running(witness))


def test_it_inherits_nothing(jobs, tmp_path):
    job = jobs.python("""
        import fcntl, os, initwatch
        lock = open("cache.lock", "w")
        os.set_inheritable(lock.fileno(), True)
        os.dup2(lock.fileno(), 900)
        fcntl.flock(lock, fcntl.LOCK_EX)
        initwatch.arm(0)
        lock.close(), os.close(900)
        fcntl.flock(open("cache.lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        print("free")
        input()
    """, env={"LD_PRELOAD": "", "RANK": 0, "PYTHONPATH": tmp_path, "INITWATCH_TOKEN": "hunter2"})  # fmt: skip
    job.expect("free")
    witness = job.witness()
    assert not {"LD_PRELOAD", "RANK", "PYTHONPATH", "INITWATCH_TOKEN"} & witness.environ().keys()
    assert os.readlink(f"/proc/{witness.pid}/fd/1") == os.devnull


def test_the_jobs_own_modules_do_not_shadow_its_libraries(jobs, tmp_path):
    for name in ("queue", "msgspec", "zmq"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit")
    with initwatch.Monitor(1) as monitor:
        jobs.python("import initwatch; initwatch.arm(0); initwatch.disarm()", env=monitor.env())
        assert monitor.poll(PATIENCE).state == "ready"


def test_a_dead_witness_is_replaced_once_and_ready_still_arrives(jobs):
    with initwatch.Monitor(1) as monitor:
        job = jobs.python(f"{WAITS}\ninput()", env=monitor.env())  # An exit waits only so long for a witness.
        job.witness().kill()
        job.expect("lost its witness, and started another")
        job.witness().kill()
        job.expect("lost its witness for good")
        job.tell()
        assert monitor.poll(PATIENCE).state == "ready"
        job.tell()
        lines = job.finish().splitlines()
    assert len([line for line in lines if "initwatch:" in line and "is sent again" not in line]) == 2


def test_a_stopped_witness_is_unreachable_not_dead_and_ready_still_arrives(jobs, log):
    with initwatch.Monitor(1, stall_warn_sec=0.5, logger=log) as monitor:
        job = jobs.python(WAITS, env=monitor.env())
        verdict(monitor, "straggler")
        witness = job.witness()
        witness.suspend()
        assert verdict(monitor, "unreachable", [0])["ranks"][0]["liveness"] == "unreachable"
        job.tell()
        assert monitor.poll(PATIENCE).state == "ready"
        job.finish()
    until(lambda: not running(witness))


def test_a_subreaper_that_waits_for_all_its_children_is_not_held_up(jobs):
    job = jobs.python("""
        import ctypes, os, initwatch
        ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
        with initwatch.arm(0):
            try:
                while True: os.wait()
            except ChildProcessError:
                print("no children left")
    """)
    assert job.finish() == "no children left\n"


def test_where_no_child_can_start_it_is_a_thread_and_says_what_it_cannot_see(jobs, log):
    source = "import sys, psutil, initwatch\nsys.executable = '/opt/server'\ninitwatch.arm(0)\n"
    with initwatch.Monitor(1, stall_warn_sec=0.5, logger=log) as monitor:
        job = jobs.python(source + "print(psutil.Process().children())\ninput()", env=monitor.env())
        evidence = verdict(monitor, "straggler", [0])["findings"][0]["evidence"]
    job.expect(r"^\[\]$")
    assert any("the witness is a thread, so it cannot see" in line for line in evidence)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "stopped")])
def test_on_its_own_host_the_monitor_sees_what_a_thread_cannot(jobs, log, number, cause):
    with initwatch.Monitor(1, stall_warn_sec=0.5, logger=log) as monitor:
        job = jobs.python(WAITS, env={**monitor.env(), "INITWATCH_WITNESS": "thread"})
        verdict(monitor, "straggler")
        job.popen.send_signal(number)
        assert verdict(monitor, cause, [0])


def test_a_source_that_meets_a_fault_of_ours_loses_only_its_own_reading(jobs, log):
    source = """
        import time, initwatch, initwatch._sources.system.procfs as procfs
        procfs.totals = lambda pid: {}["rchar"]
        with initwatch.arm(0, witness="thread"): time.sleep(600)
    """
    with initwatch.Monitor(1, stall_warn_sec=0.5, logger=log) as monitor:
        jobs.python(source, env=monitor.env())
        evidence = verdict(monitor, "straggler", [0])["findings"][0]["evidence"]
    assert "time.sleep(600)" in evidence[0]
    assert any(line.startswith("missing: ") and "KeyError('rchar')" in line for line in evidence)


def test_it_reads_the_source_of_a_program_given_with_dash_c(jobs, log):
    with initwatch.Monitor(1, stall_warn_sec=0.5, logger=log) as monitor:
        jobs.start(
            sys.executable,
            "-c",
            "import initwatch, time\ninitwatch.arm(0)\ntime.sleep(600)",
            env=monitor.env(),
        )
        assert "time.sleep(600)" in verdict(monitor, "straggler", [0])["findings"][0]["evidence"][0]


@pytest.mark.parametrize(("period", "state"), [(600, "failed"), (0.5, "stalled")])
def test_when_the_monitor_is_killed_too_the_first_witness_reports_the_death(jobs, tmp_path, period, state):
    proxy = jobs.python(f"""
        import initwatch, json
        with initwatch.Monitor(2, stall_warn_sec={period}, report_dir="report") as monitor:
            print(json.dumps(monitor.env()))
            monitor.wait()
    """)
    first, second = jobs.ranks(WAITS, 2, env=json.loads(proxy.expect("^{.*}$")[0]))

    def written():
        return json.loads((tmp_path / "report/report.json").read_text())

    until(
        lambda: (
            (tmp_path / "report/details.json").exists() and all(each["pid"] for each in written()["ranks"])
        )
    )
    until(lambda: state == "failed" or written()["state"] == "stalled")
    proxy.popen.kill()
    proxy.popen.wait()
    second.popen.kill()
    assert "FAILED: rank 1 died: killed by SIGKILL" in second.finish(None)
    until(lambda: written()["state"] == state)
    assert first.popen.poll() is None


@pytest.mark.parametrize(
    ("error", "follows_the_signal"),
    [
        (KeyboardInterrupt(), True),
        (SystemExit(1), True),
        (type("Shutdown", (SystemExit,), {})(), True),
        (type("SystemExitError", (Exception,), {})(), False),
    ],
)
def test_only_an_interrupt_is_put_down_to_a_signal_that_came_seconds_before(error, follows_the_signal):
    """The exception's type decides, whatever its name is."""
    with initwatch.arm(0):
        config = initwatch._inprocess.api.current().config
    state, now = SharedState(), time.monotonic()
    state.cells[ENDED_AT], state.cells[ENDED_BY], state.cells[FAILED_AT] = now, os.getppid(), now + 10
    builder = SnapshotBuilder(state, config, inside=False)
    builder.note_failure(stacks.failure(error, []))
    assert bool(builder.snapshot(now + 10, Snapshot(0)).ended_by) == follows_the_signal


def test_on_a_python_built_as_condas_are_it_is_still_a_process(jobs, log):
    source = """
        import os
        def spawn(*arguments, setsid=False, real=os.posix_spawn, **options):
            if setsid: raise NotImplementedError
            return real(*arguments, **options)
        os.posix_spawn = spawn
        vars(os).pop("memfd_create", None), vars(os).pop("pidfd_open", None)
        import initwatch
        with initwatch.arm(0), initwatch.phase("load"): input()
    """
    with initwatch.Monitor(1, stall_warn_sec=0.5, logger=log) as monitor:
        job = jobs.python(source, env=monitor.env())
        assert verdict(monitor, "straggler")["ranks"][0]["phase"] == ["load"]
        assert os.getpgid(job.witness().pid) != os.getpgid(job.pid)
        job.popen.kill()
        assert "SIGKILL" in verdict(monitor, "died", [0])["findings"][0]["summary"]
