"""The hangs that need no more than initwatch and its own dependencies."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import filelock

from .._base.threads import Event, OwnThread, wait_for_end
from .hang import Hang, HangRun

_WEIGHTS_BYTES = 1 << 30  # A sparse file, too large for any run to finish reading.
_AN_HOUR = 3600


def in_culprit(fault: Callable[[HangRun], object]) -> Callable[[HangRun], object]:
    return lambda job: fault(job) if job.guilty else None


def load_weights(job: HangRun) -> None:
    time.sleep(_AN_HOUR)


def get_stopped(job: HangRun) -> None:
    signal.raise_signal(signal.SIGSTOP)


def call_native_code(job: HangRun) -> None:
    ctypes.PyDLL(None).sleep(_AN_HOUR)


def get_killed(job: HangRun) -> None:
    signal.raise_signal(signal.SIGKILL)


def read_config(job: HangRun) -> NoReturn:
    raise FileNotFoundError("config.json is not in the model folder")


def take_cache_lock(job: HangRun) -> None:
    with filelock.FileLock(job.folder / "norm.lock"):
        pass


@contextlib.contextmanager
def another_job_holds_the_lock(job: HangRun) -> Iterator[None]:
    script = job.folder / "old_job.py"
    script.write_text("import filelock\nwith filelock.FileLock('norm.lock'):\n    input('held\\n')\n")
    pipes = subprocess.PIPE
    with subprocess.Popen([sys.executable, script.name], cwd=job.folder, stdin=pipes, stdout=pipes) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        job.shared["holder"] = str(holder.pid)
        try:
            yield
        finally:
            holder.kill()


def take_two_locks(job: HangRun) -> None:
    registry, cache, both_hold_one = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def evict() -> None:
        with cache:
            both_hold_one.wait()
            with registry:
                pass

    threading.Thread(target=evict, name="evictor", daemon=True).start()
    with registry:
        both_hold_one.wait()
        with cache:
            pass


@contextlib.contextmanager
def a_server_with_a_full_backlog(job: HangRun) -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server:
        job.shared["port"] = str(server.getsockname()[1])
        with socket.create_connection(server.getsockname()):
            yield


def connect_to_hub(job: HangRun) -> None:
    socket.create_connection(("127.0.0.1", int(job.shared["port"])))


def log_to_a_full_pipe(job: HangRun) -> None:
    _never_read, log = os.pipe()
    os.write(log, bytes(1 << 20))


def wait_for_status(job: HangRun) -> None:
    status = job.folder / "status.json"
    status.write_text('{"ready": false}' + " " * 100_000)
    while "true" not in status.read_text():
        time.sleep(0.05)


@contextlib.contextmanager
def a_weights_file(job: HangRun) -> Iterator[None]:
    with open(job.folder / "model.safetensors", "wb") as weights:
        weights.truncate(_WEIGHTS_BYTES)
    yield


def read_slowly(job: HangRun) -> None:
    with open(job.folder / "model.safetensors", "rb") as weights:
        while weights.read(1 << 17):
            time.sleep(0.1)


def map_slowly(job: HangRun) -> None:
    with open(job.folder / "model.safetensors", "rb") as file:
        weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for offset in range(0, len(weights), 1 << 19):
        weights[offset : offset + (1 << 19) : 4096]
        time.sleep(0.1)


@contextlib.contextmanager
def a_throttled_server(job: HangRun) -> Iterator[None]:
    closed = Event()

    def serve() -> None:
        with contextlib.suppress(OSError), server.accept()[0] as client:
            while not closed.wait(0.1):
                client.sendall(bytes(20_000))

    with socket.create_server(("127.0.0.1", 0)) as server:
        job.shared["port"] = str(server.getsockname()[1])
        thread = OwnThread("demo", serve)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            server.shutdown(socket.SHUT_RDWR)
            wait_for_end(thread, 5.0)


def download(job: HangRun) -> None:
    with socket.create_connection(("127.0.0.1", int(job.shared["port"])), timeout=60) as hub:
        while hub.recv(1 << 16):
            pass


def build_kernels(job: HangRun) -> None:
    started = job.folder / "building"
    while not job.guilty and not started.exists():
        time.sleep(0.02)
    with filelock.FileLock(job.folder / "jit.lock"):
        started.touch()
        (job.folder / "compiler.py").write_text("while True: pass\n")
        subprocess.run([sys.executable, "-S", "compiler.py"], cwd=job.folder, check=True)


def autotune(job: HangRun) -> None:
    best = 0
    for candidate in range(10**12):
        best = max(best, candidate * candidate % 1009)


HANGS = (
    Hang("straggler", "One rank never reaches the barrier", "straggler", in_culprit(load_weights)),
    Hang("stopped", "A rank is stopped by a signal", "stopped", in_culprit(get_stopped)),
    Hang("gil", "Native code keeps the GIL", "gil_held", in_culprit(call_native_code)),
    Hang("killed", "A rank is killed while loading", "died", in_culprit(get_killed)),
    Hang("raises", "One rank raises", "failed", in_culprit(read_config)),
    Hang("missing", "A rank is never launched", "never_started", lambda job: None,
         launched=lambda job, rank: rank != job.culprit),
    Hang("lock", "Another job holds a cache's lock", "lock_held", in_culprit(take_cache_lock),
         another_job_holds_the_lock),
    Hang("deadlock", "Two threads take two locks in opposite order", "deadlock", in_culprit(take_two_locks)),
    Hang("connect", "A connection never completes", "network", in_culprit(connect_to_hub),
         a_server_with_a_full_backlog),
    Hang("pipe", "A write to a pipe that nobody reads", "blocked_io", in_culprit(log_to_a_full_pipe)),
    Hang("polling", "Polling for a status that never comes", "straggler", in_culprit(wait_for_status)),
    Hang("cold-read", "Healthy: reading from cold storage", "slow", in_culprit(read_slowly), a_weights_file),
    Hang("cold-map", "Healthy: mapping from cold storage", "slow", in_culprit(map_slowly), a_weights_file),
    Hang("download", "Healthy: a large download", "slow", in_culprit(download), a_throttled_server),
    Hang("jit", "Healthy: a cold JIT build under a lock", "slow", build_kernels),
    Hang("compute", "Healthy: a long computation", "busy", in_culprit(autotune)),
)  # fmt: skip
