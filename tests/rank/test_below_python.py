"""What the rank's own side notes beside its stacks, and that the job does not notice."""

import re
import sys

import pytest

from tests.integrations.watched import PYTHON, report, run
from tests.jobs import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are read through /proc")


def test_the_main_threads_mark_moves_only_when_it_runs_python(jobs):
    source = """
        import os, threading, time
        from initwatch._inprocess import main_thread
        from tests.jobs import until
        main_thread.prepare()
        reader, writer = os.pipe()

        def blocked():
            until(lambda: "pipe" in open(f"/proc/self/task/{os.getpid()}/wchan").read())

        def watch():
            blocked()
            marks = [main_thread.mark() for _ in range(100)]
            os.write(writer, b".")
            until(lambda: main_thread.mark() != marks[0])
            print(len(set(marks)), marks[0] > 0)
            os.close(writer)

        threading.Thread(target=watch).start()
        while os.read(reader, 1): pass
    """
    assert jobs.python(source, env={"PYTHONPATH": __file__.rpartition("/tests/")[0]}).finish() == "1 True\n"


def test_another_threads_values_change_only_when_it_runs_python(jobs):
    source = """
        import os, threading
        from initwatch._sources.system.attributes import hash_values
        from initwatch._inprocess.stacks import capture
        from tests.jobs import until
        reader, writer = os.pipe()
        turns = []

        def loop():
            for item in ["a", "b"]:
                turns.append(item)
                os.read(reader, 1)

        def values(turn):
            until(lambda: len(turns) == turn and "pipe" in open(f"/proc/self/task/{thread.native_id}/wchan").read())
            (raw,) = capture()
            return hash_values(os.getpid(), {0: raw["values_at"]})

        (thread := threading.Thread(target=loop, daemon=True)).start()
        first, again = values(1), values(1)
        os.write(writer, b".")
        print(first == again, first == values(2))
    """
    assert (
        jobs.python(source, env={"PYTHONPATH": __file__.rpartition("/tests/")[0]}).finish() == "True False\n"
    )


def test_the_jobs_own_hook_still_gets_a_threads_exception_and_is_put_back(jobs):
    source = """
        import initwatch, threading
        threading.excepthook = own = lambda arguments: print("own hook:", arguments.exc_value)
        with initwatch.arm(0):
            (thread := threading.Thread(target=int, args=["x"])).start()
            thread.join()
        print(threading.excepthook is own)
    """
    assert jobs.python(source).finish().splitlines() == [
        "own hook: invalid literal for int() with base 10: 'x'",
        "True",
    ]


def evidence_with(jobs, pattern):
    """By the monitor, whose report follows the evidence. A rank's own record is written once."""

    def told():
        text = "\n".join(line for each in report(jobs)["findings"] for line in each["evidence"])
        return re.search(pattern, text) and text

    return until(told, lambda: f"{pattern} in {report(jobs)}")


def test_a_stalled_event_loop_shows_its_tasks_and_retrieves_no_exception(jobs):
    source = """
        import asyncio, sys

        async def roll_out():
            raise ConnectionError("the sandbox went away")

        async def collect(done):
            await done.wait()

        async def main():
            done, lost = asyncio.Event(), asyncio.create_task(roll_out(), name="rollout")
            asyncio.get_running_loop().add_reader(sys.stdin, done.set)
            await asyncio.gather(*(collect(done) for _ in range(3)))

        asyncio.run(main())
    """
    job = run(jobs, PYTHON, jobs.script(source), options=["--world-size", 1])
    evidence_with(jobs, r'task "Task-\d" and 2 more await in collect \(job1.py:8\): await done.wait\(\)')
    if sys.version_info < (3, 14):
        assert 'after its task "rollout" raised ConnectionError' in report(jobs)["findings"][0]["summary"]
    job.tell()
    assert "Task exception was never retrieved" in job.finish()


def test_a_task_that_blocks_the_event_loop_is_not_said_to_await(jobs):
    source = """
        import asyncio, time
        async def main():
            idle = asyncio.create_task(asyncio.Event().wait(), name="idle")
            await asyncio.sleep(0)
            time.sleep(600)
        asyncio.run(main())
    """
    run(jobs, PYTHON, jobs.script(source), options=["--world-size", 1])
    assert evidence_with(jobs, 'task "idle" awaits').count('task "') == 1


@pytest.mark.torch
def test_noting_messages_changes_nothing_for_the_job(jobs):
    source = """
        import os, weakref, torch, torch.distributed as dist, initwatch
        from torch.distributed import isend, irecv
        collectives = dist.all_reduce, dist.ProcessGroup.allreduce.__doc__, dist.Work.wait.__doc__
        rank = int(os.environ["RANK"])
        with initwatch.arm():
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            sent, received = torch.tensor([rank + 5]), torch.tensor([0])
            works = dist.batch_isend_irecv([dist.P2POp(isend, sent, 1 - rank), dist.P2POp(irecv, received, 1 - rank)])
            [work.wait() for work in works]
            work = weakref.ref(works.pop())
            dist.barrier()

        class Own(dist.ProcessGroup):
            pass

        try:
            Own(0, 1).send([sent], 0, 0)
        except RuntimeError as error:
            print(type(error).__name__)
        now = dist.all_reduce, dist.ProcessGroup.allreduce.__doc__, dist.Work.wait.__doc__
        print(received.item(), work(), collectives == now)
    """
    assert [job.finish() for job in jobs.ranks(source, 2)] == [
        f"RuntimeError\n{n} None True\n" for n in (6, 5)
    ]


@pytest.mark.torch
@pytest.mark.slow
def test_torch_compile_does_not_trace_the_noting_of_messages(jobs):
    source = """
        import os, warnings, torch, torch._dynamo, torch.distributed as dist, initwatch
        rank = int(os.environ["RANK"])
        warnings.simplefilter("error", UserWarning)

        @torch.compile(backend="eager")
        def stage(batch):
            batch = batch * 2
            dist.recv(batch, 0) if rank else dist.send(batch, 1)
            return batch + 1

        with initwatch.arm():
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            print(stage(torch.tensor([5 - rank])).item())
            dist.barrier()
    """
    assert [job.finish() for job in jobs.ranks(source, 2)] == ["11\n"] * 2
