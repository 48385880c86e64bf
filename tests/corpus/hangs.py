"""The corpus: the package's own hangs, and those that need torch, MPI or root."""

import contextlib
import ctypes
import dataclasses
import datetime
import functools
import importlib
import logging
import mmap
import os
import random
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import initwatch
from initwatch._base.formatting import rank_list
from initwatch._demo import hangs as own
from initwatch._demo import ranks, runner
from initwatch._demo.hang import Hang, HangRun
from initwatch._demo.hangs import in_culprit
from initwatch._model.report import CAUSES
from initwatch._output import text
from tests.corpus import below_python as below
from tests.jobs import BIN, ROOT, until

OLD_FILELOCK = Path(sys.prefix) / "old-filelock"


class GlooJob(HangRun):
    def join(self):
        import torch.distributed as dist

        dist.init_process_group("gloo", timeout=datetime.timedelta(hours=1))

    def barrier(self):
        import torch.distributed as dist

        dist.barrier()


class MpiJob(HangRun):
    def join(self):
        from mpi4py import MPI

        self.comm = MPI.COMM_WORLD

    def barrier(self):
        self.comm.Barrier()


def everyone(job):
    return list(range(job.size))


def innocents(job):
    return [rank for rank in range(job.size) if rank != job.culprit]


def nobody(job):
    return []


def before_joining(fault):
    """For a hang that calls job.join() itself."""

    def play(job):
        if job.guilty:
            fault(job)
        job.join()

    play.joins = True
    return play


def use_another_port(job):
    os.environ["MASTER_PORT"] = job.shared["other_port"]


def use_another_size(job):
    os.environ["WORLD_SIZE"] = str(job.size + 1)


def skip_a_collective(job):
    import torch
    import torch.distributed as dist

    if not job.guilty:
        dist.all_reduce(torch.ones(4))


def skip_an_mpi_collective(job):
    if not job.guilty:
        job.comm.allreduce(1)


def receive_in_a_ring(job):
    import torch
    import torch.distributed as dist

    dist.recv(torch.ones(1), src=(job.rank + 1) % job.size)


def enter_a_barrier_with_the_lock(job):
    import filelock

    while not job.guilty and not (job.folder / "taken").exists():
        time.sleep(0.02)
    with filelock.FileLock(job.folder / "cache.lock"):
        (job.folder / "taken").touch()
        job.barrier()


@contextlib.contextmanager
def a_killed_build(job):
    (job.folder / "lock").touch()
    os.utime(job.folder / "lock", (time.time() - 7200,) * 2)
    (job.folder / "norm.cpp").touch()
    yield


def load_extension(job):
    from torch.utils import cpp_extension

    cpp_extension.load("norm", [str(job.folder / "norm.cpp")], build_directory=str(job.folder))


@contextlib.contextmanager
def a_mount(job, *, hangs, **options):
    from tests.fuse_mount import fuse_mount

    (job.folder / "mount").mkdir()
    with fuse_mount(job.folder / "mount", files={"weights.bin": bytes(1 << 22)}, **options) as mount:
        job.shared["mount"] = str(mount.path)

        def freeze():
            until((job.folder / "opened").exists)
            mount.stop()
            (job.folder / "frozen").touch()

        freezer = threading.Thread(target=freeze if hangs else None)
        freezer.start()
        yield
        freezer.join()


@contextlib.contextmanager
def a_mount_without_locks(job):
    import errno

    import pytest

    if not (OLD_FILELOCK / "filelock").is_dir():
        pytest.skip("filelock 3.13 is not installed apart: run `make test-system`")
    with a_mount(job, hangs=False, lock_errno=errno.ENOLCK):
        yield


def lock_with_an_old_filelock(job):
    for name in [name for name in sys.modules if name.partition(".")[0] == "filelock"]:
        del sys.modules[name]
    sys.path.insert(0, str(OLD_FILELOCK))
    import filelock

    filelock.FileLock(f"{job.shared['mount']}/cache.lock").acquire()


def _once_frozen(job):
    (job.folder / "opened").touch()
    until((job.folder / "frozen").exists)


def read_from_the_mount(job):
    with open(f"{job.shared['mount']}/weights.bin", "rb") as weights:
        _once_frozen(job)
        weights.read()


