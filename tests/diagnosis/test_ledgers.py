"""The ledger, from the recorder's JSON to a verdict. NCCL's entries are made up, after torch's source."""

import json
import random

import pytest
from msgspec import structs

from initwatch._diagnosis.verdict import diagnose
from initwatch._diagnosis.waits.flight_recorder import ledger_of
from initwatch._model.evidence import NativeFrame, Progress
from tests.jobs import FUZZ_ROUNDS
from tests.snapshots import causes, did, rank, sleeping, thread

CUDA = (NativeFrame("libcudart.so.12", "cudaStreamSynchronize"), NativeFrame("libcuda.so.1", ""))


def entry(name, number, group="0", *, done=True, size=8, p2p=0, title="default_pg"):
    return {
        "process_group": [group, title], "profiling_name": name, "collective_seq_id": number, "p2p_seq_id": p2p,
        "is_p2p": bool(p2p), "retired": done, "state": "scheduled", "thread_id": "1", "input_sizes": [[size]],
        "input_dtypes": ["Float"],
    }  # fmt: skip


def with_ledger(number, entries, main=None, members=None, outsider=None, unread=(), **fields):
    main = main or thread("loss = float(total)", native=CUDA)
    raw = {"dumps": [json.dumps({"entries": entries}).encode()], "members": members or {"0": []}}
    raw["unread"] = dict.fromkeys(unread, "it is off")
    return rank(
        number,
        main,
        ledger=ledger_of({**raw, "made": len(raw["members"]) + (number == outsider), "messages": []}, [main]),
        **fields,
    )


def reduces(issued, finished, **last):
    entries = [entry("nccl:all_reduce", n, done=n <= finished) for n in range(1, issued + 1)]
    return [*entries, entry(**{"name": "nccl:all_reduce", "number": issued + 1, "done": False, **last})]


def test_on_a_gpu_the_first_unfinished_collective_is_the_one_awaited():
    ranks = [with_ledger(n, reduces(300, 9)) for n in range(3)] + [
        with_ledger(3, reduces(9, 9)[:-1], sleeping())
    ]
    (found,) = diagnose(ranks, 4)
    assert (found.cause, found.culprits, found.waiting, found.inferred) == (
        "straggler",
        [3],
        [0, 1, 2],
        False,
    )
    assert "rank 3 has not issued all_reduce, number 10 of the default group" in found.evidence


@pytest.mark.parametrize(
    ("odd", "told"),
    [
        ({"name": "nccl:broadcast"}, "broadcast as number 10"),
        ({"size": 6}, "all_reduce of 6 Float as number 10"),
    ],
)
def test_another_operation_or_size_is_named(odd, told):
    (found,) = diagnose([with_ledger(n, reduces(9, 9, **odd if n == 2 else {})) for n in range(4)], 4)
    assert (found.cause, found.culprits) == ("diverged", [2]) and told in found.summary


def test_sizes_that_may_rightly_differ_name_nobody():
    ranks = [with_ledger(n, reduces(9, 9, name="nccl:all_to_all", size=8 + (n == 2))) for n in range(4)]
    assert causes(ranks) == [("unknown", [])]


def test_a_rank_whose_recorder_was_not_read_is_not_taken_to_have_issued_nothing():
    ranks = [
        with_ledger(0, reduces(5, 5)),
        with_ledger(1, reduces(5, 5)),
        with_ledger(2, [], unread=["nccl"]),
    ]
    assert causes(ranks) == [("unknown", [])]


def test_ranks_that_wait_in_torch_with_no_collective_in_their_ledgers_are_told_so():
    def missing(ranks):
        (found,) = diagnose(ranks, 2)
        return [line for line in found.evidence if line.startswith("missing: no ledger")]

    in_torch = thread("loss.item()", native=(NativeFrame("libtorch_cuda.so", "at::native::item"), *CUDA))
    assert "lists none" in missing([with_ledger(n, [], in_torch) for n in range(2)])[0]
    assert "from outside" in missing([rank(n, in_torch, outside=True) for n in range(2)])[0]
    assert not missing([with_ledger(n, reduces(5, 5), in_torch) for n in range(2)])
    assert not missing([rank(n, thread("step()", native=CUDA), outside=True) for n in range(2)])


