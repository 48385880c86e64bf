"""The engines' steps, on a stand-in that has vLLM's names. tests/engines runs the real one."""

import textwrap
from types import SimpleNamespace

import pytest

from initwatch._engines import ENGINES, vllm
from initwatch._inprocess.hooks.start import ENGINE_PACKAGES
from tests.integrations.watched import PYTHON, report, run, verdict

EXECUTOR = """
    from vllm.v1.worker.worker_base import WorkerWrapperBase
    class WorkerProc:
        def __init__(self, vllm_config, rank, distributed_init_method, worker):
            self.worker = WorkerWrapperBase()
            self.worker.init_worker(worker)
            self.worker.worker.load_model()
"""
WRAPPER = """
    class WorkerWrapperBase:
        def init_worker(self, worker):
            self.worker = worker
"""
JOB = """
    import sys
    from types import SimpleNamespace as Fields
    import initwatch._inprocess.api
    from vllm.v1.executor.multiproc_executor import WorkerProc

    class Worker:
        def load_model(self): step("load_model")
        def determine_available_memory(self): step("profile")
        def compile_or_warm_up_model(self): pass

    def step(name):
        global failing
        if name == failing:
            raise MemoryError(name)

    failing = sys.argv[1]
    parallel = Fields(distributed_executor_backend="mp", world_size=1, data_parallel_size=1, nnodes=1)
    config = Fields(parallel_config=parallel)
    try:
        worker = WorkerProc(config, 0, distributed_init_method="file:///store", worker=Worker()).worker.worker
        worker.determine_available_memory()
        worker.compile_or_warm_up_model()
        failing = "profile"
        worker.determine_available_memory()
    except MemoryError:
        print("armed" if initwatch._inprocess.api.current() else "disarmed")
"""


def install(jobs, **modules):
    for name, source in modules.items():
        path = jobs.folder / "vllm" / f"{name.replace('__', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))


@pytest.mark.parametrize(
    ("failing", "phase"),
    [("load_model", ["start worker", "weights"]), ("profile", ["profiling"]), ("later", None)],
)
def test_a_caught_exception_is_a_failure_only_during_the_startup(jobs, failing, phase):
    install(jobs, v1__executor__multiproc_executor=EXECUTOR, v1__worker__worker_base=WRAPPER)
    output = run(jobs, PYTHON, jobs.script(JOB), failing, period=60).finish()
    if phase is None:
        assert (output, report(jobs)["state"]) == ("armed\n", "ready")
    else:
        assert verdict(jobs, "failed", [0])["ranks"][0]["phase"] == phase
        assert f"MemoryError: {failing}" in output


@pytest.mark.parametrize("status", [0, 3])
def test_an_exception_in_a_process_that_is_no_rank_explains_a_failure_but_makes_none(jobs, status):
    install(jobs, v1__engine__core="class EngineCoreProc:\n def __init__(self): input(), 1 / 0")
    source = f"""
        from vllm.v1.engine.core import EngineCoreProc
        try: EngineCoreProc()
        except Exception: raise SystemExit({status})
    """
    job = run(jobs, PYTHON, jobs.script(source), period=0.5)
    job.expect("phase start core")
    job.tell()
    output = job.finish(status)
    assert (report(jobs)["state"] == "failed") == bool(status)
    if status:
        assert "raised ZeroDivisionError" in verdict(jobs, "failed", [])["findings"][0]["summary"]
        assert "in __init__" in jobs.start("initwatch", "explain", jobs.folder / "report").finish(), output


def test_what_the_users_own_code_catches_does_not_fail_its_rank(jobs):
    engine = """
        from vllm.v1.engine.core import EngineCore
        class LLMEngine:
            def __init__(self, size): EngineCore()._initialize_kv_caches(size)
    """
    core = "class EngineCore:\n def _initialize_kv_caches(self, size): 1 / size"
    install(jobs, v1__engine__llm_engine=engine, v1__engine__core=core)
    source = """
        from vllm.v1.engine.llm_engine import LLMEngine
        try: LLMEngine(0)
        except ZeroDivisionError: LLMEngine(1)
    """
    assert run(jobs, PYTHON, jobs.script(source), period=60, options=["--world-size", 1]).finish() == ""
    assert report(jobs)["state"] == "ready"


def test_another_version_runs_as_it_would_unwatched(jobs):
    core = """
        class EngineCoreProc(dict): pass
        EngineCore = None
    """
    executor = """
        class WorkerProc:
            def __init__(self, other): self.other = other
    """
    server = """
        async def build_app(): return 2
        def init_app_state(): yield 3
    """
    install(jobs, v1__engine__core=core, v1__executor__multiproc_executor=executor)
    install(jobs, entrypoints__openai__api_server=server, compilation__backends="")
    source = """
        import inspect, vllm.v1.engine.core, vllm.compilation.backends
        from vllm.entrypoints.openai.api_server import build_app, init_app_state
        from vllm.v1.executor.multiproc_executor import WorkerProc
        print(WorkerProc(1).other, inspect.signature(WorkerProc), inspect.iscoroutinefunction(build_app))
        print(*init_app_state(), vllm.v1.engine.core.EngineCoreProc(a=4))
    """
    assert run(jobs, PYTHON, jobs.script(source), period=60).finish() == "1 (other) True\n3 {'a': 4}\n"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (1, 2, "/store")),
        ({"data_parallel_size": 3, "data_parallel_rank": 2}, (5, 6, "tcp://head:7")),
        ({"nnodes": 2}, (1, 2, "tcp://main:9")),
    ],
)
def test_a_worker_arms_into_the_world_that_it_will_join(settings, expected):
    parallel = {"distributed_executor_backend": "mp", "world_size": 2, "nnodes": 1, "data_parallel_size": 1}
    parallel |= {"data_parallel_rank": 0, "master_addr": "main", "master_port": 9}
    parallel |= {"data_parallel_master_ip": "head", "_data_parallel_master_port_list": [6, 7]}
    config = SimpleNamespace(parallel_config=SimpleNamespace(**parallel | settings))
    assert (
        vllm._world({"vllm_config": config, "rank": 1, "distributed_init_method": "file:///store"})
        == expected
    )


def test_the_import_hook_knows_each_package_that_has_steps():
    assert {module.partition(".")[0] for engine in ENGINES for module in engine.steps} == set(ENGINE_PACKAGES)