def fault_on_the_mount(job):
    with open(f"{job.shared['mount']}/weights.bin", "rb") as file:
        weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _once_frozen(job)
        weights[1 << 21]


@contextlib.contextmanager
def a_memory_cgroup(job):
    import pytest

    first = Path("/sys/fs/cgroup/memory")
    own_group = [
        line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().split() if ":memory:" in line
    ]
    parent = first / own_group[0].lstrip("/") if own_group else first.parent
    group = (parent if parent.is_dir() else first) / f"initwatch-test-{uuid.uuid4().hex[:8]}"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"no memory cgroup can be made here: {error}")
    try:
        limits = {"memory.limit_in_bytes": 1 << 26, "memory.memsw.limit_in_bytes": 1 << 26}
        limits |= {"memory.max": 1 << 26, "memory.swap.max": 0}
        if not [
            (group / name).write_text(str(limit)) for name, limit in limits.items() if (group / name).exists()
        ]:
            pytest.skip("the memory controller is not delegated here")
        job.shared["cgroup"] = str(group)
        yield
    finally:
        until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def outgrow_memory(job):
    Path(job.shared["cgroup"], "cgroup.procs").write_text(str(os.getpid()))
    job.weights = [bytearray(b"w") * (1 << 24) for _ in range(64)]


def read_many_shards(job):
    for number in range(600):
        (job.folder / f"shard-{number}").write_bytes(bytes(20_000))
    for shard in sorted(job.folder.glob("shard-*")):
        shard.read_bytes()
        time.sleep(0.1)


def read_in_bursts(job):
    with open(job.folder / "model.safetensors", "rb") as weights:
        while weights.read(1 << 20):
            time.sleep(0.7 * float(os.environ["INITWATCH_STALL_WARN_SEC"]))


def write_slowly(job):
    with open(job.folder / "engine.plan", "wb") as engine:
        for _ in range(2000):
            engine.write(bytes(1 << 16))
            time.sleep(0.1)


def log_while_stuck(job):
    while True:
        print("still waiting for the scheduler", flush=True)
        time.sleep(0.02)


def wait_for_an_idle_child(job):
    subprocess.run(["sleep", "3600"], check=True)


def flock_by_hand(job):
    import fcntl

    with open(job.folder / "norm.lock") as file:
        fcntl.flock(file, fcntl.LOCK_EX)


def retry_flock_by_hand(job):
    import fcntl

    with open(job.folder / "norm.lock") as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.05)


def retry_filelock(job):
    import filelock

    while True:
        with contextlib.suppress(filelock.Timeout):
            return filelock.FileLock(job.folder / "norm.lock").acquire(timeout=0.5)
        time.sleep(0.5)


@contextlib.contextmanager
def a_silent_server(job):
    with socket.create_server(("127.0.0.1", 0)) as server:
        job.shared["port"] = str(server.getsockname()[1])
        yield


def ask_the_hub(job):
    import http.client

    hub = http.client.HTTPConnection("127.0.0.1", int(job.shared["port"]), timeout=3600)
    hub.request("GET", "/model")
    hub.getresponse()


def ask_the_hub_from_a_coroutine(job):
    import asyncio

    async def ask():
        reader, _writer = await asyncio.open_connection("127.0.0.1", int(job.shared["port"]))
        await reader.read()

    asyncio.run(ask())


def run_a_child_that_needs_the_lock(job):
    source = "import fcntl; fcntl.flock(open('norm.lock'), fcntl.LOCK_EX)"
    subprocess.run([sys.executable, "-S", "-c", source], cwd=job.folder, check=True)


def ask_on_a_socket_named_like_a_communicator(job):
    command_sock = socket.create_connection(("127.0.0.1", int(job.shared["port"])))
    command_sock.recv(1)


def wait_behind_a_comment(job):
    # the others can't pass comm.Barrier() yet
    ctypes.CDLL(None).read(os.pipe()[0], ctypes.create_string_buffer(1), 1)


