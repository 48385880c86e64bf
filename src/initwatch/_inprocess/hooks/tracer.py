"""Under Yama, lets `initwatch run` and its witness read this process, whether or not it becomes a rank.

A process can name only one tracer: see `_inprocess.yama`. This names `run` as the interpreter starts, and again in each
forked child. At those moments the job has named none, and if it does so later, its own choice stands.
"""

from __future__ import annotations

import os

from ..._base.pids import ancestors

_PR_SET_PTRACER = 0x59616D61


def admit(run: int) -> None:
    if run not in ancestors(os.getpid()):  # A launcher has carried the variable to another host.
        return
    try:
        import _ctypes as raw  # `ctypes` would double the cost of a short-lived interpreter.

        prctl = raw.dlsym(raw.dlopen(None), "prctl")  # type: ignore[attr-defined, arg-type, unused-ignore]
    except (ImportError, OSError, AttributeError):
        return

    def name_run() -> None:
        raw.call_function(prctl, (_PR_SET_PTRACER, run, 0, 0, 0))  # type: ignore[attr-defined, unused-ignore]

    name_run()
    os.register_at_fork(after_in_child=name_run)
