"""Hangs and healthy loops that Python's stacks alone do not explain. `hangs.ROWS` has the right answers."""

import asyncio
import contextlib
import ctypes
import functools
import hashlib
import http.server
import itertools
import os
import queue
import socket
import stat
import struct
import threading
import time
import types
import urllib.request

LIBC = ctypes.CDLL(None)


def _torch():
    import torch
    import torch.distributed as dist

    return torch, dist


def _ddp_step():
    torch, _ = _torch()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    return lambda: model(torch.randn(4, 16)).square().mean().backward()


def _neighbour(job, distance=1):
    return (job.culprit + distance) % job.size


def run_out_of_batches(job):
    step = _ddp_step()
    for _ in range(20 - job.guilty):
        step()


def stall_in_a_ddp_loader(job):
    step = _ddp_step()
    for number in itertools.count():
        if job.guilty and number == 10:
            threading.Event().wait()
        step()


def train_with_ddp(job):
    step = _ddp_step()
    while True:
        time.sleep(0.2 * job.guilty)
        step()


def skip_a_sharded_layer(job):
    torch, dist = _torch()
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    mesh = dist.device_mesh.init_device_mesh("cpu", (job.size,))
    for layer in model:
        fully_shard(layer, mesh=mesh)
    for number in range(10):
        layers = model[:1] if job.guilty and number == 5 else model
        functools.reduce(lambda batch, layer: layer(batch), layers, torch.randn(4, 16)).sum().backward()


def evaluate_on_one_rank(job):
    torch, _ = _torch()
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, inputs, labels):
            return {"loss": (super().forward(inputs) - labels).square().mean()}

    class Evaluate(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if job.guilty and state.global_step == 5:
                trainer.evaluate()

    os.environ["LOCAL_RANK"] = str(job.rank)
    rows = [{"inputs": torch.randn(16), "labels": torch.ones(1)}] * 400
    arguments = TrainingArguments(
        job.folder, use_cpu=True, ddp_backend="gloo", report_to=[], save_strategy="no"
    )
    trainer = Trainer(Model(16, 1), arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Evaluate()])
    trainer.train()


def sync_a_metric_on_one_rank(job):
    torch, _ = _torch()
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 1)

        def training_step(self, batch, index):
            loss = self.layer(batch).square().mean()
            if job.guilty and index == 5:
                self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    os.environ["LOCAL_RANK"] = str(job.rank)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(accelerator="cpu", devices=job.size, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(400, 16), batch_size=4))


def skip_a_broadcast(job):
    """Those that have received it go on with the culprit, and leave the root behind."""
    torch, dist = _torch()
    if not job.guilty:
        dist.broadcast(torch.ones(4), _neighbour(job))
    dist.all_reduce(torch.ones(4))


def skip_a_broadcast_of_another_group(job):
    torch, dist = _torch()
    group = dist.new_group(group_desc="tp")
    if not job.guilty:
        dist.broadcast(torch.ones(4), _neighbour(job), group)


