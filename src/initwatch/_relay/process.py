"""Starts and ends a relay process."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import Any

from .._base import child, native
from .._base.message_socket import MessageSocket
from .._base.threads import wait_until

if sys.platform == "linux":
    import posix  # gevent replaces the wait in `os`.

_MAIN = os.path.join(child.PACKAGE, "_relay", "__main__.py")
_REAP_SEC = 1.0


class RelayProcess:
    """`task` and `arguments` are as in `server.run_task`. `port` becomes its descriptor 4."""

    def __init__(self, task: str, arguments: Any, port: int | None = None) -> None:
        with child.LowDescriptorsFilled():
            ours, theirs = native.socket_pair()
        self.line = MessageSocket(ours)
        try:
            self._group = child.spawn(
                _MAIN,
                [theirs.fileno(), theirs.fileno() if port is None else port],
                with_stderr=False,
                INITWATCH_LIBRARIES=os.pathsep.join(child.import_path()),
            )
        except BaseException:
            self.line.close()
            raise
        finally:
            theirs.close()
        self.line.send(task, arguments)
        wait_until(lambda: self._reap(self._group), _REAP_SEC)

    @staticmethod
    def _reap(pid: int) -> bool:
        try:
            return posix.waitpid(pid, os.WNOHANG)[0] != 0
        except ChildProcessError:
            return True

    def end(self) -> None:
        self.line.receive(0)
        if not self.line.ended:  # It still holds its end, so the group's number is still its own.
            with contextlib.suppress(OSError):
                os.killpg(self._group, signal.SIGKILL)
        self.line.close()
        # Orphans go to a container's first process, so there it is a child after all.
        wait_until(lambda: self._reap(-self._group), _REAP_SEC)
