"""What must not change a verdict, and what may only weaken one. On made-up hangs, and on recorded real ones."""

import random

import pytest
from msgspec.structs import replace

from initwatch._diagnosis.verdict import diagnose
from initwatch._model.evidence import LIVE, LOGGED, Frame, Snapshot, Thread
from initwatch._model.report import CAUSES
from tests.diagnosis.hangs import HANGS, PLAIN, Builder
from tests.jobs import FUZZ_ROUNDS
from tests.replays import cases

NAMES = (
    "comm command_sock sub_comm world store group pg mpi_link tp_lock barrier sleep dist_x row local".split()
)
NOTES = (
    "# the others can't pass comm.Barrier() yet",
    '# "time.sleep(600)',
    "# from mpi4py import MPI; group=g; (",
    "# with lock: flock(f); torch.cuda.synchronize() \\",
)
PYTHON = "/usr/lib/python3.11"
IDLE = (
    (
        Frame(f"{PYTHON}/threading.py", 9, "run"),
        Frame(f"{PYTHON}/concurrent/futures/thread.py", 81, "_worker"),
    ),
    (Frame("/v/site-packages/tqdm/_monitor.py", 60, "run"), Frame(f"{PYTHON}/threading.py", 331, "wait")),
)


def named(snapshots, **options):
    found = {}
    for each in diagnose(snapshots, len(snapshots), **options):
        found[each.cause] = sorted(found.get(each.cause, []) + each.culprits)
    return found


def shuffled(items, chance):
    return chance.sample(list(items), len(items))


def with_idle_threads(snapshot, chance):
    threads = list(snapshot.threads)
    for number in range(chance.randrange(4) if threads else 0):
        idle = Thread("", chance.choice(IDLE), 10**8 + number, 10**8 + number, daemon=chance.random() < 0.5)
        threads.insert(chance.randint(1, len(threads)), replace(idle, blocked="futex"))
    return replace(snapshot, threads=tuple(threads))


@pytest.mark.parametrize("name", HANGS)
def test_names_comments_rank_order_and_idle_threads_change_nothing(name):
    for seed in range(FUZZ_ROUNDS // 3):
        chance = random.Random(seed)
        words = dict(zip("abcd", chance.sample(NAMES, 4), strict=True), note=chance.choice(NOTES))
        hang = HANGS[name](
            Builder(shuffled(range(2 * chance.randint(2, 9)), chance), words if seed else PLAIN)
        )
        snapshots = [with_idle_threads(each, chance) for each in shuffled(hang.snapshots, chance)]
        assert named(snapshots) == hang.findings, (seed, words)


@pytest.mark.parametrize("name", HANGS)
def test_the_size_of_the_world_changes_nothing(name):
    for size in (4, 800, 802, 10_000):
        hang = HANGS[name](Builder(list(range(size))))
        assert named(hang.snapshots) == hang.findings, size


@pytest.mark.parametrize("name", cases.LIVE)
def test_idle_threads_and_the_order_of_snapshots_change_no_recorded_verdict(name):
    chance = random.Random(name)
    snapshots = [with_idle_threads(each, chance) for each in shuffled(cases.snapshots_of(name), chance)]
    assert cases.verdict(diagnose(snapshots, cases.EVIDENCE[name]["world_size"])) == cases.VERDICTS[name]


def _each_thread(change):
    return lambda snapshot: replace(snapshot, threads=tuple(map(change, snapshot.threads)))


def _without_source(thread):
    frames = tuple(replace(frame, code="") for frame in thread.frames)
    return replace(thread, frames=frames, communicator="unknown", loop="", holds=())


def _without_kernel(snapshot):
    snapshot = _each_thread(lambda thread: replace(thread, blocked="", target=""))(snapshot)
    return replace(
        snapshot, locks=(), endpoints=(), peers=(), connecting=(), children=(), missing=("no /proc",)
    )


def _as_logged(snapshot):
    threads = tuple(Thread(thread.name, thread.frames, lead=thread.lead) for thread in snapshot.threads)
    return Snapshot(snapshot.rank, threads=threads)


LOSSES = {
    "source": _each_thread(_without_source),
    "locals": _each_thread(lambda thread: replace(thread, facts={})),
    "stacks": _each_thread(lambda thread: replace(_without_source(thread), frames=(), facts={})),
    "kernel": _without_kernel,
}


def assert_no_innocent_is_named(snapshots, guilty, seed):
    chance, size = random.Random(seed), len(snapshots)
    coverage, lost = chance.choice([LIVE, LIVE, LOGGED]), {}
    for name in chance.sample(sorted(LOSSES), chance.randint(0, 2)):
        # A dump's format has the source lines of all ranks or of none.
        count = chance.choice([1, size, chance.randint(1, size)])
        lost[name] = chance.sample(range(size), size if coverage is LOGGED and name == "source" else count)
        snapshots = [LOSSES[name](each) if each.rank in lost[name] else each for each in snapshots]
    unobserved = chance.sample(range(size), chance.choice([0, 0, 1, size // 2]))
    if coverage is LOGGED:
        snapshots = [_as_logged(each) for each in snapshots]
    for each in diagnose(snapshots, size, coverage=coverage, unobserved=unobserved):
        if CAUSES[each.cause] != "progressing":
            assert set(each.culprits) <= guilty, (seed, lost, unobserved, coverage.kernel, each.summary)


@pytest.mark.parametrize("name", HANGS)
def test_less_evidence_may_lose_a_culprit_but_never_names_an_innocent(name):
    for seed in range(4 * FUZZ_ROUNDS):
        hang = HANGS[name](Builder(shuffled(range(4 + 2 * (seed % 3)), random.Random(seed))))
        assert_no_innocent_is_named(
            hang.snapshots, {rank for each in hang.findings.values() for rank in each}, seed
        )


def test_a_rank_is_not_alone_in_its_call_because_only_the_others_there_show_their_group():
    hang = HANGS["strided groups in two calls"](Builder(list(range(6))))
    snapshots = [LOSSES["locals"](each) for each in hang.snapshots]
    snapshots = [LOSSES["source"](each) if each.rank in (0, 1, 3) else each for each in snapshots]
    assert not any(named(snapshots).values())


@pytest.mark.parametrize("name", cases.LIVE)
def test_less_of_a_recorded_hangs_evidence_never_names_an_innocent(name):
    snapshots, guilty = (
        cases.snapshots_of(name),
        {rank for _, each, _ in cases.VERDICTS[name] for rank in each},
    )
    for seed in range(2 * FUZZ_ROUNDS):
        assert_no_innocent_is_named(snapshots, guilty, seed)
