from types import SimpleNamespace

from ... import faults
from ..._utils import mpi_comm


def init_pp_comm(mapping):
    faults.maybe_at("nccl")
    mpi_comm().barrier()


class PyTorchModelEngine:
    def __init__(self):
        mapping = SimpleNamespace(has_pp=lambda: True)
        if mapping.has_pp():
            init_pp_comm(mapping)
        faults.maybe_at("load")

    def warmup(self):
        mpi_comm().allreduce(1)
