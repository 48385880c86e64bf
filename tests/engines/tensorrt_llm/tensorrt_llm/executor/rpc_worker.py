import threading

from .._torch.pyexecutor.py_executor import PyExecutor
from .._utils import mpi_comm, mpi_rank
from .ipc import IpcQueue


class RpcWorker:
    def __init__(self):
        self.shutdown_event = threading.Event()

    def setup_engine(self):
        mpi_comm().barrier()
        self.engine = PyExecutor()

    def shutdown(self):
        self.engine.shutdown()
        self.shutdown_event.set()

    def _answer_calls(self, address):
        server = IpcQueue(address)
        while True:
            server.put(getattr(self, server.get())())

    @staticmethod
    def main_task(address):
        worker = RpcWorker()
        if mpi_rank() != 0:  # Its task returns, and only its executor's thread runs on.
            worker.setup_engine()
        else:
            threading.Thread(target=worker._answer_calls, args=[address], daemon=True).start()
            worker.shutdown_event.wait()
