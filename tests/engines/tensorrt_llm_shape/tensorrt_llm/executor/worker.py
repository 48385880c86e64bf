"""A worker. FAULT is such as "hold 0" or "raise 1"."""

import os
import time
from pathlib import Path

import zmq
from mpi4py import MPI


def mpi_barrier():
    MPI.COMM_WORLD.Barrier()


def load_weights():
    fault, _, rank = os.environ.get("FAULT", "").partition(" ")
    if rank != str(MPI.COMM_WORLD.rank):
        return
    if fault == "raise":
        raise MemoryError("no room for the weights")
    os.write(1, b"holding %d\n" % os.getpid())
    while not Path(os.environ["FAULT_FOLDER"], "go").exists():
        time.sleep(0.1)


class GenerationExecutorWorker:
    def __init__(self):
        load_weights()
        mpi_barrier()


def worker_main(status_address):
    try:
        GenerationExecutorWorker()
    except Exception as error:  # As in the real one, only the leader tells the proxy.
        print(f"rank {MPI.COMM_WORLD.rank} failed: {error!r}", flush=True)
        return
    if MPI.COMM_WORLD.rank == 0:
        with zmq.Context() as context, context.socket(zmq.PUSH) as status:
            status.connect(status_address)
            status.send(b"ready")
