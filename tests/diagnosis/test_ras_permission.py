"""When NCCL's RAS may be asked. gpu_snapshots.json was recorded on an H100 with NCCL 2.28.9, less RAS's answers."""

from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from initwatch._diagnosis.ras import Decision, decide, obstacle_in
from initwatch._diagnosis.verdict import diagnose
from initwatch._model.evidence import NativeFrame, Snapshot
from initwatch._model.report import Report
from initwatch._monitor.job import Job
from initwatch._monitor.transport.messages import Receipt
from initwatch._monitor.world import World
from initwatch._sources import details
from initwatch._sources.look import Order
from initwatch._sources.system import ras
from initwatch._witness.monitor_client import MonitorClient
from tests.snapshots import C10D, PERIOD, collective, did, rank, sleeping, thread

RECORDED = msgspec.json.decode(
    Path(__file__).with_name("gpu_snapshots.json").read_bytes(), type=dict[str, list[Snapshot]]
)
ASKED = Decision(None, 0)
LOG = SimpleNamespace(say=lambda text, fields: None)


def native(*functions, library="libtorch_cuda.so"):
    return tuple(NativeFrame(library, function) for function in functions)


def on_gpu():
    return thread("loss.item()", native=native("cudaStreamSynchronize"))


def in_all_reduce(*functions, **options):
    return replace(collective("all_reduce"), native=native(*functions, **options))


def daemon(code, *library, **fields):
    return thread(code, *library, tid=2, daemon=True, **fields)


def stuck(number, *threads, **fields):
    defaults = {"ras_address": "127.0.0.1:28028", "world_size": 2}
    return rank(number, *(threads or [on_gpu()]), **{**defaults, **fields})


def decision(ranks, *, diagnosed=None, processes=(), may_have_other_ranks=False):
    """The findings may be older than the snapshots."""
    size = len(diagnosed or ranks)
    report = Report("stalled", 0.0, size, diagnose(diagnosed or ranks, size), ranks, [], list(processes))
    return decide(report, may_have_other_ranks=may_have_other_ranks)


def beside_a_stuck_rank(*ranks, **options):
    return decision([stuck(0), *ranks], diagnosed=[stuck(0), stuck(1)], **options)


def test_the_recorded_engine_whose_rank_skips_a_collective_is_asked():
    ranks = RECORDED["engine-rank-skips"]
    assert decision(ranks) == ASKED
    assert (
        obstacle_in(replace(ranks[1], ledger=None)) == "unread"
    )  # Only its ledger shows that it is in gloo.


def test_the_recorded_jobs_that_make_or_destroy_a_communicator_are_not():
    assert decision(RECORDED["destroy-with-live-graph"]) == Decision("changing", 0)
    assert decision(RECORDED["absent-from-init"]) is None
    assert obstacle_in(RECORDED["absent-from-init"][0]) == "changing"


@pytest.mark.parametrize(
    "threads",
    [
        [in_all_reduce("c10d::ProcessGroupNCCL::WorkNCCL::wait")],
        [in_all_reduce("c10d::Work::wait")],
        [thread("nccl.ncclAllReduce(x)", native=native("ncclAllReduce", "cuLaunchKernel"))],
        [on_gpu(), sleeping(tid=2, daemon=True)],
        [on_gpu(), daemon("done.wait()", ("/lib/threading.py", "wait"), blocked="futex")],
    ],
)
def test_waits_that_make_no_communicator_permit_it(threads):
    assert beside_a_stuck_rank(stuck(1, *threads)) == ASKED


@pytest.mark.parametrize(
    "changing",
    [
        *(daemon("", (C10D, name)) for name in ("init_process_group", "new_group", "split_group")),
        *(daemon("", (C10D, name)) for name in ("shrink_group", "destroy_process_group", "_abort_process_group")),
        *(daemon(f"lib.ncclComm{name}(comm)") for name in ("InitRank", "Split", "Shrink", "Grow")),
        *(daemon("f()", native=native(f"ncclComm{name}")) for name in ("Finalize", "Abort", "Destroy")),
        daemon("backend.abort()"),
        in_all_reduce("c10d::ProcessGroupNCCL::initNCCLComm"),
        in_all_reduce("c10d::ProcessGroupNCCL::WorkNCCL::wait", "c10d::NCCLComm::abort"),
    ],
)  # fmt: skip
def test_any_thread_that_makes_or_ends_a_communicator_forbids_it(changing):
    assert beside_a_stuck_rank(stuck(1, on_gpu(), changing)) == Decision("changing", 1)
    helper = rank(-1, changing, role="EngineCore")
    assert beside_a_stuck_rank(stuck(1), processes=[helper]) == Decision("changing")


@pytest.mark.parametrize(
    "unknown",
    [
        collective("all_reduce"),
        in_all_reduce("", library="libnccl.so.2"),
        in_all_reduce("ncclGroupEnd"),
        in_all_reduce("c10d::ProcessGroupNCCL::allreduce", "cudaStreamSynchronize"),
        daemon("loss.backward()", blocked="futex"),
        daemon("group.recv(tensors, 0, 0)", blocked="poll"),
        daemon("engine.connect()", blocked="sleep"),
        daemon(""),
    ],
)
def test_a_thread_that_may_have_nccl_below_it_forbids_it(unknown):
    assert beside_a_stuck_rank(stuck(1, on_gpu(), unknown)) == Decision("unread", 1)


