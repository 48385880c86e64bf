"""The two examples, run as their docstrings say."""

import importlib.util
import re

import pytest

from tests.integrations.watched import PYTHON, events, free_port, report, run
from tests.jobs import ROOT
from tests.namespaces import two_hosts


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"{module} is not installed")


def test_the_ray_hook_starts_nothing_in_a_worker_that_joins_no_group(jobs):
    source = """
        import initwatch, pickle, psutil, sys
        pickle.loads(pickle.dumps(initwatch.ray_setup_hook))()
        initwatch.ray_setup_hook()
        print(psutil.Process().num_threads(), psutil.Process().children(), {"ray", "torch"} & set(sys.modules))
    """
    # As under `srun ray start`.
    assert jobs.python(source, env={"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}).finish() == "1 [] set()\n"
    assert "INITWATCH_STALL_WARN_SEC" in jobs.python(source, env={"INITWATCH_STALL_WARN_SEC": "nan"}).finish(
        1
    )


@pytest.mark.parametrize(("node", "actor", "rank"), [({}, "RANK=1", "1"), ({"RANK": 1}, "", "None")])
def test_the_ray_hook_takes_an_actors_rank_but_not_the_nodes(jobs, node, actor, rank):
    source = "import initwatch; initwatch.ray_setup_hook()\n"
    source += "print(getattr(initwatch._inprocess.api.current(), 'rank', None))"
    assert (
        jobs.start("sh", "-c", f'{actor} "$@"; exit', "sh", PYTHON, "-c", source, env=node).finish()
        == f"{rank}\n"
    )


@pytest.mark.system
@needs("ray")
def test_ray_actors_are_armed_by_the_hook(jobs):
    with two_hosts() as hosts:
        job = jobs.start(*hosts.a.prefix, PYTHON, ROOT / "examples/ray_actors.py")
        output = job.finish()
    assert re.search(r"STALLED: rank 1 is stuck at ray_actors.py:\d+", output)
    assert re.search(r"waiting +rank 0 in barrier", output)
    assert "state: ready" in output


@pytest.mark.system
@pytest.mark.timeout(400)  # It may download the model.
@needs("transformers")
def test_a_hugging_face_model_loads_on_two_ranks_unmodified(jobs):
    example = ROOT / "examples/hf_two_ranks.py"
    torchrun = ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    output = run(jobs, *torchrun, example, period=600, env={"HF_HUB_DISABLE_TELEMETRY": 1}).finish(
        patience=380
    )
    assert "rank 0: 'The job hung because " in output
    assert "rank 1: 'At three in the morning" in output
    assert "initwatch:" not in output
    assert [each["ready"] for each in report(jobs)["ranks"]] == [True, True]
    names = {event["name"] for event in events(jobs, "phase")}
    assert "init_process_group" in names
    assert any(name.startswith("import transformers") for name in names)