def test_a_tie_names_nobody():
    ranks = [with_ledger(0, reduces(3, 3)), with_ledger(1, reduces(3, 3, name="nccl:broadcast"))]
    assert causes(ranks) == [("diverged", [])]


@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_whose_own_kernel_never_ends_is_named(size):
    ranks = [with_ledger(n, reduces(5, 5)[: -1 if n == 1 else None]) for n in range(size)]
    (found,) = diagnose(ranks, size)
    assert (found.cause, found.culprits) == ("straggler", [1]) and "kernel" in found.next_step


def test_two_groups_issued_in_opposite_order_on_a_gpu():
    both = [entry("nccl:all_reduce", 1, group, done=False, title=group) for group in ("1", "2")]
    ranks = [with_ledger(n, both[:: -1 if n == 2 else 1], members={"1": [], "2": []}) for n in range(3)]
    assert causes(ranks) == [("diverged", [2])]


def test_a_batch_of_messages_ends_with_its_last_entry_and_gives_global_peers():
    def batch(number, peer, done):
        parts = [entry(f"nccl:recv 0<-{peer}", 0, "1", done=False, p2p=number)]
        return [*parts, entry("nccl:coalesced", 0, "1", done=done, p2p=number)]

    waiter = with_ledger(0, batch(1, 1, True) + batch(2, 2, False), members={"1": [0, 3, 2]})
    (found,) = diagnose(
        [waiter, rank(1, progress=did("read")), rank(2, sleeping()), rank(3, progress=did("read"))], 4
    )
    assert (found.culprits, found.waiting_in) == ([2], ["rank 0 in recv from rank 2 (engine.py:7)"])


def test_a_rank_that_sleeps_with_a_collective_outstanding_does_not_wait_for_it():
    ranks = [
        with_ledger(0, reduces(4, 4), sleeping()),
        with_ledger(1, reduces(5, 5)),
        with_ledger(2, reduces(5, 5)),
    ]
    assert causes(ranks) == [("straggler", [0])]


def test_a_long_call_with_a_gpu_open_is_a_wait_only_while_an_nccl_collective_is_unfinished():
    def world(entries, native=(), **fields):
        main = thread("model(batch)", native=native)
        return [with_ledger(n, entries, main, gpu=True, progress=did("cpu"), **fields) for n in range(2)]

    unfinished, computing = reduces(3, 3), [("busy", [0, 1])]
    assert causes(world(unfinished)) == [("unknown", [])]
    assert causes(world(unfinished[:-1])) == computing  # As in a long torch.compile.
    assert causes([structs.replace(seen, ledger=None) for seen in world(unfinished)]) == computing
    assert causes(world(unfinished, returned={1: 0.0})) == computing
    assert causes(world([], (NativeFrame("libtriton.so", "llvm::run"),))) == computing
    assert causes(world([], (*CUDA, NativeFrame("libnvidia-ptxjitcompiler.so.1", "")))) == computing
    assert causes(world([], CUDA, returned={1: 0.5})) == [("slow", [])]


def run_until_it_hangs(programs, groups):
    """Blocking collectives, each of which ends once all members have issued the same. Returns the entries."""
    entries = [[] for _ in programs]
    for _ in range(len(programs[0]) * 4 + 4):
        for own, program in zip(entries, programs, strict=True):
            if (not own or own[-1]["retired"]) and len(own) < len(program):
                name, group = program[len(own)]
                number = sum(each["process_group"][0] == group for each in own) + 1
                own.append(entry(name, number, group, done=False, title="undefined"))
        for group, members in groups.items():
            last = [entries[member][-1] for member in members]
            if all(each == last[0] and each["process_group"][0] == group for each in last):
                for each in last:
                    each["retired"] = True
    return entries


