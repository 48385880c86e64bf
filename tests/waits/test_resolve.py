import pytest
from msgspec.structs import astuple

from initwatch._waits.resolve import classify
from tests.snapshots import thread

PYTHON = "/usr/lib/python3.11"


@pytest.mark.parametrize(
    ("code", "kind", "name"),
    [
        ("mpi_comm().Barrier()", "collective", "Barrier"),
        ("sizes = MPI.COMM_WORLD.allgather(size)", "collective", "allgather"),
        ("x = c.gather(x, root=0)", "collective", "gather"),
        ("from mpi4py import MPI, rc", "collective", "MPI_Init"),
        ("import mpi4py.MPI as mpi", "collective", "MPI_Init"),
        ("data = comm.recv(source=0)", "message", "recv"),
        ("h.wait()", "peers", "h.wait"),
        ("dist.broadcast(x, 0, async_op=True).wait()", "collective", "broadcast"),
        ("os.wait()", "child", "a wait for a child process"),
        ("torch.cuda.synchronize()", "gpu", "a GPU call"),
        ("with self._lock:", "thread_lock", "a thread lock"),
        ("y = torch.gather(x, 1, index)", "", ""),
        ("total = functools.reduce(add, parts)", "", ""),
        ("chunk = connection.recv(4096)", "", ""),
        ("with torch.no_grad():", "", ""),
    ],
)
def test_a_call_into_native_code_is_known_by_its_line(code, kind, name):
    assert astuple(classify(thread(code)))[:3] == (kind, name, "engine.py:7")


@pytest.mark.parametrize(
    ("frames", "kind", "name"),
    [
        (
            [("distributed_c10d.py", "all_gather_object"), ("distributed_c10d.py", "all_gather")],
            "collective",
            "all_gather_object",
        ),
        ([("C:\\env\\filelock\\_api.py", "BaseFileLock.acquire")], "file_lock", "a wait for a lock"),
        ([("filelock/_core/_acquire.py", "_poll_until_acquired")], "file_lock", "a wait for a lock"),
        (
            [(f"{PYTHON}/concurrent/futures/_base.py", "result"), (f"{PYTHON}/threading.py", "wait")],
            "future",
            "a wait for a future",
        ),
        ([(f"{PYTHON}/threading.py", "_wait"), (f"{PYTHON}/threading.py", "wait")], "collective", "barrier"),
        ([("tqdm/_monitor.py", "run"), (f"{PYTHON}/threading.py", "wait")], "idle", ""),
        ([(f"{PYTHON}/concurrent/futures/thread.py", "_worker"), ("/job/load.py", "load")], "", ""),
    ],
)
def test_a_library_is_known_by_its_frames(frames, kind, name):
    assert astuple(classify(thread("", *frames)))[:2] == (kind, name)


def test_a_sleep_is_a_sleep_whatever_else_its_line_or_function_says():
    one_line = thread("time.sleep(600) if rank else comm.Barrier()", blocked="sleep")
    named = thread("", ("/job/engine.py", "work_before_barrier"), blocked="sleep")
    assert classify(one_line).kind == classify(named).kind == "sleep"


def test_a_hung_mount_outranks_what_the_frames_say():
    hung = thread("from mpi4py import MPI", blocked="file_system", target="/nfs/libmpi.so")
    assert (classify(hung).kind, classify(hung).on) == ("io", "/nfs/libmpi.so")
