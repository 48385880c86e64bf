"""Made-up hangs whose truth is known, built from source text through the same code that a witness uses."""

import functools
from typing import NamedTuple

from initwatch._base import rank_sets
from initwatch._model.evidence import Frame, Snapshot, Thread
from initwatch._sources.source_context import around
from tests.snapshots import C10D, PERIOD, did, lock, rank

# {a} to {d} are variables, and {note} is a comment or nothing.
SOURCE = """\
import time {note}
from mpi4py import MPI {note}
{a} = MPI.COMM_WORLD {note}
{b} = {a}.Split({a}.rank % 2) {note}
def start({c}, {d}): {note}
    {a}.Barrier() {note}
    {a}.allreduce(1) {note}
    {b}.Barrier() {note}
    {b}.allreduce(1) {note}
    dist.barrier() {note}
    dist.all_reduce({c}) {note}
    dist.all_reduce({c}, group={d}) {note}
    dist.broadcast({c}, 0, {d}) {note}
    dist.recv({c}, src={d}) {note}
    time.sleep(600) {note}
    {c}.recv(1) {note}
    {c}.read() {note}
    {c}.call({d}) {note}
    {d}.init() {note}
    with {c}: {note}
        pass
    while not {c}.exists(): {note}
        time.sleep(0.1) {note}
    {d}.wait() {note}
"""
PLAIN = {"a": "comm", "b": "half", "c": "thing", "d": "other", "note": ""}
FILELOCK = ("/v/site-packages/filelock/_api.py", "acquire")


class Hang(NamedTuple):
    snapshots: list
    findings: dict  # By cause, the culprits.


@functools.cache
def _thread_parts(source, line):
    return around(source, line)


class Builder:
    """`order`: the rank that plays each part."""

    def __init__(self, order, words=PLAIN):
        self.order, self.size, self.source = order, len(order), SOURCE.format(**words)

    def at(self, part, line, library=None, snapshot=(), **fields):
        context = _thread_parts(self.source, line)
        frames = (Frame("/job/main.py", 9, "<module>"), Frame("/job/engine.py", line, "start", context.code))
        frames += (Frame(library[0], 9, library[1]),) if library else ()
        thread = Thread("MainThread", frames, 1, 1, True, communicator=context.communicator, **fields)
        return rank(self.order[part], thread, **dict(snapshot))

    def torch(self, part, line, call, **facts):
        return self.at(part, line, (C10D, call), blocked="futex", facts={"group": "", **facts})

    def spinning(self, part, line):
        return self.at(part, line, None, {"progress": did("cpu"), "settings": {"mpi4py": "4"}}, wakes=True)

    def locking(self, part, holder):
        waiting = {"blocked": "sleep", "wakes": True, "facts": {"path": "/cache/a.lock"}}
        return self.at(part, 20, FILELOCK, {"locks": lock(holder)}, **waiting)

    def ranks(self, *parts):
        return sorted(self.order[part] for part in parts)


WAITERS = {
    "gloo": lambda b, part: b.torch(part, 10, "barrier"),
    "mpi": lambda b, part: b.spinning(part, 6),
    "mpi_init": lambda b, part: b.at(part, 2, None, {"liveness": "frozen"}, blocked="poll"),
    "handle": lambda b, part: b.at(part, 24, blocked="futex"),
}
FAULTS = {
    "straggler": lambda b, part: b.at(part, 15, blocked="sleep"),
    "network": lambda b, part: b.at(part, 16, blocked="socket", target="10.0.0.9:443"),
    "blocked_io": lambda b, part: b.at(part, 17, blocked="file_system", target="/nfs/w.bin"),
    "gil_held": lambda b, part: b.at(part, 19, None, {"liveness": "frozen"}, blocked="sleep"),
    "stopped": lambda b, part: b.at(part, 18, None, {"liveness": "stopped"}),
    "lock_held": lambda b, part: b.locking(part, 4_000_711),
    "slow": lambda b, part: b.at(part, 17, None, {"progress": did("read")}, wakes=True),
    "never_started": lambda b, part: Snapshot(
        b.order[part], liveness="unseen", period=PERIOD, silent_sec=PERIOD
    ),
}


def _faults(waiter, *causes):
    def build(b):
        faulty = [FAULTS[cause](b, part) for part, cause in enumerate(causes)]
        waiting = [WAITERS[waiter](b, part) for part in range(len(causes), b.size)]
        return Hang(faulty + waiting, {cause: b.ranks(part) for part, cause in enumerate(causes)})

    return build


def _first_and_rest(first, rest, findings):
    return lambda b: Hang([first(b, 0), *(rest(b, part) for part in range(1, b.size))], findings(b))


def _strided_groups(call, line):
    def build(b):
        groups = [rank_sets.to_text(b.order[parity::2]) for parity in (0, 1)]
        calls = [(12, "all_reduce"), (line, call)]
        return Hang([b.torch(p, *calls[p % 2], group=groups[p % 2]) for p in range(b.size)], {"unknown": []})

    return build


def _ring(b):
    receiving = [b.torch(part, 14, "recv", src=str(b.order[part - 1])) for part in range(b.size)]
    return Hang(receiving, {"deadlock": sorted(b.order)})


def _nobody(b):
    return {"unknown": []}


HANGS = {
    **{f"{cause} beside {waiter}": _faults(waiter, cause) for cause in FAULTS for waiter in WAITERS},
    "two faults": _faults("gloo", "network", "stopped"),
    "a lock and a straggler": _faults("mpi", "lock_held", "straggler"),
    "gloo diverges": _first_and_rest(
        lambda b, p: b.torch(p, 11, "all_reduce"), WAITERS["gloo"], lambda b: {"diverged": b.ranks(0)}
    ),
    "mpi diverges": _first_and_rest(
        lambda b, p: b.spinning(p, 7), WAITERS["mpi"], lambda b: {"diverged": b.ranks(0)}
    ),
    "a rank holds the lock": _first_and_rest(
        FAULTS["straggler"], lambda b, p: b.locking(p, 100 + b.order[0]), lambda b: {"lock_held": b.ranks(0)}
    ),
    "most in a native wait": _first_and_rest(
        WAITERS["gloo"], lambda b, p: b.at(p, 18, blocked="futex"), _nobody
    ),
    "most poll a file": _first_and_rest(
        WAITERS["gloo"], lambda b, p: b.at(p, 23, blocked="sleep", wakes=True), _nobody
    ),
    "all in one collective": _first_and_rest(WAITERS["gloo"], WAITERS["gloo"], _nobody),
    "all in MPI_Init": _first_and_rest(WAITERS["mpi_init"], WAITERS["mpi_init"], _nobody),
    "a split communicator": lambda b: Hang(
        [b.spinning(p, 8 + p % 2) for p in range(b.size)], {"unknown": []}
    ),
    "strided groups in one call": _strided_groups("all_reduce", 12),
    "strided groups in two calls": _strided_groups("broadcast", 13),
    "a ring": _ring,
}
