"""Ranks that spin in a library with CUDA's names, as the victims of a hang do on a GPU. It is built with gcc."""

import shutil
import subprocess
import sys

import pytest

from tests.integrations.watched import report, run, verdict

pytestmark = [pytest.mark.system, pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")]

LIBRARY = """
#include <time.h>
static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec / 1e9; }
void WAIT(volatile long *steps, int rank, long step) {
    for (double end = now() + 0.3; now() < end;) ;
    steps[rank] = step;
    for (int other = 0; other < 3; other++) while (steps[other] < step) now();
}
"""
RANK = """
import ctypes, mmap, os, sys, threading
rank, call, stuck = int(os.environ["RANK"]), getattr(ctypes.CDLL("./wait.so"), sys.argv[1]), int(sys.argv[2])
steps = (ctypes.c_long * 3).from_buffer(mmap.mmap(os.open("steps", os.O_RDWR), 24))
for step in range(1, 20):
    if (rank, step) == (stuck, 3):
        threading.Event().wait()
    call(steps, rank, ctypes.c_long(step))
"""
# Makes perf_event_open fail as under Docker, or kill its caller as under systemd.
FILTER = """
import ctypes, os, struct, sys
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 298), (6, 0, 0, int(sys.argv[1], 0)), (6, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc = ctypes.CDLL(None)
assert not libc.prctl(38, 1, 0, 0, 0) and not libc.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(program)))
os.execvp(sys.argv[2], sys.argv[2:])
"""


def start(jobs, function, stuck, prefix=()):
    command = [
        "gcc",
        "-O1",
        "-shared",
        "-fPIC",
        f"-DWAIT={function}",
        "-xc",
        "-",
        "-o",
        jobs.folder / "wait.so",
    ]
    subprocess.run(command, input=LIBRARY.encode(), check=True)
    (jobs.folder / "steps").write_bytes(bytes(24))
    launch = f'for r in 0 1 2; do RANK=$r WORLD_SIZE=3 "$0" "$1" {function} {stuck} & done; wait'
    return run(jobs, "sh", "-c", launch, sys.executable, jobs.script(RANK), period=2, prefix=prefix)


def test_a_wait_for_the_gpu_is_known_whatever_the_line_says(jobs):
    job = start(jobs, "cudaStreamSynchronize", stuck=1)
    assert "inferred" not in verdict(jobs, "straggler", [1], [0, 2])["findings"][0]
    job.expect(r"waiting  ranks 0,2 in a GPU call(.|\n)*Native cudaStreamSynchronize, in wait\.so")


@pytest.mark.parametrize("function", ["cudaStreamSynchronize", "some_other_wait"])
def test_a_loop_of_such_waits_on_one_line_is_no_stall(jobs, function):
    assert start(jobs, function, stuck=-1).finish() == ""
    assert report(jobs)["state"] == "ready"


@pytest.mark.parametrize("action", ["0x50001", "0x80000000"], ids=["refused", "killed"])
def test_without_sampling_the_rank_is_still_named_and_the_report_says_what_is_missing(jobs, action):
    job = start(jobs, "cudaStreamSynchronize", stuck=1, prefix=(sys.executable, jobs.script(FILTER), action))
    assert verdict(jobs, "straggler", [1], [0, 2])["findings"][0]["inferred"]
    job.expect(r"STALLED: rank 1 (.|\n)*missing: native frames could not be read: .*perf_event_open")
    assert "lost its witness" not in job.output
