"""What a process that is not a rank loads and records under `initwatch run`."""

import psutil
import pytest

from initwatch._base import child
from initwatch._inprocess import shared_state
from initwatch._inprocess.hooks import kill_notes
from initwatch._sources.system import procfs
from tests.integrations.unarmed import states
from tests.integrations.watched import PYTHON, events, run

AGE = "import time; time.sleep(0.3)"  # Past the age at which a process gets a state.


def test_a_short_lived_child_loads_next_to_nothing(jobs):
    show = "import sys; print(*sys.modules)"
    plain = set(jobs.start(PYTHON, "-c", show).finish().split())
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {show!r}])"
    for env in ({}, {"RANK": 0, "WORLD_SIZE": 1}):
        added = set(run(jobs, PYTHON, "-c", parent, period=60, env=env).finish().split()) - plain
        ours = {name for name in added if name.startswith("initwatch")}
        assert added - ours <= {"sitecustomize", "__future__"}
        assert len(ours) <= 12


def test_phases_are_kept_in_a_file_of_the_process_until_it_arms(jobs):
    (jobs.folder / "slow.py").write_text(AGE)
    (jobs.folder / "small.py").touch()
    (jobs.folder / "server.py").write_text("import os, slow\nprint('importing', os.getpid())\ninput()")
    source = f"""
        import os, server, initwatch
        with initwatch.phase("serve"):
            if not os.fork():
                print("forked", os.getpid()); input()
                {AGE}
                import small
                print("imported"); input()
                os._exit(0)
            os.wait()
            initwatch.arm(0, world_size=1)
            print("armed"); input()
        initwatch.disarm()
        import small
        print("ready"); input()
    """
    job = run(jobs, PYTHON, jobs.script(source), period=60)
    pid = int(job.expect(r"importing (\d+)")[1])
    (state,) = states(pid)
    assert (state.owner, state.watcher, state.open) == (pid, 0, ["import server"])
    assert [(name, end - start >= 0.3) for name, start, end in state.finished] == [("import slow", True)]
    process = psutil.Process(pid)
    assert (process.num_threads(), process.children()) == (1, [])
    assert not [each for each in process.open_files() if procfs.is_file(each.path)]

    job.tell()
    forked = int(job.expect(r"forked (\d+)")[1])
    assert states(forked) == []
    job.tell()
    job.expect("imported")
    assert [(each.owner, each.open, each.finished) for each in states(forked)] == [(forked, [], [])]
    assert [each.open for each in states(pid)] == [["serve"]]

    job.tell()
    job.expect("armed")
    assert [(each.watcher > 0, each.open) for each in states(pid)] == [(True, ["serve"])]
    job.tell()
    job.expect("ready")
    assert not [each for each in states(pid) if not each.watcher]
    job.tell()
    job.finish()
    assert {"import slow", "import server", "serve"} <= {each["name"] for each in events(jobs, "phase")}


@pytest.mark.parametrize("name", ["select", "mmap"])
def test_a_script_named_like_a_standard_module_is_not_run(jobs, name):
    (jobs.folder / f"{name}.py").write_text("print('wrong')")
    (jobs.folder / "small.py").touch()
    assert run(jobs, PYTHON, jobs.script(f"{AGE}\nimport small\nprint('ran')"), period=60).finish() == "ran\n"


@pytest.mark.parametrize("env", [{}, {"RANK": 0, "WORLD_SIZE": 1}], ids=["no rank", "rank"])
def test_a_job_that_closes_every_descriptor_keeps_its_new_ones(jobs, env):
    (jobs.folder / "small.py").touch()
    source = f"""
        {AGE}
        import os, small
        os.closerange(3, 100)
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range(4)]
        if not os.fork():
            os.write(1, b"%d\\n" % len([os.fstat(each) for each in files]))  # In one piece, beside a warning.
            os._exit(0)
        os.wait()
    """
    assert "4" in run(jobs, PYTHON, jobs.script(source), period=60, env=env).finish().splitlines()


def test_a_mapping_whose_descriptor_the_job_has_closed_leaves_that_number_alone(jobs):
    source = """
        import os
        from initwatch._base import shared_file
        from initwatch._inprocess.shared_state import SIZE, SharedState
        os.ftruncate(file := shared_file.create(), SIZE)
        state = SharedState(file)
        os.closerange(3, 100)
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range(4)]
        state.close()
        print(len([os.fstat(each) for each in files]))
    """
    assert jobs.start(PYTHON, jobs.script(source)).finish() == "4\n"


def test_a_limit_on_file_sizes_does_not_kill_the_process(jobs):
    (jobs.folder / "small.py").touch()
    source = f"""
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
        {AGE}
        import small
        print("alive")
    """
    assert run(jobs, PYTHON, "-B", jobs.script(source), period=60).finish() == "alive\n"


def test_the_constants_that_kill_notes_copies_are_equal():
    for name in ("ENDED_AT", "ENDED_BY", "OWNER", "ENDED_WITHIN_SEC"):
        assert getattr(kill_notes, name) == getattr(shared_state, name)
    assert kill_notes.PROCESS_NAME == child.PROCESS_NAME
