"""A small training loop on CUDA and NCCL, with a fault in rank 1: `torchrun --nproc-per-node 3 train.py FAULT`."""

import os
import sys
import time

import torch
import torch.distributed as dist

fault, rank = sys.argv[1], int(os.environ["RANK"])
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    os.environ["NCCL_HOSTID"] = (
        f"host-{rank}"  # NCCL lets ranks share a GPU only if they seem to be on two hosts.
    )
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("nccl")
if (fault, rank) == ("missing-at-start", 1):
    time.sleep(3600)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1).cuda())

for step in range(40):
    here = fault if (rank, step) == (1, 5) else ""
    if here == "missing":
        time.sleep(3600)
    # The GPU counts this many of its cycles, which is about half a second, or else years.
    torch.cuda._sleep(10**18 if here == "endless-kernel" else 10**9)
    running = torch.ones(1, device="cuda").item()
    loss = model(torch.randn(8, 1024, device="cuda")).square().mean()
    loss.backward()
    if here != "skipped":
        dist.broadcast(torch.ones(1 << 22, device="cuda"), 0)
    dist.all_reduce(loss)
    running = loss.item()
dist.destroy_process_group()
