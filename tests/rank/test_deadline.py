"""The deadline, on a fake clock."""

import itertools
import random

import pytest

from initwatch._inprocess.deadline import LAPSED, RESUMED, Deadline


def test_it_lapses_after_a_period_and_after_each_further_one():
    deadline = Deadline()
    events = [deadline.look(now, 10, stamp=0) for now in (0, 9.99, 10, 10.1, 19.9, 20)]
    assert events == [None, None, LAPSED, None, None, LAPSED]


def test_a_checkpoint_moves_it_and_ends_a_silence_once():
    deadline = Deadline()
    looks = [(0, 0), (9, 8), (17, 8), (18, 8), (20, 19), (21, 20.5)]
    assert [deadline.look(now, 10, stamp) for now, stamp in looks] == [
        None,
        None,
        None,
        LAPSED,
        RESUMED,
        None,
    ]


def test_without_a_period_it_never_lapses():
    assert Deadline().look(1e9, 0, stamp=0) is None


def test_an_old_time_stored_late_does_not_erase_a_newer_checkpoint():
    deadline = Deadline()
    deadline.look(100, 10, stamp=99)
    assert deadline.look(101, 10, stamp=50) is None
    assert deadline.due == 110


@pytest.mark.parametrize("seed", range(20))
def test_a_report_is_never_early_and_never_late(seed):
    """The watcher's loop against a job that checkpoints, pauses and changes its period at random."""
    chance, tick = random.Random(seed), 0.15
    marks, time = [(0.0, 1.0)], 0.0
    for _ in range(200):
        time += chance.expovariate(chance.choice([0.3, 3, 30]))
        marks.append((time, chance.choice([0, 0.05, 1.0, 5.0])))
    deadline, now, first_report = Deadline(), 0.0, {}
    while now < time:
        stamp, period = max(mark for mark in marks if mark[0] <= now)
        if deadline.look(now, period, stamp) == LAPSED:
            assert period and now >= stamp + period
            first_report.setdefault(stamp, now)
        now = min(now + tick, max(deadline.due, now + 1e-6))
    owed = [
        (at, period)
        for (at, period), (end, _) in itertools.pairwise(marks)
        if period and end > at + period + tick
    ]
    assert owed and all(first_report[at] <= at + period + tick for at, period in owed)