@pytest.mark.parametrize(
    ("fields", "obstacle"),
    [
        *(({"liveness": state}, "absent") for state in ("frozen", "stopped", "dead", "unreachable", "unseen")),
        ({"stage": "failed"}, "absent"),
        ({"ending_sec": 30.0}, "absent"),
        ({"quiet_sec": 1.0}, "moving"),
        ({"progress": did("ledger")}, "moving"),
        ({"period": 0.0}, "moving"),
        ({"may_init_natively": True}, "non_blocking"),
        ({"settings": {"NCCL_COMM_BLOCKING": "0"}}, "non_blocking"),
        ({"settings": {"TORCH_NCCL_USE_COMM_NONBLOCKING": "1"}}, "non_blocking"),
        ({"stacks_age": 3.0}, "unread"),
        ({"native_error": "perf_event_open is refused"}, "unread"),
        ({"ras_address": ""}, "no_ras"),
        ({"sample_age": 6.0}, "old_sample"),
    ],
)  # fmt: skip
def test_every_rank_must_be_seen_stuck(fields, obstacle):
    assert beside_a_stuck_rank(stuck(1, **fields)) == Decision(obstacle, 1)


def test_ranks_beyond_the_world_forbid_it():
    assert beside_a_stuck_rank(stuck(1), may_have_other_ranks=True) == Decision("other_ranks")
    assert beside_a_stuck_rank(stuck(1), stuck(1, pid=9)) == Decision("other_ranks")


def test_there_is_nothing_to_ask_with_a_culprit_with_no_ras_or_once_it_has_answered():
    assert decision([stuck(0), stuck(1, sleeping())]) is None
    assert decision([rank(0, on_gpu()), rank(1, on_gpu())]) is None
    assert decision([stuck(0, ras=("no errors",)), stuck(1)]) is None


def hear(world, now, *ranks):
    for snapshot in ranks:
        world.take(snapshot, now)
    world.must_broadcast = False
    world.tick(now)
    return world.receipt(1, now).ask_ras


def test_the_monitor_orders_a_look_permits_briefly_and_says_why_not():
    world = World(2, PERIOD, LOG, None, 0.0)
    assert hear(world, 20, stuck(0), stuck(1, sample_age=9.0)) is None and world.must_broadcast
    assert hear(world, 21, stuck(0), stuck(1)) == 0 and world.must_broadcast
    assert world.receipt(1, 24).ask_ras is None
    assert hear(world, 27, stuck(0)) is None  # Rank 1's sample has grown old.
    assert hear(world, 28, stuck(0), stuck(1)) == 0
    assert hear(world, 29, stuck(0), stuck(1, may_init_natively=True)) is None
    (line,) = [line for line in world.report.findings[0].evidence if "RAS" in line]
    assert line.startswith("missing: ") and "rank 1" in line


def test_a_second_world_under_the_command_withdraws_the_permission():
    job = Job(None, PERIOD, LOG, clock=lambda: 0.0)
    ranks = [stuck(number, world="0|0|torchrun|head:1") for number in range(2)]
    (world,) = {job.find(snapshot, 20) for snapshot in ranks}
    assert hear(world, 20, *ranks) == 0
    assert job.find(stuck(0, world="0|0|other|head:2", session="other", pid=9), 21) is not world
    assert hear(world, 21, *ranks) is None


def test_a_witness_asks_once_by_a_new_permission_and_only_if_its_rank_has_not_moved(monkeypatch):
    asked = []
    monkeypatch.setattr(ras, "ask", lambda *arguments: asked.append(arguments) or ("no errors",))
    monkeypatch.setattr(ras, "address_among", lambda *_: "127.0.0.1:28028")
    monkeypatch.setattr(details, "may_init_natively", lambda _: False)
    source, now = details.Ras(), 1000.0

    def answer(evidence, permitted_ago=0.0, quiet_sec=2 * PERIOD):
        order = Order(now - quiet_sec, PERIOD, ras_permitted_at=now - permitted_ago)
        read = SimpleNamespace(now=lambda: now, directly=lambda probe, *what, **given: probe(*what))
        parts = {
            "counters": SimpleNamespace(sockets={}),
            "stalling": lambda: (True, True),
            "snapshot": lambda: evidence,
        }
        source.look(SimpleNamespace(pid=1, now=now, order=order, read=read, evidence=evidence, **parts))
        return evidence.ras

    assert not answer(stuck(0), permitted_ago=3.0)
    assert not answer(stuck(0), quiet_sec=1.0)
    assert not answer(stuck(0, progress=did("ledger", age=1.0)))
    assert not answer(stuck(0, in_all_reduce("ncclCommInitRank")))
    assert answer(stuck(0)) and answer(stuck(0)) and len(asked) == 1


def test_a_receipt_is_as_old_as_the_snapshot_that_it_answers():
    client = SimpleNamespace(_serial=7, _sent_at=100.0)
    times = [MonitorClient.made_after(client, Receipt(serial)) for serial in (7, 6, 0)]
    assert times == [100.0, -float("inf"), -float("inf")]