def hang_of(seed):
    """A grid of groups in which one rank skips, swaps, repeats or replaces a collective: it, and the snapshots."""
    rng = random.Random(seed)
    width, height = rng.choice([2, 3, 4]), rng.choice([2, 3])
    size = width * height
    groups = {"0": list(range(size))}
    groups |= {f"row{n}": list(range(n * width, (n + 1) * width)) for n in range(height)}
    groups |= {f"column{n}": list(range(n, size, width)) for n in range(width)}
    names = ["gloo:all_reduce", "gloo:all_gather", "gloo:barrier"]
    steps = [(rng.choice(names), rng.choice(["0", "row", "column"])) for _ in range(12)] + [
        ("gloo:barrier", "0")
    ]
    own = [{"0": "0", "row": f"row{n // width}", "column": f"column{n % width}"} for n in range(size)]
    programs = [[(name, own[n][kind]) for name, kind in steps] for n in range(size)]
    culprit, at = rng.randrange(size), rng.randrange(10)
    one, two = programs[culprit][at : at + 2]
    programs[culprit][at : at + 2] = rng.choice(
        [[two], [two, one], [one, one, two], [("gloo:gather", one[1]), two]]
    )
    entries = run_until_it_hangs(programs, groups)
    ranks = [
        rank(n, stage="ready")
        if entries[n][-1]["retired"]
        else with_ledger(
            n,
            entries[n],
            thread("loss.backward()", blocked="futex"),
            {name: members if name != "0" else [] for name, members in groups.items() if n in members},
        )
        for n in range(size)
    ]
    return culprit, ranks


def test_fuzz_whatever_one_rank_does_to_the_sequence_it_alone_is_blamed():
    named = 0
    for seed in range(runs := 10 * FUZZ_ROUNDS):
        culprit, ranks = hang_of(seed)
        found = diagnose(ranks, len(ranks))
        blamed = {rank for each in found for rank in each.culprits}
        assert blamed == ({culprit} if found else set()), (seed, found)
        named += bool(blamed)
    assert named > runs / 2


@pytest.mark.slow
def test_fuzz_ranks_out_of_sight_make_no_other_a_culprit():
    for seed in range(10 * FUZZ_ROUNDS):
        culprit, ranks = hang_of(seed)
        hidden = random.Random(seed).sample(range(len(ranks)), 1 + seed % 2)
        found = diagnose(ranks, len(ranks), unobserved=hidden)
        assert {rank for each in found for rank in each.culprits} <= {culprit}, (seed, found)


def test_a_rank_that_was_stopped_inside_a_collective_holds_the_rest_up():
    ranks = [with_ledger(n, reduces(5, 5), liveness="stopped" if n == 1 else "alive") for n in range(3)]
    assert [(each.cause, each.culprits, each.waiting) for each in diagnose(ranks, 3)] == [
        ("stopped", [1], [0, 2])
    ]


def test_a_thread_that_spins_while_its_native_threads_work_is_busy():
    work = (Progress("cpu", 0.0, 1.0, tid=1), Progress("cpu", 0.0, 1.0, tid=77))
    assert causes([rank(n, thread("a @ b", spins=True), progress=work) for n in range(2)]) == [
        ("busy", [0, 1])
    ]


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_coordinator_that_is_in_no_subgroup_is_not_the_odd_one(goes_on):
    """Ranks 1 and 2 train in a group, and rank 2 leaves its sequence, while rank 0 waits for the end."""
    start, end = entry("gloo:barrier", 1), entry("gloo:barrier", 2, done=False)
    train = [start, *(entry("gloo:all_reduce", n, "1", title="") for n in (1, 2, 3))]
    last = [entry(name, 4, "1", done=False, title="") for name in ("gloo:broadcast", "gloo:all_reduce")]
    main, groups = thread("loss.backward()", blocked="futex"), {"0": [], "1": [1, 2]}
    ranks = [
        with_ledger(0, [start, end], main, outsider=0),
        with_ledger(1, [*train, last[0]], main, groups),
        with_ledger(2, [*train, end if goes_on else last[1]], main, groups),
    ]
    assert causes(ranks) == [("diverged", [])]
