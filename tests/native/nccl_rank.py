"""Runs the real NCCL's bootstrap with no GPU: `python nccl_rank.py LIBRARY ABSENT_RANK`.

`ncclCommInitRank` needs a driver, so this calls the function below it on a zeroed communicator. The offsets are
those of the one build that the Makefile installs. Past the bootstrap it would crash, so some rank must be absent.
One beyond the world stands for a broken link: every rank of the job then waits.

Before 2.27.3, RAS read a communicator's table of peers before it was there. The flag that guards it since is set here
from the start, so a status query crashes this build as it did those.
"""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

RANK_AT, SIZE_AT, ABORT_FLAG_AT, HAS_PEERS_AT = 0x120F28, 0x120F2C, 0x1220B0, 0x70D0
BOOTSTRAP, EXPORTED = "_Z13bootstrapInitiPvP8ncclCommS1_", "ncclGetUniqueId"

library, absent = sys.argv[1], int(sys.argv[2])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
nccl, unique_id, shared = ctypes.CDLL(library), ctypes.create_string_buffer(128), Path("unique-id")
assert nccl.ncclGetUniqueId(unique_id) == 0
if rank == 0:
    Path("draft").write_bytes(unique_id.raw)
    Path("draft").rename(shared)
while not shared.exists():
    time.sleep(0.02)
unique_id.raw = shared.read_bytes()

rows = map(str.split, subprocess.check_output(["nm", "--defined-only", library], text=True).splitlines())
addresses = {name: int(address, 16) for address, _, name in rows}
base = ctypes.cast(nccl.ncclGetUniqueId, ctypes.c_void_p).value - addresses[EXPORTED]
bootstrap = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, *[ctypes.c_void_p] * 3)(base + addresses[BOOTSTRAP])
communicator, abort_flag = ctypes.create_string_buffer(1 << 22), ctypes.c_uint()
ctypes.c_int.from_buffer(communicator, RANK_AT).value = rank
ctypes.c_int.from_buffer(communicator, SIZE_AT).value = max(size, absent + 1)
ctypes.c_void_p.from_buffer(communicator, ABORT_FLAG_AT).value = ctypes.addressof(abort_flag)
ctypes.c_bool.from_buffer(communicator, HAS_PEERS_AT).value = True

if rank == absent:
    time.sleep(3600)
bootstrap(1, unique_id, communicator, None)
