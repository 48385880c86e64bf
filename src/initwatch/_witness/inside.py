"""Starts the witness as a thread of the rank: for `witness="thread"`, and where no process can start.

Every rank imports this module, so it needs only the standard library until it is called.
"""

from __future__ import annotations

import socket
from contextlib import suppress

from .._base.threads import OwnThread, wait_for_end
from .._inprocess.shared_state import SharedState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._inprocess.protocol import RankConfig

_IMPORT_SEC = 10.0


def _import_witness(*, with_monitor: bool) -> None:
    """Imports on another thread, where no Ctrl-C can land. Interrupting a native module's load can crash."""

    def load() -> None:
        with suppress(Exception):  # `start_thread` imports again, and raises the error to its caller.
            from . import witness  # noqa: F401

            if with_monitor:
                from . import monitor_client  # noqa: F401

    loader = OwnThread("import", load)
    try:
        loader.start()
        wait_for_end(loader, _IMPORT_SEC)
    except BaseException:
        # Let the imports finish before a Ctrl-C goes on. An eval() on any thread, as in namedtuple, makes
        # Python forget the Ctrl-C, and exit with status 1 instead of by SIGINT.
        wait_for_end(loader, _IMPORT_SEC)
        raise


def start_thread(sock: socket.socket, state: SharedState, config: RankConfig) -> OwnThread:
    """The thread ends when the other end of `sock` closes."""
    _import_witness(with_monitor=config["monitor"] is not None)
    from .witness import Witness

    witness = Witness(sock, state, config)

    def run() -> None:
        with suppress(Exception):  # run() has closed the socket, so the watcher logs the loss.
            witness.run()

    thread = OwnThread("witness", run)
    thread.start()
    return thread
