"""One monitor and many ranks: real authenticated connections, 40-frame stacks, the default period's traffic.

Usage: PYTHONPATH=. python benchmarks/scale.py [RANKS]
"""

from __future__ import annotations

import multiprocessing
import resource
import sys
import tempfile
import time
from multiprocessing.synchronize import Event

import psutil
import zmq
from diagnosis import CULPRIT, one_straggler

import initwatch
from initwatch._base.settings import DEFAULT_PERIOD, look_interval
from initwatch._channel import messages
from initwatch._channel.keys import derive
from initwatch._model.evidence import Progress
from tests.jobs import relay_of

PROCESSES = 4
HEARTBEAT = look_interval(DEFAULT_PERIOD)
_READING = (Progress("read", 0.0, 1e8, "/models/a.safetensors", 1),)


def witnesses(ranks: range, environ: dict[str, str], stall: Event, done: Event) -> None:
    keys, context = derive(environ["INITWATCH_TOKEN"]), zmq.Context()
    context.max_sockets = len(ranks) + 16
    links = {rank: context.socket(zmq.DEALER) for rank in ranks}
    for link in links.values():
        link.curve_serverkey, link.curve_publickey = keys.monitor_public, keys.peer_public
        link.curve_secretkey = keys.peer_secret
        link.heartbeat_ivl = int(2000 * HEARTBEAT)  # As a witness's.
        link.connect(environ["INITWATCH_MONITOR"])
    stalled, pace = False, 0.0
    while not done.is_set():
        began = time.monotonic()
        for number, (rank, link) in enumerate(links.items()):
            if (stall.is_set() and not stalled) or done.is_set():
                break
            time.sleep(max(began + number * pace - time.monotonic(), 0))
            seen = one_straggler(rank, 0, progress=() if stalled else _READING)
            link.send(messages.encode(messages.Sighting(seen, 9)))
            while link.poll(0):
                link.recv()
        # All at once, when they stall.
        pace = 0.0 if stall.is_set() and not stalled else HEARTBEAT / len(links)
        stalled = stall.is_set()
    context.destroy(linger=0)


class Quiet:
    def warning(self, record: str) -> None:
        pass


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def megabytes(processes: list[psutil.Process]) -> float:
    return sum(each.memory_info().rss for each in processes) / 1e6


def live(size: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    spawn, me = multiprocessing.get_context("spawn"), psutil.Process()
    stall, done = spawn.Event(), spawn.Event()
    with (
        tempfile.TemporaryDirectory() as folder,
        initwatch.Monitor(size, logger=Quiet(), report_dir=folder) as monitor,
    ):
        both = [me, relay_of(monitor.env())]
        arguments = [
            (range(first, size, PROCESSES), monitor.env(), stall, done) for first in range(PROCESSES)
        ]
        senders = [spawn.Process(target=witnesses, args=each, daemon=True) for each in arguments]
        began = time.monotonic()
        for sender in senders:
            sender.start()
        while sum(seen.liveness == "alive" for seen in monitor.poll(0.5).snapshots) < size:
            pass
        print(f"{size} ranks connected in {time.monotonic() - began:.0f} s")
        before = cpu_seconds(both)
        report = monitor.poll(3 * HEARTBEAT)
        share = (cpu_seconds(both) - before) / (3 * HEARTBEAT)
        lost = sum(seen.liveness != "alive" for seen in report.snapshots)
        print(f"then {share:.0%} of a core and {megabytes(both):.0f} MB, with {lost} unreachable")
        stall.set()
        began = time.monotonic()
        while [(f.cause, f.culprits, len(f.waiting)) for f in monitor.poll(0.1).findings] != [
            ("straggler", [CULPRIT], size - 1)
        ]:
            pass
        took, memory = time.monotonic() - began, megabytes(both)
        print(f"all stall at once: the right verdict after {took:.1f} s, in {memory:.0f} MB")
        done.set()
        for sender in senders:
            sender.join()


if __name__ == "__main__":
    live(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000)
