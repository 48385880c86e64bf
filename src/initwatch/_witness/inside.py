"""The witness as a thread of the rank: for `witness="thread"`, and where no child can start."""

from __future__ import annotations

import socket
from typing import Any

from .._base.threads import OwnThread
from .._rank.shared_state import SharedState
from .witness import Witness


class ThreadWitness:
    def __init__(self, end: socket.socket, board: SharedState, brief: dict[str, Any]) -> None:
        self._witness = Witness(end, board, brief, None)
        self._thread = OwnThread("witness", self._run)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._witness.run()
        except Exception:
            pass  # Its line has closed, and the watcher logs the loss.

    def gone(self) -> bool:
        return not self._thread.is_alive()

    def is_stopped(self) -> bool:
        return False

    def end(self) -> None:
        """It leaves by itself when the line closes."""
