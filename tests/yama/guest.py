"""Runs inside the virtual machine, not as root. Prints one line of JSON for each case."""

import json
import os
import signal
import subprocess
import sys

PR_SET_PTRACER = 0x59616D61
RANK = f"""
import ctypes, initwatch, os, subprocess, sys
def name(tracer): assert ctypes.CDLL(None).prctl({PR_SET_PTRACER}, ctypes.c_ulong(tracer), 0, 0, 0) == 0
READS = "import sys; open(f'/proc/{{input()}}/mem', 'rb')"
def start(): return subprocess.Popen([sys.executable, "-Sc", READS], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
handler = None
exec(sys.argv[1])
initwatch.arm(0, stall_warn_sec=3)
exec(sys.argv[2])
handler = handler or start()
handler.communicate(b"%d" % os.getpid())
print("armed", os.getpid(), handler.returncode == 0, flush=True)
def freeze(): ctypes.PyDLL(None).sleep(600)
freeze()
"""
MPI_RANK = """
import initwatch
from mpi4py import MPI
with initwatch.arm():
    comm, data = MPI.COMM_WORLD, bytearray(8 << 20)
    comm.Barrier()
    comm.Sendrecv(bytes([comm.rank + 1]) * len(data), 1 - comm.rank, recvbuf=data)
    print("received", set(data) == {2 - comm.rank})
"""
RUN = ["env", "INITWATCH_RANK_LOG=full", sys.executable, "-m", "initwatch", "run", "--"]
CASES = {
    "nothing granted": ("", ""),
    "nothing granted, arming again": ("", "initwatch.disarm(); initwatch.arm(0, stall_warn_sec=3)"),
    "any, before": ("name(-1)", ""),
    "any, before arming again": ("", "name(-1); initwatch.disarm(); initwatch.arm(0, stall_warn_sec=3)"),
    "its parent, before": ("name(os.getppid())", ""),
    "its crash handler, before": ("handler = start(); name(handler.pid)", ""),
}


def sibling_can_read(pid):
    command = [sys.executable, "-Sc", f"open('/proc/{pid}/mem', 'rb')"]
    return subprocess.run(command, capture_output=True).returncode == 0


def try_case(before, after, prefix=()):
    command = [*prefix, sys.executable, "-c", RANK, before, after]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as rank:
        _, pid, handler = next(line for line in rank.stdout if line.startswith("armed")).split()
        result = {"handler": handler == "True", "sibling": sibling_can_read(pid)}
        result["witness"] = next(
            ("in freeze" in line for line in rank.stdout if "in freeze" in line or "refused" in line), False
        )
        os.kill(int(pid), signal.SIGKILL)
        rank.communicate()
    return result


def main():
    with open("/proc/sys/kernel/yama/ptrace_scope") as scope:
        print("RESULT", json.dumps({"machine": {"scope": scope.read().strip(), "root": os.geteuid() == 0}}))
    for case, code in CASES.items():
        print("RESULT", json.dumps({case: try_case(*code)}), flush=True)
    for case in ("nothing granted", "its parent, before", "its crash handler, before"):
        print("RESULT", json.dumps({f"run: {case}": try_case(*CASES[case], RUN)}), flush=True)
    options = [
        "--oversubscribe",
        "--mca",
        "btl",
        "self,vader",
        "--mca",
        "pml",
        "ob1",
        "--mca",
        "plm",
        "isolated",
    ]
    options += ["--mca", "btl_vader_single_copy_mechanism", "cma", "-x", "MPI4PY_LIBMPI=libmpi.so.40"]
    done = subprocess.run(
        ["mpiexec.openmpi", *options, "-n", "2", sys.executable, "-c", MPI_RANK],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(
        "RESULT",
        json.dumps({"open mpi": [done.returncode, sorted(done.stdout.splitlines())[:8]]}),
        flush=True,
    )


if __name__ == "__main__":
    main()
