from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from os import getpid

from .. import faults
from .._torch.pyexecutor.py_executor import PyExecutor
from .._utils import mpi_comm, mpi_rank
from ..logger import logger
from .ipc import IpcQueue


class GenerationExecutorWorker:
    def __init__(self):
        self.engine = PyExecutor()

    def block_subordinates(self):
        if mpi_rank() != 0:
            self.engine.wait_shutdown()


def _incoming_requests(request_queue):
    while (request := request_queue.get()) is not None:
        yield request


def worker_main(
    addresses,
    sends_identities,
):
    faults.maybe_at("entry")
    mpi_comm().barrier()
    is_leader = mpi_rank() == 0
    if is_leader:
        worker_init_status_queue, request_queue = map(IpcQueue, addresses)
        postprocessors = ProcessPoolExecutor(1, get_context("fork"))
        postprocessors.submit(int).result()
    identities = mpi_comm().allgather(getpid())
    if is_leader and sends_identities:
        worker_init_status_queue.notify_with_retry(("IDENTITIES", identities))

    try:
        worker = GenerationExecutorWorker()
    except Exception as error:
        logger.error(f"Failed to initialize executor on rank {mpi_rank()}: {error}")
        if is_leader:  # The others only log and return.
            worker_init_status_queue.notify_with_retry(("ERROR", repr(error)))
        return

    ready_msg = "READY", None
    if faults.is_at("ready"):
        worker_init_status_queue.notify_with_retry = lambda message: False
    worker.block_subordinates()
    if is_leader:
        if not worker_init_status_queue.notify_with_retry(ready_msg):
            logger.warning("Failed to deliver ready signal to proxy, continuing anyway")
        for request in _incoming_requests(request_queue):
            worker.engine.requests.put(request)
        worker.engine.shutdown()
        postprocessors.shutdown()
