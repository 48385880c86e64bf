"""What a relay does: runs ZeroMQ on the monitor's port, and carries messages between it and the monitor.

It reads from the network only while the monitor keeps up. Otherwise senders wait in their own sockets.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from collections.abc import Callable
from time import monotonic

import zmq

from .._base import native
from .._base.message_socket import MessageSocket
from .._channel.keys import derive
from .._channel.sockets import Listener, Uplink
from .._channel.token_bucket import TokenBucket
from .._probes import procfs

_BEAT_SEC = 0.5  # It sends a batch this often, if only an empty one.
_BATCH, _BATCH_BYTES, _GATHER_SEC = 500, 1 << 20, 0.03
_PORT = 4


def run_task(line: MessageSocket) -> None:
    """In the relay process. The first message is `serve` or `call`, with that function's arguments."""
    while not (orders := line.receive(_BEAT_SEC)):
        if line.ended:
            return
    task, arguments = orders[0]
    if task == "call":
        line.send("answered", _call(line, *arguments))
        return
    token, monitor_pid = arguments
    serve(line, os.dup(_PORT), token, lambda: procfs.is_alive(monitor_pid))
    if not procfs.is_alive(monitor_pid) or line.ended:
        socket.socket(fileno=_PORT).shutdown(socket.SHUT_RDWR)  # The monitor's forked workers hold copies.


def _call(line: MessageSocket, address: str, token: str, seconds: float) -> bool:
    """Whether a monitor that has this token answers in time."""
    give_up = monotonic() + seconds
    with contextlib.closing(Uplink(address, derive(token))) as link:
        while monotonic() < give_up and not line.ended:
            if link.socket.poll(200, zmq.POLLOUT):
                return True
            line.receive(0)
    return False


def _lacks_descriptors() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return False


def serve(
    line: MessageSocket, port: int, token: str, monitor_lives: Callable[[], bool] = lambda: True
) -> None:
    """Until the monitor says `close`, or has gone. It closes `port`."""
    try:
        listener = Listener(port, token)
        try:
            _carry(line, listener, monitor_lives)
        finally:
            listener.close(linger=0.1)
    except Exception as error:
        line.send("fault", str(getattr(error, "strerror", None) or error))


def _carry(line: MessageSocket, listener: Listener, monitor_lives: Callable[[], bool]) -> None:
    poller, ration, ranks = zmq.Poller(), TokenBucket(monotonic()), 1
    poller.register(listener.gate, zmq.POLLIN)
    beat_at, is_full = -_BEAT_SEC, False
    while not line.ended:
        now = monotonic()
        ration.renew(now, ranks)
        listener.admit()
        if is_due := now >= beat_at + _BEAT_SEC:
            if not monitor_lives():  # The line stays open for as long as a forked worker of its has a copy.
                return
            beat_at, is_full = now, _lacks_descriptors()
        batch = [] if line.has_unsent else listener.receive(_BATCH, _BATCH_BYTES, ration)
        if batch or (is_due and not line.has_unsent):
            line.send("batch", (batch, is_full))
        if not ration.is_left or (batch and ranks > _BATCH and not listener.socket.poll(0)):
            native.sleep(_GATHER_SEC)  # A turn for each message would cost more than the messages do.
        poller.register(listener.socket, 0 if line.has_unsent else zmq.POLLIN)
        poller.register(line.fileno(), zmq.POLLIN | (zmq.POLLOUT if line.has_unsent else 0))
        poller.poll(int(max(beat_at + _BEAT_SEC - monotonic(), 0.0) * 1000) + 1)
        for kind, body in line.receive(0):
            if kind == "close":
                return
            ranks, replies = body
            for peers, data in replies:
                for peer in peers:
                    listener.send(peer, data)
