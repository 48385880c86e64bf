"""The operating system's own threads, locks, sleep and poll, whatever the job has patched.

gevent and eventlet replace these with versions that run on the job's own thread. A watcher built from
those would hang when the job does, and a blocking call of ours would stop every greenlet. The job may
patch before or after it imports initwatch, so take these names from here and not from their modules.
"""

from __future__ import annotations

import _socket
import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _thread
    import select
    import time
else:

    def _unpatched(name, function):
        """The native module, or a private copy of it if `function` has been replaced."""
        module = __import__(name)
        if getattr(getattr(module, function, None), "__module__", None) == name:
            return module
        spec = module.__spec__
        copy = spec.loader.create_module(spec)
        spec.loader.exec_module(copy)
        return copy

    _thread = _unpatched("_thread", "get_ident")
    select = _unpatched("select", "select")
    time = _unpatched("time", "sleep")

Lock, RLock = _thread.allocate_lock, _thread.RLock
start_new_thread = _thread.start_new_thread
get_ident, get_native_id = _thread.get_ident, _thread.get_native_id
sleep = time.sleep
_poll, _select = getattr(select, "poll", None), select.select
_POLLIN, _POLLOUT = 1, 4


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """On Windows `_socket` has no socketpair(), so the one that `socket` emulates is used."""
    return getattr(_socket, "socketpair", socket.socketpair)()


class Selector:
    """Waits for descriptors. It uses poll() where there is one, since select() takes none above 1023."""

    def __init__(self, readable: list[int], writable: int | None = None) -> None:
        self._lists = readable, [] if writable is None else [writable]
        self._poll = None if _poll is None else _poll()
        if self._poll is not None:
            for descriptor in {*readable, *self._lists[1]}:
                events = _POLLIN if descriptor in readable else 0
                self._poll.register(descriptor, events | (_POLLOUT if descriptor == writable else 0))

    def wait(self, timeout: float) -> list[int]:
        """The descriptors that are ready, or have been closed at the other end."""
        if self._poll is None:
            readable, writable, _ = _select(*self._lists, [], max(timeout, 0.0))
            return readable + writable
        events = self._poll.poll(timeout * 1000 if timeout > 0 else 0)
        return [descriptor for descriptor, _ in events] if events else []
