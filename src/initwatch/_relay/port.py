"""The monitor's TCP port. The monitor itself holds it, so that it outlives any one relay."""

from __future__ import annotations

import contextlib
import errno
import os
import socket

import psutil

from .._base.child import LowDescriptorsFilled
from .._base.message_socket import identity

_SILENT_PEER_SEC = 600
_ANY_HOST = ("*", "0.0.0.0", "[::]")
_BACKLOG = 4096


class CannotListen(OSError):
    """At the address that the caller chose."""


def _interface(host: str) -> tuple[str, bool]:
    """The IP address for an address, a host's name or a network device's; and whether it was a device."""
    if host == "*" or host.startswith("["):
        return "0.0.0.0" if host == "*" else host[1:-1], False
    try:
        return socket.gethostbyname(host), False
    except (OSError, UnicodeError):
        for each in psutil.net_if_addrs().get(host, ()):
            if each.family == socket.AF_INET:
                return each.address, True
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV)) from None


class Port:
    """`address` is for ranks anywhere, and `local_address` for this host."""

    def __init__(self, listen: str | None) -> None:
        host, _, number = (listen or "tcp://127.0.0.1:0").removeprefix("tcp://").rpartition(":")
        try:
            interface, is_device = _interface(host)
            with LowDescriptorsFilled():
                self._socket = socket.create_server(
                    (interface, int(number)),
                    family=socket.AF_INET6 if host.startswith("[") else socket.AF_INET,
                    backlog=_BACKLOG,
                    dualstack_ipv6=host == "[::]" and socket.has_dualstack_ipv6(),
                )
        except OSError as error:
            if listen is None or error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            advice = (
                "choose another port, or 0 for any" if error.errno == errno.EADDRINUSE else "name this host"
            )
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise CannotListen(error.errno, f"cannot listen on {listen}: {reason}; {advice}") from None
        self._socket.setblocking(False)
        self._identity = identity(self.fileno())
        if hasattr(socket, "TCP_DEFER_ACCEPT"):
            # The kernel keeps a connection that sends nothing, so that it costs the relay no descriptor.
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _SILENT_PEER_SEC)
        bound, port = self._socket.getsockname()[:2]
        if host in _ANY_HOST:
            self.local_address, self.address = (
                f"tcp://127.0.0.1:{port}",
                f"tcp://{socket.gethostname()}:{port}",
            )
        else:
            self.local_address = f"tcp://{f'[{bound}]' if ':' in bound else bound}:{port}"
            self.address = self.local_address if is_device else f"tcp://{host}:{port}"

    def fileno(self) -> int:
        return self._socket.fileno()

    def is_ours(self) -> bool:
        """False once the job has closed every descriptor."""
        return identity(self.fileno()) == self._identity

    def copy(self) -> int:
        with LowDescriptorsFilled():
            return self._socket.dup().detach()

    def turn_away(self) -> None:
        """Closes the connections that wait. With no descriptor for them, libzmq would try without pause."""
        with contextlib.suppress(OSError):
            for _ in range(_BACKLOG if self.is_ours() else 0):
                self._socket.accept()[0].close()

    def close(self) -> None:
        if not self.is_ours():
            self._socket.detach()
            return
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # A forked worker may hold a copy.
        self._socket.close()
