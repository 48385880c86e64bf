"""NCCL's lines from made-up jobs with several communicators, whole and with their beginning lost."""

import random
import re

import pytest

from initwatch._cli.main import main
from tests.jobs import FUZZ_ROUNDS
from tests.logs import logs
from tests.logs.messages import each, nccl_call, nccl_init
from tests.logs.test_progress import ALL, calls, formed

LAYOUTS = {
    "world": lambda rank: [0, 1, 2, 3],
    "neighbours": lambda rank: [rank // 2 * 2, rank // 2 * 2 + 1],
    "every other": lambda rank: [rank % 2, rank % 2 + 2],
}
COMM_ID = r"commId 0x9d(\d)(\d) "
NAMINGS = {"commId": r"\g<0>", "split": r"parent 0x1 splitCount \1 color \2 key 0 ", "none": ""}


def program(rng):
    """Each step is a communicator's number, its layout, and the number of a collective, or None to make it."""
    made, steps = [], []
    for at in range(rng.randrange(6, 20)):
        if not at or (len(made) < 4 and rng.random() < 0.25):
            made.append([rng.choice([*LAYOUTS]) if at else "world", 0])
            steps.append((len(made), made[-1][0], None))
        else:
            nth = rng.randrange(len(made))
            steps.append((nth + 1, made[nth][0], made[nth][1]))
            made[nth][1] += 1
    return steps


def job(seed):
    """The lines of four ranks, each of which waits in a step for its group, and the rank that stops, if any."""
    rng = random.Random(seed)
    steps, naming, is_counted = program(rng), rng.choice([*NAMINGS.values()]), rng.random() < 0.7
    stuck = rng.choice([None, 0, 1, 2, 3])
    ends = [rng.randrange(3, len(steps)) if rank == stuck else len(steps) for rank in range(4)]
    begun, ended, lines = [0] * 4, [0] * 4, []

    def can_move(rank):
        if begun[rank] == ended[rank]:
            return begun[rank] < ends[rank]
        return all(begun[peer] >= begun[rank] for peer in LAYOUTS[steps[ended[rank]][1]](rank))

    while movable := [*filter(can_move, range(4))]:
        rank = rng.choice(movable)
        (nth, layout, count), begins = steps[ended[rank]], begun[rank] == ended[rank]
        group = LAYOUTS[layout](rank)
        name = f"{nth}{group[0]}"
        if count is None:
            stage = "START" if begins else "COMPLETE"
            line = nccl_init(rank, len(group), stage, inner=group.index(rank), name=name)
            lines.append(re.sub(COMM_ID, naming, line))
        elif begins:
            lines.append(nccl_call(rank, len(group), count * is_counted, elements=64 + count, name=name))
        (begun if begins else ended)[rank] += 1
    return lines, stuck


@pytest.mark.parametrize("seed", range(FUZZ_ROUNDS))
def test_a_whole_log_gives_the_rank_that_stopped(seed):
    lines, stuck = job(seed)
    assert logs.culprits("".join(lines)) == ([] if stuck is None else [stuck])


def is_ambiguous(log):
    """It has no line of some rank, or it looks like the whole log of a job with other steps."""
    lacks_a_rank = any(f"[{rank}] NCCL" not in log for rank in ALL)
    first_lines = dict(reversed(re.findall(r"(?m)^(?=.*comm (\w+))(.*)$", log))).values()
    return lacks_a_rank or any(all(word in line for line in first_lines) for word in ("START", "opCount 0"))


@pytest.mark.parametrize("seed", range(FUZZ_ROUNDS // 3))
def test_a_log_that_begins_midway_blames_no_other_rank(seed):
    lines, stuck = job(seed)
    for cut in range(1, len(lines)):
        if not is_ambiguous(log := "".join(lines[cut:])):
            assert logs.culprits(log) in ([], [stuck]), cut


@pytest.mark.parametrize("start", ["", formed(4) + formed(4, name=2)], ids=["without INIT", "with INIT"])
@pytest.mark.parametrize("counts", [range(6), [0] * 6], ids=["counted", "opCount stays 0"])
def test_communicators_of_one_size_are_not_mixed_up_in_a_log_that_begins_midway(start, counts):
    steps = (calls(ALL, 4, [count]) + calls(ALL, 4, [count], call="Broadcast", name=2) for count in counts)
    lines = (start + "".join(steps)).splitlines(keepends=True)
    for cut in range(len(lines) - 8):
        assert [culprits for _, culprits, _ in logs.verdict("".join(lines[cut:]))] == [[]], cut


def test_communicators_of_one_size_are_told_apart_by_their_first_use():
    log = (
        calls(range(4), 4, range(3)) + calls(range(4), 4, range(2), name=2) + calls([0, 1, 3], 4, [2], name=2)
    )
    assert logs.verdict(log) == [("straggler", [2], [0, 1, 3])]


def test_an_older_communicator_on_some_ranks_is_not_taken_for_the_one_that_all_are_starting():
    log = calls([1, 2, 3], 4, [40]) + each(nccl_init, ALL, 4, "START", name=2)
    assert [culprits for _, culprits, _ in logs.verdict(log)] == [[]]


@pytest.mark.parametrize("naming", NAMINGS)
def test_a_log_that_begins_among_the_ends_of_an_initialization(naming):
    log = each(nccl_init, [1, 2, 3], 4, "COMPLETE", name=10) + calls(ALL, 4, range(3), name=10)
    log += each(nccl_init, [0, 1, 3], 4, "START", name=20)
    assert logs.verdict(re.sub(COMM_ID, NAMINGS[naming], log)) == [("straggler", [2], [0, 1, 3])]


def test_a_communicator_that_is_newer_than_the_log_is_compared():
    log = (
        calls(ALL, 4, [40])
        + formed(4, name=2)
        + calls(ALL, 4, [0], name=2)
        + calls([0, 1, 3], 4, [1], name=2)
    )
    assert logs.verdict(log) == [("straggler", [2], [0, 1, 3])]


def test_a_rank_that_may_wait_in_an_older_communicator_is_not_blamed():
    log = calls(ALL, 4, [40]) + calls(ALL, 4, [7], name=2)
    for stage in ("START", "COMPLETE"):
        log += "".join(nccl_init(rank, 2, stage, inner=rank % 2, name=4 + rank // 2) for rank in ALL)
    log += calls([0, 1], 2, [0], name=4) + calls([2, 3], 2, [0], name=5)
    assert logs.culprits(log + calls([1, 2], 4, [41]) + calls([0], 2, [1], name=4)) in ([], [3])


def test_the_only_rank_that_does_not_wait_is_blamed_wherever_it_was_last():
    log = calls(ALL, 4, [40]) + calls([0, 1], 2, [9], name=2) + calls([2, 3], 2, [9], name=3)
    assert logs.verdict(log + calls([0, 1, 3], 4, [41])) == [("straggler", [2], [0, 1, 3])]


def test_lines_that_cannot_be_compared_are_not_said_to_show_that_nobody_is_behind(tmp_path, capsys):
    steps = (calls(ALL, 4, [count]) + calls(ALL, 4, [count], call="Broadcast", name=2) for count in (40, 41))
    (log := tmp_path / "tail.log").write_text("".join(steps) + calls([0, 1, 3], 4, [42]))
    assert main(["explain", str(log)]) == 0
    report = capsys.readouterr().out
    assert "cannot be compared between ranks" in report and "log from its start" in report


def test_a_host_whose_log_begins_later_than_anothers_is_not_blamed():
    def host(ranks):
        log = ""
        for name, count in ((1, 3), (2, 10)):
            log += "".join(each(nccl_init, ranks, 16, stage, name=name) for stage in ("START", "COMPLETE"))
            log += calls(ranks, 16, range(count), name=name)
        return log.splitlines(keepends=True)

    first, second = host(range(8)), host(range(8, 16))
    for cut in range(len(second) - 8):
        assert logs.culprits("".join(first), "".join(second[cut:])) == [], cut


@pytest.mark.parametrize(
    ("ranks", "stuck", "step", "expected"),
    [
        (range(8), [3], 0, [3]),
        (range(16), [3, 11], 0, [3, 11]),
        (range(8), [3], 1, []),
        (range(8), [3, 4], 0, []),
    ],
    ids=["one host of two", "one on each host", "its group may span hosts", "one may wait for the other"],
)
def test_a_rank_that_was_last_in_a_group_within_its_host(ranks, stuck, step, expected):
    log = "".join(calls(ranks, 16, [at]) + calls(ranks, 8, [at * step], name=2) for at in range(40, 50))
    assert logs.culprits(log + calls([rank for rank in ranks if rank not in stuck], 16, [50])) == expected


def test_a_log_that_has_its_start_is_not_said_to_lack_it(tmp_path, capsys):
    text = "".join(each(nccl_init, range(8), 16, stage) for stage in ("START", "COMPLETE"))
    text += calls(range(8), 16, [0])
    text += "".join(nccl_init(7, 2, stage, inner=0, name=2) for stage in ("START", "COMPLETE"))
    (log := tmp_path / "host0.log").write_text(text + calls([7], 2, [0, 1], call="Send", name=2))
    assert main(["explain", str(log)]) == 0
    report = capsys.readouterr().out
    assert "does not show where ranks 8-15 stood" in report and "from its start" not in report


@pytest.mark.parametrize(("ranks", "size", "is_noted"), [(range(8, 16), 16, True), (range(8), 8, False)])
def test_it_says_when_devices_stand_for_the_ranks_of_one_host_of_several(
    ranks, size, is_noted, tmp_path, capsys
):
    (log := tmp_path / "tail.log").write_text(calls(ranks, size, [40, 41]) + calls(ranks[:-1], size, [42]))
    assert main(["explain", str(log)]) == 0
    report = capsys.readouterr().out
    assert f"pid {700 + ranks[-1]})" in report and ("only if it is the first host" in report) == is_noted
