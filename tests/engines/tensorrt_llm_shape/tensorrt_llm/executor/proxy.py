"""The proxy. With an address as its argument it hands its task to a leader node, and otherwise spawns workers."""

import importlib
import os
import sys

import zmq


class GenerationExecutorProxy:
    def __init__(self, context, submit):
        self.status = context.socket(zmq.PULL)
        submit(f"tcp://127.0.0.1:{self.status.bind_to_random_port('tcp://127.0.0.1')}")
        self._start_executor_workers()
        self.status.close()

    def _start_executor_workers(self):
        while not self.status.poll(1000):
            pass


def main():
    with zmq.Context() as context:
        if sys.argv[1:]:
            with context.socket(zmq.PAIR) as leader:
                leader.connect(sys.argv[1])
                GenerationExecutorProxy(context, leader.send_string)
                leader.send_string("")
        else:
            from mpi4py.futures import MPIPoolExecutor

            task = importlib.import_module("tensorrt_llm.executor.worker").worker_main
            with MPIPoolExecutor(3, path=sys.path, main=False) as pool:
                GenerationExecutorProxy(
                    context, lambda address: [pool.submit(task, address) for _ in range(3)]
                )
    os.write(1, b"served\n")
