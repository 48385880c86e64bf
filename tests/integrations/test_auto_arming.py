"""Who is a rank, and what shows as a phase. Shell scripts stand in for launchers here."""

import pickle
import re

import pytest

import initwatch
from initwatch._monitor.session import Session
from tests.integrations.watched import (
    HOLD,
    PYTHON,
    events,
    release,
    report,
    run,
    straggles_then_finishes,
    verdict,
)
from tests.jobs import until

LONE = {"RANK": 0, "WORLD_SIZE": 1}
SAY = "import initwatch._inprocess.api as a; print(getattr(a.current(), 'rank', None), flush=True)"


def two_ranks(jobs, *programs, **options):
    steps = "; ".join(f"{PYTHON} {jobs.script(source)}" for source in programs)
    return run(
        jobs, "sh", "-c", f"for r in 0 1; do (export RANK=$r WORLD_SIZE=2; {steps}) & done; wait", **options
    )


@pytest.mark.parametrize(
    ("env", "options", "rank"),
    [
        ({}, [], "None"),
        ({}, ["--world-size", 1], "0"),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, [], "None"),
        ({"SLURM_PROCID": 3, "SLURM_STEP_NUM_TASKS": 8}, [], "3"),
    ],
)
def test_the_rank_comes_from_the_launchers_variables(jobs, env, options, rank):
    assert run(jobs, PYTHON, "-c", SAY, period=60, env=env, options=options).finish() == f"{rank}\n"


@pytest.mark.parametrize("name", ["arm", "checkpoint", "HangDetector", "ray_setup_hook", "file_lock"])
def test_a_public_name_can_be_unpickled_before_the_package_is_imported(jobs, name):
    pickled = pickle.dumps(getattr(initwatch, name))
    source = f"import pickle; found = pickle.loads({pickled!r}); import initwatch; assert found is initwatch.{name}"
    assert run(jobs, PYTHON, "-c", source, period=60).finish() == ""


def test_a_ranks_helpers_are_not_ranks_but_what_it_execs_is(jobs):
    source = f"""if True:
        import multiprocessing, os, subprocess, sys
        if __name__ == "__main__":
            os.environ.update(RANK=os.environ["PMI_RANK"], LOCAL_RANK="0")
            subprocess.run([sys.executable, "-c", {SAY!r}])
            for method in ("fork", "spawn"):
                helper = multiprocessing.get_context(method).Process(target=exec, args=({SAY!r}, {{}}))
                helper.start()
                helper.join()
            os.execv(sys.executable, [sys.executable, "-c", {SAY!r}])
    """
    job = run(jobs, PYTHON, "-Wignore", jobs.script(source), period=60, env={"PMI_RANK": 0, "PMI_SIZE": 1})
    assert job.finish().split() == ["None", "None", "None", "0"]
    assert len({event["pid"] for event in events(jobs, "armed")}) == 1
    assert report(jobs)["state"] == "ready"


def test_a_launcher_that_is_not_known_gives_way_to_its_workers(jobs):
    worker = jobs.script(
        f"{HOLD}\nimport initwatch\nhold() if os.environ['RANK'] == '1' else initwatch.disarm()"
    )
    launcher = f"""if True:
        import os, subprocess, sys
        env = lambda rank: dict(os.environ, RANK=str(rank), WORLD_SIZE="3")
        for each in [subprocess.Popen([sys.executable, "{worker}"], env=env(rank)) for rank in range(3)]:
            each.wait()
    """
    step = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_ID": 0}
    job = run(jobs, PYTHON, "-c", launcher, env=step)
    assert verdict(jobs, "straggler", [1])["world_size"] == 3
    release(job)
    job.finish()
    assert report(jobs)["state"] == "ready"


def test_a_child_of_lightnings_launcher_is_a_rank_from_its_first_line(jobs):
    (package := jobs.folder / "torch/distributed").mkdir(parents=True)
    (package / "distributed_c10d.py").write_text(
        "def init_process_group(rank, world_size, peer): peer.wait()\ndef new_group(): pass"
    )
    source = f"""{HOLD}
import subprocess, sys
if "LOCAL_RANK" in os.environ:
    sys.exit(hold())
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", NODE_RANK="0", LOCAL_RANK="0", WORLD_SIZE="2")
child = subprocess.Popen([sys.executable, __file__], env=dict(os.environ, LOCAL_RANK="1"))
from torch.distributed.distributed_c10d import init_process_group
init_process_group(rank=0, world_size=2, peer=child)
"""
    (jobs.folder / "torch/__init__.py").touch()
    straggles_then_finishes(jobs, job := run(jobs, PYTHON, jobs.script(source)))
    assert re.search(r"line \d+, in hold", job.output)
    assert not (jobs.folder / "report/worlds").exists()


