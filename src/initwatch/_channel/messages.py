"""What crosses the network: typed MessagePack, checked as it is decoded."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from .._model.evidence import Snapshot
from .._model.report import Report

LARGEST = 1 << 22  # A peer that sends more in one message is disconnected.


class Sighting(Struct, tag=True):
    """From a witness."""

    snapshot: Snapshot
    serial: int


class Question(Struct, tag=True):
    """From `initwatch status`."""

    fresh: bool = True  # Have the ranks looked at now, which takes a moment.


class Goodbye(Struct, tag=True):
    """From a witness that has heard that the startup is over, or that the monitor is closing."""

    session: str


class Receipt(Struct, tag=True, omit_defaults=True):
    """To a witness: for each sighting, and unprompted with serial 0. Also at once for a question."""

    serial: int = 0
    period: float = 0.0  # The monitor's own.
    pace: float = 0.0  # The least time between sightings that only tell of a new phase.
    report_dir: str = ""  # In the first receipts, for `_witness.last_word`.
    curious: bool = False  # Something is stalled, so look at a ready rank too.
    look: bool = False  # Look now.
    over: bool = False  # The startup is ready or has failed.
    closing: bool = False  # The monitor is going away before that.


class Answer(Struct, tag=True):
    """To `initwatch status`: one report for each world."""

    reports: list[Report]


Malformed = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
encode = msgspec.msgpack.encode
decode_upward = msgspec.msgpack.Decoder(Sighting | Question | Goodbye).decode
decode_downward = msgspec.msgpack.Decoder(Receipt | Answer).decode