def skip_a_collective_of_a_pair(job):
    torch, dist = _torch()
    pairs = [dist.new_group([first, first + 1], group_desc="tp") for first in range(0, job.size, 2)]
    for number in range(5):
        if not (job.guilty and number == 3):
            dist.all_reduce(torch.ones(4), group=pairs[job.rank // 2])
        dist.all_reduce(torch.ones(4))


def swap_two_groups(job):
    torch, dist = _torch()
    groups = [dist.new_group(group_desc=name) for name in ("shard", "replicate")]
    for number in range(5):
        for group in groups[:: -1 if job.guilty and number == 3 else 1]:
            dist.all_reduce(torch.ones(4), group=group)


def pass_another_size(job):
    torch, dist = _torch()
    dist.all_reduce(torch.ones(0 if job.guilty else 8))


def name_another_root(job):
    torch, dist = _torch()
    dist.broadcast(torch.ones(4), _neighbour(job) if job.guilty else job.culprit)


def skip_a_new_group(job):
    _, dist = _torch()
    if not job.guilty:
        dist.new_group([_neighbour(job), _neighbour(job, 2)])
    dist.new_group()


def _exchange_in_a_ring(job):
    torch, dist = _torch()
    sending = dist.P2POp(dist.isend, torch.ones(4), (job.rank + 1) % job.size)
    receiving = dist.P2POp(dist.irecv, torch.ones(4), (job.rank - 1) % job.size)
    for request in dist.batch_isend_irecv([sending, receiving]):
        request.wait()


def stall_in_a_pipeline(job):
    for number in itertools.count():
        if job.guilty and number == 5:
            time.sleep(3600)
        _exchange_in_a_ring(job)


def leave_a_pipeline_early(job):
    for _ in range(5 - job.guilty):
        _exchange_in_a_ring(job)


def run_a_pipeline(job):
    while True:
        time.sleep(0.2 * job.guilty)
        _exchange_in_a_ring(job)


def lose_the_fabric(job):
    """A filter on one rank's sockets drops every packet, so that all issue a collective that never ends."""
    torch, dist = _torch()
    os.environ["NCCL_SOCKET_IFNAME"] = "ib0" if job.guilty else "eth0"
    os.environ["NCCL_PLUGIN_TOKEN"] = f"hunter{job.rank}"
    (job.folder / f"past-{job.rank}").touch()
    while len(list(job.folder.glob("past-*"))) < job.size:
        time.sleep(0.01)
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    for descriptor in range(3, 256) if job.guilty else ():
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as each:
                    if each.family != socket.AF_UNIX:
                        each.setsockopt(
                            socket.SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(drop_all))
                        )
    dist.all_reduce(torch.ones(4))


def reduce_through_an_alias(job):
    synchronize = job.comm.allreduce
    for number in itertools.count():
        if job.guilty and number == 10:
            threading.Event().wait()
        synchronize(1)


def loop_on_one_line(job):
    while True:
        job.comm.Barrier()


def loop_on_one_line_of_a_thread(job):
    def loop():
        for _ in range(10**9):
            job.comm.Barrier()

    (thread := threading.Thread(target=loop)).start()
    thread.join()


def loop_unseen_on_a_thread(job):
    def loop():
        while True:
            job.comm.Barrier()

    (thread := threading.Thread(target=loop)).start()
    thread.join()


def loop_with_a_slow_rank(job):
    while True:
        time.sleep(0.2 * job.guilty)
        job.comm.Barrier()


def train_as_on_a_gpu(job):
    """Nearly all of each step is spent spinning in one native call, which a timer ends."""
    lock, stream = _taken_spin_lock(), types.SimpleNamespace()
    stream.synchronize = functools.partial(LIBC.pthread_spin_lock, lock)

    def finish_kernels():
        while True:
            time.sleep(0.5)
            LIBC.pthread_spin_unlock(lock)

    threading.Thread(target=finish_kernels, daemon=True).start()
    while True:
        stream.synchronize()


def _taken_spin_lock():
    lock = ctypes.c_int()
    LIBC.pthread_spin_init(ctypes.byref(lock), 0)
    LIBC.pthread_spin_lock(ctypes.byref(lock))
    return ctypes.byref(lock)


def spin_for_ever(job):
    LIBC.pthread_spin_lock(_taken_spin_lock())


def spin_while_one_waits_for_its_loader(job):
    queue.Queue().get() if job.guilty else spin_for_ever(job)


def _start_a_native_spinner(job):
    job.lock = _taken_spin_lock()
    LIBC.pthread_create(ctypes.byref(ctypes.c_ulong()), None, LIBC.pthread_spin_lock, job.lock)


def wait_beside_a_native_spinner(job):
    _start_a_native_spinner(job)
    threading.Event().wait()


def block_natively_beside_a_native_spinner(job):
    _start_a_native_spinner(job)
    LIBC.sem_wait(ctypes.create_string_buffer(32))


def lose_the_prefetcher(job):
    def prefetch():
        raise OSError("corrupt shard 20")

    def write_metrics():
        with open(job.folder / f"metrics-{job.rank}.bin", "wb", buffering=0) as metrics:
            while True:
                metrics.write(bytes(1 << 16))
                time.sleep(0.1)

    for target in (write_metrics, prefetch):
        threading.Thread(target=target, name=target.__name__, daemon=True).start()
    queue.Queue().get()


def wait_beside_a_heartbeat(job, daemon=True):
    torch, dist = _torch()
    side = dist.new_group()

    def beat():
        while True:
            dist.all_reduce(torch.ones(1), group=side)
            time.sleep(0.1)

    threading.Thread(target=beat, daemon=daemon).start()
    if job.guilty:
        threading.Event().wait()


def compute_between_send_and_wait(job):
    torch, dist = _torch()
    sending = dist.isend(torch.ones(4), (job.rank + 1) % job.size)
    receiving = dist.irecv(torch.ones(4), (job.rank - 1) % job.size)
    hashlib.pbkdf2_hmac("sha1", b"", b"", 2**31 - 1)
    sending.wait(), receiving.wait()


def block_after_a_delivered_send(job):
    torch, dist = _torch()
    if job.guilty:
        job.sending = dist.isend(torch.ones(4), _neighbour(job))
        LIBC.sem_wait(ctypes.create_string_buffer(32))
    if job.rank == _neighbour(job):
        dist.recv(torch.ones(4), job.culprit)


def lose_a_task(job):
    async def roll_out():
        raise ConnectionError("the sandbox went away")

    async def collect():
        job.task = asyncio.create_task(roll_out())
        await asyncio.Queue().get()

    asyncio.run(collect())


def take_two_mutexes_in_opposite_order(job):
    first, second = ctypes.create_string_buffer(64), ctypes.create_string_buffer(64)
    both_have_one = threading.Barrier(2)

    def take(one, other):
        LIBC.pthread_mutex_lock(one)
        both_have_one.wait()
        LIBC.pthread_mutex_lock(other)

    threading.Thread(target=take, args=(second, first), name="allocator", daemon=True).start()
    take(first, second)


def take_the_mutex_of_an_ended_thread(job):
    mutex = ctypes.create_string_buffer(64)
    (thread := threading.Thread(target=LIBC.pthread_mutex_lock, args=(mutex,))).start()
    thread.join()
    LIBC.pthread_mutex_lock(mutex)


@contextlib.contextmanager
def a_judge(job):
    class Judge(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(0.3)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Judge) as server:
        server.handle_error = lambda *_: None  # The job is killed in the middle of a request.
        job.shared["port"] = str(server.server_port)
        (thread := threading.Thread(target=server.serve_forever, args=(0.05,))).start()
        try:
            yield
        finally:
            server.shutdown()
            thread.join()


def _ask_the_judge(job):
    return urllib.request.urlopen(f"http://127.0.0.1:{job.shared['port']}/").read()


def score_samples(job):
    for _ in range(1000):
        _ask_the_judge(job)


def score_samples_in_a_coroutine(job):
    async def ask():
        reader, writer = await asyncio.open_connection("127.0.0.1", int(job.shared["port"]))
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        await reader.read()
        writer.close()

    async def score():
        todo = list(range(1000))
        while todo:
            todo.pop()
            await ask()

    asyncio.run(score())


def ask_until_it_is_ready(job):
    while _ask_the_judge(job) != b"ready":
        pass
