"""The work of a diagnosis grows with the number of ranks, and no faster. Counted in calls, not in time."""

import cProfile

import pytest

from benchmarks.diagnosis import SHAPES, a_lock_on_each_host
from initwatch._diagnosis.model import ProcessState
from initwatch._diagnosis.verdict import diagnose, state_of
from initwatch._model.report import Report
from initwatch._output import text


def calls(shape, cause, size):
    snapshots = [shape(rank, size) for rank in range(size)]
    with cProfile.Profile() as profile:
        findings = diagnose(snapshots, size)
        text.render(Report(state_of(findings), 612, size, findings, snapshots))
    assert findings[0].cause == cause
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(("shape", "cause"), SHAPES)
def test_ten_times_the_ranks_take_at_most_twelve_times_the_calls(shape, cause, monkeypatch):
    # Searching a list is one call however long it is, unless each comparison is a call too.
    monkeypatch.setattr(ProcessState, "__eq__", lambda one, other: one is other)
    calls(shape, cause, 320)  # Fills the caches.
    assert calls(shape, cause, 3200) <= 12 * calls(shape, cause, 320)


def test_past_twelve_findings_of_a_cause_the_last_holds_all_other_culprits():
    findings = diagnose([a_lock_on_each_host(rank, 800) for rank in range(800)], 800)
    assert len(findings) == 12 and "have 89 more faults of this kind" in findings[-1].summary
    assert [rank for each in findings for rank in each.culprits] == list(range(7, 800, 8))
    assert sum(len(each.waiting) for each in findings) == 700
