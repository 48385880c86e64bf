"""TensorRT-LLM's two shapes, on real mpi4py. The package itself needs a GPU, so a stand-in has its names."""

import os
import shutil

import pytest

from tests.integrations.watched import PYTHON, events, free_port, report, run, verdict
from tests.jobs import ROOT

SHAPE = ROOT / "tests/engines/tensorrt_llm_shape"
PROXY = PYTHON, "-c", "from tensorrt_llm.executor.proxy import main; main()"
pytestmark = pytest.mark.mpi


@pytest.fixture(params=["mpich", pytest.param("Open MPI", marks=pytest.mark.system)])
def start(request, jobs):
    mpiexec, env = ["mpiexec"], {"FAULT_FOLDER": jobs.folder, "PYTHONPATH": SHAPE}
    if request.param == "Open MPI":
        if shutil.which("mpiexec.openmpi") is None:
            pytest.skip("Open MPI is not installed")
        mpiexec = ["mpiexec.openmpi", "--oversubscribe", "--mca", "btl", "self,tcp", "--mca", "pml", "ob1"]
        mpiexec += ["--mca", "btl_tcp_if_include", "lo", *["--allow-run-as-root"] * (os.geteuid() == 0)]
        env |= {"MPI4PY_LIBMPI": "libmpi.so.40", "MPI4PY_MPIABI": "openmpi"}

    def start(shape, fault, **more):
        command = (
            ["-n", 1, *PROXY]
            if shape == "spawn"
            else ["-n", 3, SHAPE / "launch", f"tcp://127.0.0.1:{free_port()}"]
        )
        return run(jobs, *mpiexec, *command, period=2, env={**env, "FAULT": fault, **more})

    return start


def finishes_once_released(jobs, job):
    (jobs.folder / "go").touch()
    assert "served" in job.finish() and report(jobs)["state"] == "ready"


@pytest.mark.parametrize(("shape", "culprit"), [("spawn", 1), ("launch", 0), ("launch", 2)])
def test_a_stuck_worker_is_named_with_its_stack(jobs, start, shape, culprit):
    job = start(shape, f"hold {culprit}")
    pid = int(job.expect(r"holding (\d+)")[1])
    stalled = verdict(jobs, "straggler", [culprit], [rank for rank in range(3) if rank != culprit])
    assert (stalled["ranks"][culprit]["pid"], stalled["ranks"][culprit]["phase"]) == (pid, ["start worker"])
    job.expect(rf"STALLED: rank {culprit} is stuck at worker.py:\d+ in phase start worker")
    finishes_once_released(jobs, job)
    assert "fabric" not in job.output


def test_rank_0_is_named_in_a_version_with_other_names(jobs, start):
    for file in SHAPE.rglob("*.py"):
        (copy := jobs.folder / "other" / file.relative_to(SHAPE)).parent.mkdir(parents=True, exist_ok=True)
        renamed = file.read_text().replace("worker_main", "work").replace("GenerationExecutor", "")
        copy.write_text(renamed.replace("serve(", "listen("))
    job = start("launch", "hold 0", PYTHONPATH=jobs.folder / "other")
    assert verdict(jobs, "straggler", [0], [1, 2])["ranks"][0]["phase"] == []
    job.expect(r"STALLED: rank 0 is stuck at worker.py")
    finishes_once_released(jobs, job)


@pytest.mark.parametrize("shape", ["spawn", "launch"])
def test_an_exception_that_the_worker_catches_is_its_failure(jobs, start, shape):
    start(shape, "raise 1").expect("FAILED: rank 1 raised MemoryError: no room for the weights")
    verdict(jobs, "failed", [1])
    assert all(
        each["culprits"] != [0] for event in events(jobs, "verdict")[-1:] for each in event["findings"]
    )
