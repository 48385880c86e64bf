"""What every rank runs under the launch script. Rank 0 hands out the tasks, and runs its own on a pool thread."""

import sys
from concurrent.futures import ThreadPoolExecutor

import zmq
from mpi4py import MPI
from mpi4py.futures import MPICommExecutor
from tensorrt_llm.executor.worker import worker_main


def get(socket):
    return socket.recv_string()


def serve(ranks):
    with zmq.Context() as context, context.socket(zmq.PAIR) as proxy, ThreadPoolExecutor(2) as own:
        proxy.bind(sys.argv[1])
        while status_address := get(proxy):
            for pool in [ranks] * (MPI.COMM_WORLD.size - 1) + [own]:
                pool.submit(worker_main, status_address)


with MPICommExecutor(MPI.COMM_WORLD) as executor:
    if executor is not None:
        serve(executor)
