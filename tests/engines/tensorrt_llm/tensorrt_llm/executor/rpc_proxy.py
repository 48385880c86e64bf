from ..llmapi.mpi_session import create_session
from .ipc import IpcQueue
from .rpc_worker import RpcWorker


class GenerationExecutorRpcProxy:
    def __init__(self):
        self.mpi_session, self.rpc_client = create_session(), IpcQueue()
        self.mpi_session.submit(RpcWorker.main_task, self.rpc_client.address)
        self.setup_engine_remote()

    def remote(self, method):
        self.rpc_client.put(method)
        return self.rpc_client.get()

    def setup_engine_remote(self):
        return self.remote("setup_engine")

    def shutdown(self):
        self.remote("shutdown")
        self.mpi_session.shutdown()
