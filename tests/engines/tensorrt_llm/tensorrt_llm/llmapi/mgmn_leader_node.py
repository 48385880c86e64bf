from mpi4py.futures import MPICommExecutor

from .._utils import mpi_comm
from .mpi_session import serve

with MPICommExecutor(mpi_comm()) as executor:
    if executor is not None:
        serve(executor)
