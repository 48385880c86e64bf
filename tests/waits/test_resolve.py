"""Which claim wins, on made-up threads. test_real_waits.py has the real libraries."""

import random

import pytest

from initwatch._base import rank_sets
from initwatch._diagnosis.waits.resolve import wait_of
from initwatch._model.claims import Basis
from tests.snapshots import C10D, thread

PYTHON = "/usr/lib/python3.11"


@pytest.mark.parametrize(
    ("code", "kind", "call"),
    [
        ("mpi_comm().Barrier()", "collective", "Barrier"),
        ("sizes = MPI.COMM_WORLD.allgather(size)", "collective", "allgather"),
        ("x = c.gather(x, root=0)", "collective", "gather"),
        ("comms[i + 1].Bcast([buffer, MPI.INT],", "collective", "Bcast"),
        ("c.bcast(x)), 3]", "collective", "bcast"),
        ("from mpi4py import MPI, rc", "mpi_init", "MPI_Init"),
        ("import mpi4py.MPI as mpi", "mpi_init", "MPI_Init"),
        ("from mpi4py.MPI import COMM_WORLD", "mpi_init", "MPI_Init"),
        ("data = comm.recv(source=0)", "message", "recv"),
        ("h.wait()", "peers", "wait"),
        ("dist.broadcast(x, 0, async_op=True).wait()", "collective", "broadcast"),
        ("os.wait()", "child", "wait"),
        ("torch.cuda.synchronize()", "gpu", "synchronize"),
        ("with self._lock:", "thread_lock", ""),
        ("chunk = connection.recv(4096)", "process", "recv"),
        ("y = torch.gather(x, 1, index)", "unknown", ""),
        ("total = functools.reduce(add, parts)", "unknown", ""),
        ("with torch.no_grad():", "unknown", ""),
        ("load()  # the others can't pass comm.Barrier() yet", "unknown", ""),
        ("log('before comm.Barrier() # \\d', f\"{x} h.wait()\")", "unknown", ""),
        ("load('cut off in comm.Barrier(", "unknown", ""),
        ("print('from mpi4py import MPI')", "unknown", ""),
    ],
)
def test_a_call_into_native_code_is_known_by_its_line(code, kind, call):
    wait = wait_of(thread(code))
    assert (wait.kind, wait.call, wait.where) == (kind, call, "engine.py:7")


@pytest.mark.parametrize(
    ("frames", "kind", "call"),
    [
        ([(C10D, "all_gather_object"), (C10D, "all_gather")], "collective", "all_gather_object"),
        ([("C:\\env\\filelock\\_api.py", "BaseFileLock.acquire")], "file_lock", ""),
        ([(f"{PYTHON}/threading.py", "_wait"), (f"{PYTHON}/threading.py", "wait")], "event", "wait"),
        ([(f"{PYTHON}/concurrent/futures/thread.py", "_worker"), ("/job/load.py", "load")], "unknown", ""),
        ([(C10D, "barrier"), ("/job/plugin.py", "<module>")], "unknown", ""),
        ([("/job/comm.py", "tp_allgather")], "peers", "tp_allgather"),
    ],
)
def test_a_library_is_known_by_its_frames(frames, kind, call):
    wait = wait_of(thread("", *frames))
    assert (wait.kind, wait.call) == (kind, call)


@pytest.mark.parametrize(
    ("waiting", "kind", "basis"),
    [
        (thread("time.sleep(600) if rank else comm.Barrier()", blocked="sleep"), "sleep", Basis.KERNEL),
        (thread("", ("/job/engine.py", "work_before_barrier"), blocked="sleep"), "sleep", Basis.KERNEL),
        (thread("from mpi4py import MPI", blocked="file_system"), "file_system", Basis.KERNEL),
        (thread("command_sock.recv(1)", blocked="socket"), "socket", Basis.KERNEL),
        (thread("comm.bcast(sock.recv(1))", blocked="socket"), "socket", Basis.KERNEL),
        (thread("child.wait()", blocked="child"), "child", Basis.KERNEL),
        (thread("with connection:", blocked="poll"), "unknown", Basis.KERNEL),
        (thread("dist.barrier()", (C10D, "barrier"), blocked="socket"), "collective", Basis.FRAME),
        (thread("dist.barrier()", (C10D, "barrier"), blocked="file_system"), "file_system", Basis.KERNEL),
        (thread("comm.Barrier()", blocked="sleep", wakes=True), "collective", Basis.SOURCE),
        (thread("", ("/job/sync.py", "barrier"), blocked="sleep", wakes=True), "peers", Basis.NAME),
    ],
)
def test_a_weaker_claim_wins_only_where_it_explains_the_stronger(waiting, kind, basis):
    assert (wait_of(waiting).kind, wait_of(waiting).basis) == (kind, basis)


@pytest.mark.parametrize(
    ("code", "members"),
    [
        ("dist.all_reduce(group_sizes, op=SUM)", "world"),
        ("dist.all_reduce(x, group=None)", "world"),
        ("dist.all_reduce(x, group=everyone)", "subset"),
        ("dist.all_reduce(x, SUM, world)", "subset"),
        ("dist.all_reduce(x, **options)", "default"),
        ("dist.all_reduce(", "default"),
        ("", "default"),
    ],
)
def test_without_its_locals_only_the_arguments_show_a_collectives_group(code, members):
    assert wait_of(thread(code, (C10D, "all_reduce"))).members == members


@pytest.mark.parametrize(
    ("code", "kind"), [("sleep(600)", "sleep"), ("sleep(0.1)", "polling"), ("sleep(t)", "polling")]
)
def test_in_a_log_only_the_argument_tells_a_long_sleep(code, kind):
    assert wait_of(thread(code, tid=0)).kind == kind


def test_a_set_of_ranks_travels_whole_or_not_at_all():
    for seed in range(200):
        chance = random.Random(seed)
        ranks = chance.sample(range(60), chance.randint(1, 40))
        assert [rank for run in rank_sets.from_text(rank_sets.to_text(ranks)) for rank in run] == sorted(
            ranks
        )
    assert rank_sets.to_text(range(1, 1_000_000, 2)) == "1-999999/2"
    # As the released version's ranks send a large group.
    assert wait_of(thread("", (C10D, "barrier"), facts={"group": "0,2,4 and 397 more"})).members == "subset"


def test_no_text_in_a_source_line_breaks_the_reading(recwarn):
    pieces = [
        *"()[]{}'\"\\#.,=*: \t\0\f\r",
        "f'",
        '"""',
        "sleep(",
        "1.2.3",
        "1if",
        "c.recv(source=",
        "\\d",
        "é",
        "²",
        "with",
    ]
    for seed in range(3000):
        code = "".join(random.Random(seed).choices(pieces, k=seed % 12))
        assert wait_of(thread(code, tid=0)).where == "engine.py:7"
    assert not recwarn.list
