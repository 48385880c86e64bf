from mpi4py import MPI


def mpi_comm():
    return MPI.COMM_WORLD


def mpi_rank():
    return mpi_comm().Get_rank()