def test_a_task_may_run_one_python_program_after_another(jobs):
    job = two_ranks(jobs, "pass", f"{HOLD}\nif os.environ['RANK'] == '1': hold()")
    pid = int(job.expect(r"holding (\d+)")[1])
    until(lambda: [each["pid"] for each in report(jobs)["ranks"]][1:] == [pid], "the second program")
    verdict(jobs, "straggler", [1])
    release(job)
    job.finish()
    assert report(jobs)["state"] == "ready"


def test_a_long_import_is_a_phase_and_only_the_monitor_logs(jobs):
    (jobs.folder / "engine.py").write_text("import colorsys, kernels")
    (jobs.folder / "kernels.py").write_text(f"{HOLD}\nif os.environ['RANK'] == '1': hold()")
    job = two_ranks(jobs, "import engine")
    assert verdict(jobs, "straggler", [1])["ranks"][1]["phase"] == ["import engine", "import kernels"]
    job.expect("STALLED: rank 1 .* in phase import engine > import kernels")
    job.expect(r'kernels.py", line \d+, in hold')
    release(job)
    assert "has not finished" not in job.finish()
    phases = {event["name"] for event in events(jobs, "phase") if event["rank"] == 1}
    assert {"import engine", "import kernels"} <= phases


def test_retrying_a_missing_import_is_no_progress(jobs):
    source = """if True:
        import os, time
        while os.environ["RANK"] == "1":
            try:
                import not_built_yet
            except ImportError:
                time.sleep(0.05)
    """
    two_ranks(jobs, source, period=0.5)
    assert verdict(jobs, "straggler", [1])["state"] == "stalled"


@pytest.mark.parametrize(
    ("ending", "cause", "told"),
    [
        ("raise KeyError('weights')", "failed", "KeyError: 'weights'"),
        ("os.kill(os.getpid(), 9)", "died", "SIGKILL"),
    ],
)
def test_a_rank_that_ends_badly_is_reported_before_the_command_returns(jobs, ending, cause, told):
    job = run(jobs, PYTHON, "-c", f"import os; {ending}", period=60, env=LONE)
    job.popen.wait(60)
    (finding,) = report(jobs)["findings"]
    assert (finding["cause"], finding["culprits"]) == (cause, [0])
    job.expect(f"FAILED: rank 0 .*{told}")


@pytest.mark.parametrize("witness", ["process", "thread"])
def test_a_rank_is_ready_when_it_disarms(jobs, witness):
    source = "import initwatch; initwatch.disarm(); input(); raise SystemExit(5)"
    job = run(jobs, PYTHON, "-c", source, period=60, env={**LONE, "INITWATCH_WITNESS": witness})
    until(lambda: report(jobs)["state"] == "ready", "readiness")
    job.tell()
    assert job.finish(5) == ""


def test_a_job_that_arms_itself_is_one_world(jobs):
    source = f"""{HOLD}
import initwatch
with initwatch.arm(), initwatch.phase("load"):
    os.environ["RANK"] == "1" and hold()
"""
    job = two_ranks(jobs, source)
    assert verdict(jobs, "straggler", [1])["ranks"][1]["phase"] == ["load"]
    release(job)
    job.finish()
    assert report(jobs)["state"] == "ready"
    assert not (jobs.folder / "report/worlds").exists()


def test_a_wrong_setting_inside_the_job_costs_one_line(jobs):
    job = run(jobs, "env", "INITWATCH_WITNESS=maybe", PYTHON, "-c", "print('ran')", env=LONE, period=600)
    notice, ran = sorted(filter(None, job.finish().splitlines()))
    assert "INITWATCH_WITNESS='maybe'" in notice
    assert ran == "ran"


def test_a_session_answers_before_any_period_has_passed(jobs):
    with Session(600) as session:
        assert session.ask() == []
        ranks = jobs.ranks(f"{HOLD}\nif os.environ['RANK'] == '1': hold()", 2, env=session.env({}))
        ranks[0].finish()
        ranks[1].expect("holding")

        def told():
            return [
                (each.cause, each.culprits, each.provisional) for r in session.ask() for each in r.findings
            ]

        until(lambda: told() == [("straggler", [1], True)], told)
    release(ranks[1])
    assert "initwatch" not in ranks[1].finish()
