"""Loads the witness into the rank, where it is to be a thread. Standard library only, until it is called.

Another thread makes the imports, where no Ctrl-C can land: a native module that is interrupted while
it loads can crash the process.
"""

from __future__ import annotations

import contextlib
from importlib import import_module

from .._base.threads import OwnThread, wait_for_end

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from typing import Any

    from .._rank.shared_state import SharedState
    from .._rank.witness_handle import Witness

_IMPORT_SEC = 10.0


def start_thread(end: socket.socket, board: SharedState, brief: dict[str, Any]) -> Witness:
    def load() -> None:
        with contextlib.suppress(Exception):  # It comes again below, where it is reported.
            import_module(".inside", __package__)
            if brief["monitor"] is not None:
                import_module(".monitor_client", __package__)

    loading = OwnThread("import", load)
    try:
        loading.start()
        wait_for_end(loading, _IMPORT_SEC)
    except BaseException:
        # An eval() on any thread, as in namedtuple, makes Python forget a Ctrl-C and exit with status 1.
        wait_for_end(loading, _IMPORT_SEC)
        raise
    from .inside import ThreadWitness

    return ThreadWitness(end, board, brief)
