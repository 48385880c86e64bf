"""The monitor's TCP port. The monitor itself holds it, so that it outlives any one relay."""

from __future__ import annotations

import contextlib
import errno
import os
import socket

import psutil

from ..._base.descriptors import OwnSocket, above_standard_streams

_SILENT_PEER_SEC = 600
_ANY_HOST = ("*", "0.0.0.0", "[::]")
_BACKLOG = 4096


class CannotListen(OSError):
    """The address that the caller chose cannot be bound."""


def _interface(host: str) -> tuple[str, bool]:
    """The IP address that `host` stands for, and whether `host` named a network device such as eth0."""
    if host == "*" or host.startswith("["):
        return "0.0.0.0" if host == "*" else host[1:-1], False
    try:
        return socket.gethostbyname(host), False
    except (OSError, UnicodeError):
        for entry in psutil.net_if_addrs().get(host, ()):
            if entry.family == socket.AF_INET:
                return entry.address, True
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV)) from None


class Port(OwnSocket):
    """`address` is for ranks anywhere, and `local_address` for this host."""

    def __init__(self, listen: str | None) -> None:
        host, _, number = (listen or "tcp://127.0.0.1:0").removeprefix("tcp://").rpartition(":")
        try:
            interface, is_device = _interface(host)
            with above_standard_streams():
                server = socket.create_server(
                    (interface, int(number)),
                    family=socket.AF_INET6 if host.startswith("[") else socket.AF_INET,
                    backlog=_BACKLOG,
                    dualstack_ipv6=host == "[::]" and socket.has_dualstack_ipv6(),
                )
        except OSError as error:
            if listen is None or error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            is_taken = error.errno == errno.EADDRINUSE
            advice = "choose another port, or 0 for any" if is_taken else "name this host"
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise CannotListen(error.errno, f"cannot listen on {listen}: {reason}; {advice}") from None
        super().__init__(server)
        if hasattr(socket, "TCP_DEFER_ACCEPT"):
            # The kernel keeps a connection that sends nothing, so that it costs the relay no descriptor.
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _SILENT_PEER_SEC)
        bound, port = self._socket.getsockname()[:2]
        if host in _ANY_HOST:
            self.local_address = f"tcp://127.0.0.1:{port}"
            self.address = f"tcp://{socket.gethostname()}:{port}"
        else:
            self.local_address = f"tcp://{f'[{bound}]' if ':' in bound else bound}:{port}"
            self.address = self.local_address if is_device else f"tcp://{host}:{port}"

    def copy(self) -> int:
        """A new descriptor for the port, which the caller must close."""
        with above_standard_streams():
            return self._socket.dup().detach()

    def turn_away(self) -> None:
        """Accepts and closes waiting connections. With no descriptor for them, libzmq would spin on accept()."""
        with contextlib.suppress(OSError):
            for _ in range(_BACKLOG if self.is_ours() else 0):
                self._socket.accept()[0].close()

    def close(self) -> None:
        self.hang_up()  # Closing is not enough, because a forked worker may hold a copy.
        self.drop()
