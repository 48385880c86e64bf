"""Many processes on one cache. The tests run it small, benchmarks/locks.py in full, both also under Wine.

    python stress.py build FOLDER ROUNDS      builders are killed at random; build-without-flock also breaks flock
    python stress.py publish FOLDER COUNT     half of the processes publish, and half read without pause
    python stress.py plain FOLDER COUNT       the same with bare os.replace and open, for comparison

It prints one line of JSON. A hang shows as the caller's timeout.
"""

import collections
import errno
import hashlib
import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import initwatch

PROCESSES = 16
SEED = 7


def sealed(chance):
    """Bytes that show whether they are whole."""
    body = chance.randbytes(chance.randrange(1, 32768))
    return hashlib.sha256(body).digest() + body


def is_whole(data):
    return hashlib.sha256(data[32:]).digest() == data[:32]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def build_one_round(folder, number, chance):
    """Odd rounds build a folder of three files, even rounds a file. Returns what this process then sees."""

    def build(temp):
        data = sealed(chance)
        if number % 2:
            temp.mkdir()
        for file in [temp / name for name in "abc"] if number % 2 else [temp]:
            with open(file, "wb", buffering=0) as output:
                output.write(data[:20])
                if chance.random() < 0.1:
                    die()
                time.sleep(chance.random() * 0.002)
                output.write(data[20:])
        with open(folder / f"completed-{number}", "ab") as log:
            log.write(b".")
        if chance.random() < 0.2:
            with open(folder / f"doomed-{number}", "ab") as log:
                log.write(b".")
            # It dies somewhere in our own code: the flush, the rename, the clean-up or the release.
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 0.003))

    result = initwatch.build_once(folder / f"round-{number}" / "result", build)
    if signal.setitimer(signal.ITIMER_REAL, 0)[0]:
        die()
    parts = {file.read_bytes() for file in ([result / name for name in "abc"] if number % 2 else [result])}
    data = parts.pop()
    return data[:32].hex() if is_whole(data) and not parts else "torn"


def builder(folder, orders, answers, seed):
    for line in os.fdopen(orders):
        number = int(line)
        os.write(answers, f"{build_one_round(folder, number, random.Random(f'{seed}/{number}'))}\n".encode())


class Seat:
    """One of the sixteen. It is filled again whenever its process is killed."""

    def __init__(self, folder, number):
        self.folder, self.number, self.kills = folder, number, 0
        self.fill()

    def fill(self):
        (orders, self.orders), (self.answers, answers) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                builder(self.folder, orders, answers, f"{SEED}/{self.number}/{self.kills}")
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        os.close(orders)
        os.close(answers)

    def order(self, number):
        os.write(self.orders, b"%d\n" % number)

    def answer(self, number):
        while not (line := os.read(self.answers, 100)):
            assert self.reap() in (-signal.SIGKILL, -signal.SIGALRM), "a builder failed by itself"
            self.kills += 1
            self.fill()
            self.order(number)
        return line.decode().strip()

    def reap(self):
        os.close(self.orders)
        os.close(self.answers)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def run_builders(folder, rounds):
    def count(name):
        return (folder / name).stat().st_size if (folder / name).exists() else 0

    initwatch.build_once  # noqa: B018 (loaded once, not in every child)
    seats = [Seat(folder, number) for number in range(PROCESSES)]
    totals = dict.fromkeys(("torn", "published_twice", "built_needlessly", "partial_results_left"), 0)
    try:
        for number in range(rounds):
            kills = sum(seat.kills for seat in seats)
            for seat in seats:
                seat.order(number)
            seen = {seat.answer(number) for seat in seats}
            kills = sum(seat.kills for seat in seats) - kills
            totals["torn"] += "torn" in seen
            totals["published_twice"] += len(seen) > 1
            # A complete build is repeated only if its process was killed before it could publish.
            totals["built_needlessly"] += count(f"completed-{number}") > 1 + min(
                kills, count(f"doomed-{number}")
            )
            cache = folder / f"round-{number}"
            left = [file for file in cache.glob(".*/result") if not file.samefile(cache / "result")]
            totals["partial_results_left"] += len(left)
            shutil.rmtree(cache)
    finally:
        for seat in seats:
            os.kill(seat.pid, signal.SIGKILL)
            seat.reap()
    return {"rounds": rounds, "kills": sum(seat.kills for seat in seats), **totals}


def replace_plainly(path, data):
    draft = Path(f"{path}.{os.getpid()}")
    draft.write_bytes(data)
    os.replace(draft, path)


def user(way, role, folder, count, seed):
    """A reader does at least `count` reads, and goes on until the publishers are done."""
    path, chance, totals = Path(folder, "entry"), random.Random(seed), collections.Counter()
    publish, read = initwatch.publish, initwatch.read_published
    if way == "plain":
        publish, read = replace_plainly, Path.read_bytes
    print("ready", flush=True)
    input()
    while totals[role] < int(count) or (role == "reads" and not Path(folder, "done").exists()):
        totals[role] += 1
        try:
            if role == "publishes":
                publish(path, sealed(chance))
            else:
                totals["torn"] += not is_whole(read(path))
        except OSError as error:
            totals[f"failed_{role}"] += 1
            if way != "plain":
                print(repr(error), file=sys.stderr)
    print(json.dumps(totals))


def run_users(way, folder, count, processes=PROCESSES):
    initwatch.publish(folder / "entry", sealed(random.Random(SEED)))
    half = processes // 2

    def start(number):
        role = "publishes" if number < half else "reads"
        command = [sys.executable, __file__, "user", way, role, folder, -(-count // half), SEED + number]
        process = subprocess.Popen(
            map(str, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert process.stdout.readline() == "ready\n"
        return process

    with ThreadPoolExecutor(4) as pool:
        users = list(pool.map(start, range(processes)))
    for process in users:
        process.stdin.write("go\n")
        process.stdin.flush()
    totals = collections.Counter(torn=0, failed_publishes=0, failed_reads=0)
    for number, process in enumerate(users):
        if number == half:
            (folder / "done").touch()
        totals.update(json.loads(process.communicate()[0]))
    return totals


def main(mode, folder, count, *processes):
    folder = Path(folder)
    folder.mkdir(parents=True)
    if mode == "build-without-flock":
        import fcntl

        import faults

        fcntl.flock = faults.failing_flock(folder.resolve(), errno.ENOLCK)
        logging.disable(logging.WARNING)
    if mode.startswith("build"):
        return run_builders(folder, int(count))
    return run_users(mode, folder, int(count), *map(int, processes))


if __name__ == "__main__":
    if sys.argv[1] == "user":
        user(*sys.argv[2:])
    else:
        print(json.dumps(main(*sys.argv[1:])))
