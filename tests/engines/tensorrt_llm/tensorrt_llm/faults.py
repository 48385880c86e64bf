"""TRTLLM_FAULT is a kind, a place and a rank, such as "hold load 1".

The kinds are hold, slow and raise. The first two last until a file `go` is in TRTLLM_FAULT_FOLDER.
"""

import os
import time
from pathlib import Path

from ._utils import mpi_rank


def is_at(place):
    return os.environ.get("TRTLLM_FAULT", "").split()[1:] == [place, str(mpi_rank())]


def maybe_at(place):
    if not is_at(place):
        return
    kind, folder = os.environ["TRTLLM_FAULT"].split()[0], Path(os.environ["TRTLLM_FAULT_FOLDER"])
    if kind == "raise":
        raise MemoryError(f"no room in {place}")
    os.write(1, b"holding %d\n" % os.getpid())
    with open(folder / "weights.bin", "w+b", 0) as weights:
        weights.truncate(1 << 34)
        while not (folder / "go").exists():
            weights.read(1 << 20 if kind == "slow" else 0)
            time.sleep(0.05)
