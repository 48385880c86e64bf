"""The flight recorder's dumps are pickles, and reading one must run nothing."""

import json
import os
import pickle
import random

import pytest

from tests.jobs import FUZZ_ROUNDS
from tests.logs import logs

WORLD = ("0", "default_pg")


def entry(number, name="all_reduce", size=4, *, group=WORLD, state="completed"):
    return {
        "process_group": group,
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "state": state,
        "retired": state == "completed",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "time_discovered_started_ns": None,
        "time_created_ns": 1798611265847689070,
        "duration_ms": 0.5,
    }


def dump(*entries, write=lambda data: pickle.dumps(data, 2)):
    config = {"0": {"ranks": "[0, 1, 2, 3]"}, "5": {"ranks": "[1, 3]"}}
    return write({"entries": [entry(1), *entries], "pg_config": config, "version": "2.10"})


def culprits(dumps):
    return logs.culprits(*dumps.values(), names=[f"/tmp/run7/nccl_trace_rank_{rank}" for rank in dumps])


OPEN = entry(2, state="scheduled")


@pytest.mark.parametrize(
    "write", [json.dumps, *(lambda data, each=each: pickle.dumps(data, each) for each in (2, 5))]
)
@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({0: [OPEN], 1: [OPEN], 2: [], 3: [OPEN]}, [2]),
        ({0: [entry(2)], 1: [entry(2)], 2: [], 3: [entry(2)]}, [2]),
        ({0: [OPEN], 1: [entry(2, size=8, state="started")], 2: [OPEN], 3: [OPEN]}, [1]),
        ({0: [OPEN], 1: [entry(1, group=("5", "tp"), state="started")], 2: [OPEN], 3: []}, [3]),
        ({0: [OPEN], 1: [OPEN], 3: [OPEN]}, []),
        (dict.fromkeys(range(4), (OPEN,)), []),
    ],
)
def test_the_ranks_ledgers_are_compared(write, entries, expected):
    assert culprits({rank: dump(*own, write=write) for rank, own in entries.items()}) == expected


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_pickle_that_names_code_is_refused_and_nothing_runs(tmp_path, protocol):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(OSError, match="more than plain data"):
        logs.read(pickle.dumps({"entries": [Maker()]}, protocol))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("seed", range(2))
def test_fuzz_a_damaged_dump_is_read_or_refused(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(5 * FUZZ_ROUNDS):
        data = bytearray(dump(OPEN))
        at = rng.randrange(2, len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 9999])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
        try:
            assert set(culprits({0: dump(OPEN), 1: dump(OPEN), 2: bytes(data)})) <= {0, 1, 2}
        except OSError:
            refused += 1
    assert 0 < refused < 5 * FUZZ_ROUNDS
