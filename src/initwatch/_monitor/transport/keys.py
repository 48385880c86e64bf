"""The CURVE key pairs of a job. Both follow from its token, so nothing else has to be handed out."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import zmq
from zmq.utils import z85


class Keys(NamedTuple):
    monitor_public: bytes
    monitor_secret: bytes
    peer_public: bytes
    peer_secret: bytes


def derive(token: str) -> Keys:
    # PBKDF2 makes it slow to guess a weak token from a recorded handshake.
    seed = hashlib.pbkdf2_hmac("sha512", token.encode(errors="surrogateescape"), b"initwatch 1", 10_000)
    monitor, peer = z85.encode(seed[:32]), z85.encode(seed[32:])
    return Keys(zmq.curve_public(monitor), monitor, zmq.curve_public(peer), peer)
