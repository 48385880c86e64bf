"""Brings initwatch into jobs that never import it.

`session` runs a monitor beside a job, and gives the job variables. Those make each of its interpreters load
`boot/sitecustomize`, which calls `auto`, which decides whether the process is a rank. The modules that load in
the job's processes (`auto`, `identify`, `imports`, `kill_notes`, `ray`) use only the standard library, and
never import torch or mpi4py.
"""
