"""What the ledger and the native frames cost. `run_overhead.py` has the cost of a DDP step as a whole."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import psutil

from initwatch._sources.system.native import nccl_recorder, stack

# gloo's recorder has the layout of NCCL's, and needs no GPU.
GLOOS = rb"libtorch_cpu\.so", b"_ZZN4c10d14FlightRecorderIN3c105EventEE3getEvE8instance"

# Two ranks train with DDP under a short period, so that they are looked at often, and then rank 1 stops.
RANK = """
import os, sys, time, timeit, torch, torch.distributed as dist, initwatch
from initwatch._inprocess import recorder, watcher
rank, seconds = int(sys.argv[1]), float(sys.argv[2])
torch.set_num_threads(1)
dist.init_process_group("gloo", f"file://{sys.argv[3]}/store", rank=rank, world_size=2)
model, batch = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64)), torch.randn(32, 64)

took, handle = {"ask": [], "ask_details": []}, watcher.Watcher._handle
def timed(self, message):
    began = time.thread_time()
    handle(self, message)
    took.get(message[0], []).append(1e3 * (time.thread_time() - began))
watcher.Watcher._handle = timed

def exchange():
    for work in [dist.isend(batch[0], 1 - rank), dist.irecv(batch[1], 1 - rank)]:
        work.wait()

plain = {name: vars(dist.ProcessGroup)[name] for name in ("send", "recv")}
recorder.note_messages()
noting, best = {name: getattr(dist.ProcessGroup, name) for name in plain}, [1e9, 1e9]
for turn in range(200):
    for name, method in (plain, noting)[turn % 2].items():
        setattr(dist.ProcessGroup, name, method)
    best[turn % 2] = min(best[turn % 2], timeit.timeit(exchange, number=50, timer=time.process_time))

def say(*words):
    rank or print(*words, flush=True)

say(f"a send and a receive of 256 bytes, noted over plain: {best[1] / best[0]:.2f}")
initwatch.arm(rank, stall_warn_sec=4, logger=type("Quiet", (), {"warning": lambda self, text: None})())
go_on, end = torch.ones(1), time.monotonic() + seconds
while go_on:
    model(batch).sum().backward()
    dist.broadcast(go_on.fill_(time.monotonic() < end), 0)
asks = took["ask"]
say(f"the GIL while it trains: at most {max(asks):.2f} ms in {len(asks)} looks; {len(took['ask_details'])} dumps")
work = rank or dist.barrier(async_op=True)
dump_sec = timeit.timeit(recorder.read, number=1, timer=time.thread_time)
say(f"the GIL once it has stalled, for a full recorder: {1e3 * dump_sec:.0f} ms, once")
say("waiting")
model(batch).sum().backward() if rank == 0 else time.sleep(600)
"""


def read_natively(pid: int) -> tuple[float, int]:
    began = time.perf_counter()
    found = stack.read(pid, pid)
    return 1e3 * (time.perf_counter() - began), len(found.frames if found else ())


def read_recorder(pid: int) -> tuple[float, int]:
    began = time.perf_counter()
    entries = nccl_recorder.read(pid, *GLOOS)
    return 1e3 * (time.perf_counter() - began), len(entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default="30", help="of training")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", RANK]
        options = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE, "text": True}
        ranks = [
            subprocess.Popen([*command, rank, parser.parse_args().seconds, folder], **options)
            for rank in "01"
        ]
        try:
            for line in iter(ranks[0].stdout.readline, "waiting\n"):
                print(line or sys.exit("the rank has failed"), end="")
            time.sleep(1)
            before = psutil.Process().memory_info().rss
            (first, frames), (later, _) = read_natively(ranks[0].pid), read_natively(ranks[0].pid)
            grown = (psutil.Process().memory_info().rss - before) / 1e6
            print(
                f"{frames} native frames through libtorch: {first:.0f} ms and {grown:.1f} MB, then {later:.1f} ms"
            )
            (first, entries), (later, _) = read_recorder(ranks[0].pid), read_recorder(ranks[0].pid)
            print(f"{entries} entries of the recorder from memory: {first:.0f} ms, then {later:.0f} ms")
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


if __name__ == "__main__":
    main()
