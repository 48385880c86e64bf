from mpi4py import MPI  # noqa: F401  The real package starts MPI as it is imported.
