"""Brings initwatch into jobs that never import it.

`_monitor.session` runs a monitor beside a job, and gives the job variables. Those make each of its interpreters
load `boot/sitecustomize`, which calls `start`. That hooks imports, and loads `auto` to arm a rank, `engine_hooks`
to follow an engine's startup, and `phases` for a process that is not a rank. They use only the standard library,
and never import torch, mpi4py or an engine.
"""