def lose_the_fabric_in_two_halves(job):
    """Each half is whole in a collective of its own, on connections that nobody else uses."""
    comm = job.comm.Split(job.rank // 2)
    spare = comm.Dup()
    comm = spare if job.rank % 2 else comm
    if job.rank < 2:
        comm.Barrier()
    comm.allreduce(1)


def wait_in_a_way_that_is_not_known(job):
    while not job.guilty and not (job.folder / "go").exists():
        time.sleep(0.05)


def say_ready_early(job):
    initwatch.disarm()
    time.sleep(3600)


def pass_many_barriers(job):
    for _ in range(10_000):
        time.sleep(0.1 * job.guilty)
        job.barrier()


@dataclasses.dataclass(frozen=True)
class Row:
    hang: Hang
    group: str = "gloo"  # or "mpi", or "none"
    system: bool = False
    mentions: tuple = ()  # In the first five lines. Formatted with the job's `shared`.
    seen_in_the_field: bool = True  # False: a harder variation of ours.
    imports: tuple = ()  # Large modules, which are imported once for all ranks.

    @property
    def name(self):
        return self.hang.name + ("-mpi" if self.group == "mpi" else "")

    def run(self, seed, *, period=1.5, size=4, noise=True, thread=False, majority=False):
        variant = ",".join([self.group, *["noise"] * noise, *["thread"] * thread, *["majority"] * majority])
        launcher = [sys.executable, str(ROOT / "tests/corpus/launch.py"), variant]
        if self.group == "mpi":
            launcher = [str(BIN / "mpiexec"), "-n", str(size), *launcher]

        @contextlib.contextmanager
        def around(job):
            job.shared["port_of_group"], job.shared["other_port"] = map(str, free_ports(2))
            with self.hang.around(job):
                yield

        return runner.run(
            dataclasses.replace(self.hang, around=around),
            seed=seed,
            period=period,
            size=size,
            launcher=launcher,
        )

    def mistakes(self, outcome, *, majority=False):
        """What is wrong with the verdict, with the text, or with any verdict on the way."""
        job, cause, report = outcome.job, self.hang.cause, outcome.reports[-1]
        culprits = self.hang.culprits and (innocents if majority else self.hang.culprits)(job)
        found = [(each.cause, each.culprits if self.hang.culprits else None) for each in report.findings]
        mistakes = [f"found {found}, not {cause} {culprits}"] * (found != [(cause, culprits)])
        top = "\n".join(text.render(report).split("\n")[:5])
        wanted = [cause, *[rank_list(culprits or ())] * bool(culprits), *self.mentions]
        mistakes += [
            f"no {word!r} in the first five lines" for word in wanted if word.format(**job.shared) not in top
        ]
        for earlier in outcome.reports:
            for each in earlier.findings:
                if CAUSES[each.cause] != "progressing" and CAUSES[cause] == "progressing":
                    mistakes.append(f"called {earlier.state}: {each.summary}")
                elif CAUSES[each.cause] != "progressing" and set(each.culprits) - set(culprits):
                    mistakes.append(f"blamed an innocent: {each.summary}")
        return mistakes


OWN = {hang.name: hang for hang in own.HANGS}
_DDP = ("torch._dynamo",)
_LOCK_HELD = (own.another_job_holds_the_lock,)


def _variation(name, cause, fault, *rest, group="none", mentions=(), imports=(), system=False, **more):
    return Row(
        Hang(name, name, cause, fault, *rest, **more),
        group,
        system,
        mentions,
        seen_in_the_field=False,
        imports=imports,
    )


ROWS = (
    Row(OWN["straggler"]),
    Row(OWN["straggler"], "mpi"),
    Row(OWN["stopped"]),
    Row(Hang("init", "The others freeze in MPI_Init", "straggler", before_joining(own.load_weights)), "mpi"),
    Row(OWN["gil"], mentions=("call_native_code",)),
    Row(OWN["killed"], mentions=("SIGKILL",)),
    Row(Hang("oom", "Killed by a memory cgroup", "died", in_culprit(outgrow_memory), a_memory_cgroup),
        system=True, mentions=("OOM",)),
    Row(OWN["raises"], "mpi", mentions=("FileNotFoundError", "read_config")),
    Row(OWN["missing"]),
    Row(Hang("port", "One rank has another port", "rendezvous", before_joining(use_another_port)),
        mentions=("{port_of_group}", "{other_port}")),
    Row(Hang("size", "One rank has another world size", "rendezvous", before_joining(use_another_size)),
        mentions=("world size 5",)),
    Row(Hang("warm-cache", "A warm cache skips a collective", "diverged", skip_a_collective),
        mentions=("barrier", "all_reduce")),
    Row(OWN["lock"], mentions=("norm.lock", "pid {holder}", "old_job.py")),
    Row(Hang("stale-lock", "A killed build left its lock", "stale_lock", in_culprit(load_extension), a_killed_build),
        mentions=("/lock", "72")),
    Row(Hang("no-locks", "Locks do not work on the mount", "lock_held", in_culprit(lock_with_an_old_filelock),
             a_mount_without_locks), system=True, mentions=("cache.lock", "fuse", "no holder")),
    Row(Hang("hung-read", "The mount hangs during a read", "blocked_io", in_culprit(read_from_the_mount),
             lambda job: a_mount(job, hangs=True)), system=True, mentions=("{mount}/weights.bin",)),
    Row(Hang("hung-fault", "The mount hangs during a page fault", "blocked_io", in_culprit(fault_on_the_mount),
             lambda job: a_mount(job, hangs=True)), system=True, mentions=("{mount}/weights.bin",)),
    Row(OWN["deadlock"], mentions=("evictor", "MainThread")),
    Row(OWN["connect"], mentions=("127.0.0.1:{port}",)),
    Row(Hang("fabric", "All ranks in one collective that never ends", "unknown", below.lose_the_fabric,
             culprits=nobody),
        mentions=("all_reduce",)),
    Row(OWN["polling"]),
    Row(OWN["cold-read"], mentions=("model.safetensors", "B/s")),
    Row(OWN["cold-map"], "mpi", mentions=("model.safetensors", "B/s")),
    Row(OWN["download"], mentions=("127.0.0.1:{port}", "B/s")),
    Row(OWN["jit"], mentions=("jit.lock", "compiler.py")),
    Row(OWN["compute"], mentions=("endless loop",)),
    Row(OWN["pipe"], "none", mentions=("pipe",), seen_in_the_field=False),
    Row(OWN["raises"], mentions=("FileNotFoundError",), seen_in_the_field=False),
    _variation("other-collective", "diverged", skip_an_mpi_collective, group="mpi"),
    _variation("ring", "deadlock", receive_in_a_ring, group="gloo", culprits=everyone),
    _variation("lock-and-barrier", "deadlock", enter_a_barrier_with_the_lock, group="gloo", culprits=everyone),
    _variation("ready-early", "straggler", in_culprit(say_ready_early), group="gloo"),
    _variation("many-barriers", "slow", pass_many_barriers, group="gloo", culprits=None),
    _variation("shards", "slow", in_culprit(read_many_shards)),
    _variation("bursts", "slow", in_culprit(read_in_bursts), own.a_weights_file),
    _variation("writing", "slow", in_culprit(write_slowly), mentions=("engine.plan",)),
    _variation("logging", "straggler", in_culprit(log_while_stuck)),
    _variation("idle-child", "straggler", in_culprit(wait_for_an_idle_child)),
    _variation("flock", "lock_held", in_culprit(flock_by_hand), *_LOCK_HELD, mentions=("pid {holder}",)),
    _variation("flock-retry", "lock_held", in_culprit(retry_flock_by_hand), *_LOCK_HELD, mentions=("pid {holder}",)),
    _variation("lock-retry", "lock_held", in_culprit(retry_filelock), *_LOCK_HELD, mentions=("pid {holder}",)),
    _variation("child-lock", "lock_held", in_culprit(run_a_child_that_needs_the_lock), *_LOCK_HELD,
               mentions=("pid {holder}",)),
    _variation("asyncio", "network", in_culprit(ask_the_hub_from_a_coroutine), a_silent_server, mentions=(":{port}",)),
    _variation("socket-name", "network", in_culprit(ask_on_a_socket_named_like_a_communicator), a_silent_server,
               group="mpi", mentions=(":{port}",)),
    _variation("comment", "straggler", in_culprit(wait_behind_a_comment), group="mpi"),
    _variation("split", "unknown", lose_the_fabric_in_two_halves, group="mpi", culprits=nobody),
    _variation("most-elsewhere", "unknown", wait_in_a_way_that_is_not_known, group="gloo", culprits=nobody),
    _variation("silent-server", "network", in_culprit(ask_the_hub), a_silent_server, mentions=(":{port}",)),
    # The ledger of collectives.
    Row(Hang("uneven", "A rank under DDP runs out of batches", "diverged", below.run_out_of_batches),
        mentions=("issued barrier", "the others all_reduce"), imports=_DDP),
    Row(Hang("no-broadcast", "A rank skips a broadcast", "diverged", below.skip_a_broadcast),
        mentions=("issued all_reduce as number 2 of the default group, the others broadcast",)),
    Row(Hang("group-order", "A rank swaps two groups' collectives", "diverged", below.swap_two_groups),
        mentions=("number 4 of group replicate", "number 4 of group shard")),
    Row(Hang("other-size", "A rank passes another size", "diverged", below.pass_another_size),
        mentions=("all_reduce of 0 Float", "all_reduce of 8 Float")),
    _variation("other-root", "diverged", below.name_another_root, group="gloo", mentions=("from root",)),
    _variation("no-group-broadcast", "diverged", below.skip_a_broadcast_of_another_group, group="gloo",
               mentions=("broadcast, number 1 of group tp",)),
    _variation("no-pair-reduce", "diverged", below.skip_a_collective_of_a_pair, group="gloo",
               mentions=("where the others issued all_reduce of 4 Float on group tp",)),
    _variation("no-new-group", "diverged", below.skip_a_new_group, group="gloo", mentions=("call 1 of new_group",)),
    _variation("ddp-loader", "straggler", below.stall_in_a_ddp_loader, group="gloo", mentions=("in all_reduce",),
               imports=_DDP),
    _variation("fsdp2", "diverged", below.skip_a_sharded_layer, group="gloo",
               imports=("torch.distributed.fsdp", *_DDP)),
    _variation("trainer", "diverged", below.evaluate_on_one_rank, group="gloo", imports=("transformers.trainer",),
               system=True, mentions=("issued all_gather",)),
    _variation("lightning", "diverged", below.sync_a_metric_on_one_rank, group="gloo", imports=("lightning", *_DDP),
               system=True),
    _variation("pipeline", "straggler", below.stall_in_a_pipeline, group="gloo", mentions=("in recv from rank",)),
    _variation("pipeline-left", "straggler", below.leave_a_pipeline_early, group="gloo"),
    _variation("heartbeat", "straggler", below.wait_beside_a_heartbeat, group="gloo"),
    _variation("lasting-heartbeat", "straggler", functools.partial(below.wait_beside_a_heartbeat, daemon=False),
               group="gloo"),
    _variation("sent", "straggler", below.block_after_a_delivered_send, group="gloo"),
    _variation("overlap", "busy", below.compute_between_send_and_wait, group="gloo", culprits=None),
    _variation("ddp", "slow", below.train_with_ddp, group="gloo", culprits=None, imports=_DDP),
    _variation("pipeline-runs", "slow", below.run_a_pipeline, group="gloo", culprits=None),
    # One long call, or many short ones.
    _variation("one-line", "slow", below.loop_on_one_line, group="mpi", culprits=None),
    _variation("one-line-thread", "slow", below.loop_on_one_line_of_a_thread, group="mpi", culprits=None),
    _variation("unseen-loop", "slow", below.loop_unseen_on_a_thread, group="mpi", culprits=None),
    _variation("one-slow-rank", "slow", below.loop_with_a_slow_rank, group="mpi", culprits=None),
    _variation("gpu-bound", "slow", below.train_as_on_a_gpu, culprits=None),
    _variation("remote-eval", "slow", in_culprit(below.score_samples), below.a_judge, group="gloo",
               mentions=("answers from 127.0.0.1:{port}",)),
    _variation("async-eval", "slow", in_culprit(below.score_samples_in_a_coroutine), below.a_judge),
    _variation("remote-poll", "network", in_culprit(below.ask_until_it_is_ready), below.a_judge,
               mentions=("keeps asking 127.0.0.1:{port}",)),
    # Native frames.
    _variation("alias", "straggler", below.reduce_through_an_alias, group="mpi"),
    _variation("spinners", "straggler", below.spin_while_one_waits_for_its_loader, mentions=("one long native call",)),
    _variation("mutexes", "deadlock", in_culprit(below.take_two_mutexes_in_opposite_order), mentions=("allocator",)),
    _variation("lost-mutex", "straggler", in_culprit(below.take_the_mutex_of_an_ended_thread), mentions=("mutex",)),
    # These need the kernel's leave to sample a running thread.
    _variation("spinner", "straggler", in_culprit(below.spin_for_ever), system=True, mentions=("does no work",)),
    _variation("native-proxy", "straggler", in_culprit(below.block_natively_beside_a_native_spinner), system=True),
    # Whose work counts.
    _variation("proxy", "straggler", in_culprit(below.wait_beside_a_native_spinner)),
    _variation("prefetcher", "straggler", in_culprit(below.lose_the_prefetcher),
               mentions=('thread "prefetch" raised OSError: corrupt shard 20',)),
    _variation("lost-task", "straggler", in_culprit(below.lose_a_task)),
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Case:
    """One way to play a row."""

    row: Row
    majority: bool = False  # All ranks but one are at fault.
    thread: bool = False  # The ranks do their work on a thread of a pool.

    @property
    def name(self):
        return self.row.name + "-majority" * self.majority + "-thread" * self.thread

    def run(self, seed, **options):
        return self.row.run(seed, majority=self.majority, thread=self.thread, **options)

    def mistakes(self, outcome):
        return self.row.mistakes(outcome, majority=self.majority)


_BY_NAME = {row.name: row for row in ROWS}
CASES = {
    case.name: case
    for case in (
        *map(Case, ROWS),
        *(Case(_BY_NAME[name], majority=True) for name in ("straggler-mpi", "stopped", "size")),
        *(Case(_BY_NAME[name], thread=True) for name in ("lock", "silent-server", "shards", "compute")),
    )
}


def make_noise(job):
    """What real ranks have in the background: a logger, a poller, a listener and an idle pool."""
    log = logging.getLogger("noise")
    log.addHandler(logging.FileHandler(job.folder / f"noise-{job.rank}.txt"))
    log.propagate = False
    settings = job.folder / f"settings-{job.rank}"
    settings.write_text("x" * 2000)
    job.listener, job.pool = socket.socketpair(), ThreadPoolExecutor(1)
    job.pool.submit(int).result()

    def chatter():
        while True:
            log.warning("heartbeat of rank %d", job.rank)
            time.sleep(0.03)

    def watch_settings():
        while settings.read_text() and Path("/proc/meminfo").read_text():
            time.sleep(0.07)

    for target in (chatter, watch_settings, lambda: job.listener[0].recv(1)):
        threading.Thread(target=target, daemon=True).start()


def free_ports(count):
    """From below the range that the kernel gives to outgoing connections, which could take one meanwhile."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


def launch(variant, name, described):
    group, *options = variant.split(",")
    row = next(row for row in ROWS if row.hang.name == name)
    hang = row.hang
    for module in row.imports:
        importlib.import_module(module)
    kind = {"gloo": GlooJob, "mpi": MpiJob, "none": HangRun}[group]
    if "majority" in options:
        kind = type("Inverted", (kind,), {"guilty": property(lambda job: job.rank != job.culprit)})
    job = kind(**vars(ranks.job_from(described)))

    def work(job):
        if group != "none" and not hasattr(hang.play, "joins"):
            job.join()
            job.barrier()  # Or a fault could strike while others are still joining.
        hang.play(job)

    def play(job):
        if "noise" in options:
            make_noise(job)
        if "thread" in options:
            ThreadPoolExecutor(1).submit(work, job).result()
        else:
            work(job)

    if group == "mpi":
        job.rank = int(os.environ["PMI_RANK"])
        return ranks.play(dataclasses.replace(hang, play=play), job)
    if group == "gloo":
        import torch.distributed  # noqa: F401  Once, for all the forked ranks.

        os.environ.update(
            MASTER_ADDR="127.0.0.1", MASTER_PORT=job.shared["port_of_group"], GLOO_SOCKET_IFNAME="lo"
        )
    launched = [rank for rank in range(job.size) if hang.launched(job, rank)]
    ranks.fork_ranks(job, launched, lambda job: ranks.play(dataclasses.replace(hang, play=play), job))
