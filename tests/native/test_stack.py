"""Native frames of real threads in real libraries."""

import ctypes.util
import itertools
import os
import platform
import random
import struct
import sys
from pathlib import Path

import pytest

from initwatch._diagnosis.waits import from_native
from initwatch._model.evidence import Thread
from initwatch._sources.system.native import stack, unwind
from initwatch._sources.system.native.elf import Elf, short_name
from tests.jobs import FUZZ_ROUNDS, until

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="native frames are read on x86-64 only"
)
PRELUDE = """
import ctypes, os, threading
libc = ctypes.CDLL(None)
def there():
    print("there", threading.get_native_id(), os.getpid(), flush=True)
"""


def waits_in(jobs, source, kind):
    """Returns the job, and what is read of the thread that called there(), once it is in that kind of wait."""
    job = jobs.python(PRELUDE + source)
    tid, pid = map(int, job.expect(r"there (\d+) (\d+)").groups())
    seen = [None]

    def reached():
        seen[0] = found = stack.read(pid, tid)
        thread = found and Thread(
            "", native=from_native.significant_frames(found.frames), spins=found.spins, blocked="futex"
        )
        return found and (claim := from_native.claim(thread)) and claim.kind == kind and (found, claim)

    return job, *until(reached, lambda: f"{kind}, not {seen[0]}")


def test_a_mutex_gives_its_owner(jobs):
    source = """
mutex = ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(mutex)
threading.Thread(target=lambda: (there(), libc.pthread_mutex_lock(mutex))).start()
"""
    job, found, _ = waits_in(jobs, source, "mutex")
    assert found.owner == job.pid


def test_the_loaders_lock_is_told_from_another_mutex(jobs):
    source = """
os.mkfifo("plugin.so")
threading.Thread(target=libc.dlopen, args=(b"./plugin.so", 2)).start()
writer = open("plugin.so", "wb")
there()
libc.dlopen(b"libm.so.6", 2)
"""
    job, found, claim = waits_in(jobs, source, "mutex")
    assert claim.library == "loader" and found.owner not in (0, job.pid)


@pytest.mark.torch
def test_a_child_that_was_forked_after_openmp_waits_for_its_team(jobs):
    source = """
import torch
torch.set_num_threads(2)
torch.ones(1 << 20).exp()
if os.fork():
    os.wait()
there()
torch.ones(1 << 20).exp()
"""
    waits_in(jobs, source, "openmp")


@pytest.mark.system
def test_a_spin_is_told_from_work(jobs):
    source = "lock = ctypes.c_int(0)\nthere()\nlibc.pthread_spin_lock(ctypes.byref(lock))"
    waits_in(jobs, source, "spin")
    for work in (
        "sum(range(10**13))",
        "while True: pass",
        "import hashlib; hashlib.pbkdf2_hmac('sha1', b'', b'', 10**9)",
    ):
        job = jobs.python(f"{PRELUDE}there()\n{work}")
        job.expect("there")
        readings = (
            found for _ in range(1000) if (found := stack.read(job.pid, job.pid)) and found.spins is not None
        )
        assert [found.spins for found in itertools.islice(readings, 10)] == [False] * 10, work
        job.popen.kill()


def test_reading_a_thread_does_not_interrupt_its_system_call(jobs):
    source = """
events = ctypes.create_string_buffer(64)
poll = libc.epoll_create(1)
libc.epoll_ctl(poll, 1, 0, (ctypes.c_int * 3)(1))
there()
print("returned", libc.epoll_wait(poll, events, 1, -1))
"""
    job = jobs.python(PRELUDE + source)
    job.expect("there")

    def is_in_epoll():
        found = stack.read(job.pid, job.pid)
        return found and "epoll_wait" in [frame.function for frame in found.frames]

    until(lambda: Path(f"/proc/{job.pid}/wchan").read_text() in ("ep_poll", "do_epoll_wait"))
    assert all(is_in_epoll() for _ in range(20))
    job.tell()
    assert "returned 1" in job.finish()


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZN4c10d4Work4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE", "c10d::Work::wait"),
        ("_ZNK4gloo9transport3tcp4Pair4readEv", "gloo::transport::tcp::Pair::read"),
        ("_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE", "std::condition_variable::wait"),
        ("_ZN3foo12_GLOBAL__N_13barIiEEvv", "foo::bar"),
        ("_Z13bootstrapInitiPvP8ncclCommS1_", "bootstrapInit"),
        ("_ZL17socketRingConnectP17ncclSocketAddress", "socketRingConnect"),
        ("ncclCommInitRank.cold.120", "ncclCommInitRank"),
    ],
)
def test_a_symbol_is_shortened_to_its_qualified_name(symbol, name):
    assert short_name(symbol) == name


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the C library's file")
def test_fuzz_a_damaged_library_gives_only_the_expected_errors():
    ctypes.CDLL(ctypes.util.find_library("m"))
    maps = Path("/proc/self/maps").read_text().split()
    whole = Path(
        next(path for path in maps if os.path.basename(path).startswith(("libm.so", "libm-")))
    ).read_bytes()
    rng, found = random.Random(1), 0
    for _ in range(FUZZ_ROUNDS * 10):
        damage = rng.choice([0, 0.002, 0.05])

        def read(at, length, damage=damage):
            data = bytearray(whole[at : at + length])
            for _ in range(min(int(len(data) * damage + rng.random() * 2 * bool(damage) * damage * 10), 50)):
                data[rng.randrange(len(data)) if data else slice(0)] = rng.randrange(256) if data else b""
            return bytes(data)

        try:
            elf = Elf(read)
            start, _ = unwind.row_at(elf, elf.address_of(rng.randrange(len(whole) // 2)))
            found += bool(elf.name_of(start))
        except (ValueError, OverflowError, struct.error):
            pass
    assert found
