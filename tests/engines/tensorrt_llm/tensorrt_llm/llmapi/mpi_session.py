"""The proxy spawns its workers, or hands its task to those that the launch script has started."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from mpi4py.futures import MPIPoolExecutor

from .. import faults
from .._utils import mpi_comm
from ..executor.ipc import IpcQueue

LEADER_NODE = os.environ.get("TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR")


def _run_task(task, /, *args, **kwargs):
    faults.maybe_at("import")  # As when the task's module cannot be imported: none of its lines runs.
    task(*args, **kwargs)


class MpiPoolSession:
    n_workers, is_local = 2, True

    def __init__(self):
        env = {name: value for name, value in os.environ.items() if name.startswith(("TRTLLM", "TLLM"))}
        self.pool = MPIPoolExecutor(self.n_workers, path=sys.path, env=env)

    def submit(self, task, *args, **kwargs):
        return [self.pool.submit(_run_task, task, *args, **kwargs) for _ in range(self.n_workers)]

    def shutdown(self):
        self.pool.shutdown()

    def shutdown_abort(self):
        closing = threading.Thread(target=self.shutdown, daemon=True)
        closing.start()
        closing.join(2)
        if closing.is_alive():
            mpi_comm().Abort(1)


class RemoteMpiCommSessionClient:
    n_workers, is_local = 3, False

    def __init__(self):
        self.queue = IpcQueue(LEADER_NODE)

    def submit(self, task, *args, **kwargs):
        self.queue.put((task, args, kwargs))
        return []

    def shutdown(self):
        self.queue.put(None)

    shutdown_abort = shutdown


def create_session():
    return RemoteMpiCommSessionClient() if LEADER_NODE else MpiPoolSession()


def serve(ranks):
    """Rank 0 hands out the tasks, and runs its own on a pool thread."""
    queue = IpcQueue(LEADER_NODE, is_server=True)
    with ThreadPoolExecutor(2) as own:
        while (message := queue.get()) is not None:
            task, args, kwargs = message
            for pool in [ranks] * (mpi_comm().size - 1) + [own]:
                pool.submit(task, *args, **kwargs)
