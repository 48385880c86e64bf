from ..llmapi.mpi_session import create_session
from ..logger import logger
from .ipc import IpcQueue
from .worker import worker_main


class GenerationExecutorProxy:
    def __init__(self):
        self.mpi_session = create_session()
        self.worker_init_status_queue, self.request_queue = IpcQueue(), IpcQueue()
        addresses = self.worker_init_status_queue.address, self.request_queue.address
        self._start_executor_workers({"addresses": addresses, "sends_identities": self.mpi_session.is_local})

    def _start_executor_workers(self, worker_kwargs):
        self.mpi_futures = self.mpi_session.submit(worker_main, **worker_kwargs)
        status = self._wait_for_executor_workers_ready()
        if status[0] != "READY":
            self._fail_initialization(f"Executor worker returned error: {status[1]}")

    def _wait_for_executor_workers_ready(self):
        while True:
            if self.worker_init_status_queue.poll(1):
                status = self.worker_init_status_queue.get()
                self.worker_init_status_queue.put("ACK")
                if status[0] != "IDENTITIES":
                    return status
            elif done := [future for future in self.mpi_futures if future.done()]:
                self._fail_initialization(
                    f"Executor worker died during initialization: {done[0].exception()!r}"
                )

    def _fail_initialization(self, message):
        logger.error(message)
        self.mpi_session.shutdown_abort()
        raise RuntimeError(message)

    def shutdown(self):
        self.request_queue.put(None)
        self.mpi_session.shutdown()
