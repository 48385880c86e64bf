"""The picture of `initwatch status --watch`."""

import io

import pytest
from rich.console import Console

from initwatch._model.evidence import Progress, Snapshot, Span
from initwatch._model.report import Finding, Report
from initwatch._output.table import LiveView, rows


def loading(rank, phase, since, rate=0.0):
    progress = (Progress("read", 0.1, rate, "/w"),) if rate else ()
    return Snapshot(rank, "node", 100 + rank, phase=(phase,), spans=(Span(phase, since),), progress=progress)


def report_of(snapshots, culprit):
    found = Finding(
        "straggler", [culprit], [], f"rank {culprit} is stuck", ["it sleeps"] * 9, "read its stack"
    )
    return Report("stalled", 100.0, len(snapshots), [found], snapshots)


def drawn(report, width, height):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(LiveView([report], False, fit=True))
    return console.file.getvalue().splitlines()


def test_rows_group_ranks_by_phase_with_times_and_rates_and_the_culprit_first():
    snapshots = [loading(0, "load", 40, 2e6), loading(1, "load", 70, 5e8), Snapshot(2, stage="ready")]
    snapshots += [loading(3, "load", 10), Snapshot(4, liveness="unseen")]
    assert [row[:6] for row in rows(report_of(snapshots, 3))] == [
        ("3", 1, "straggler", "load", "90 s", ""),
        ("0-1", 2, "starting", "load", "30-60 s", "reads 2.0-500 MB/s"),
        ("4", 1, "unseen", "-", "", ""),
        ("2", 1, "ready", "-", "", ""),
    ]


@pytest.mark.parametrize(("width", "height"), [(80, 24), (60, 14), (200, 50)])
def test_4000_ranks_in_many_phases_fit_the_terminal_with_the_culprit_in_sight(width, height):
    snapshots = [loading(rank, f"{'layer ' * 20}{rank % 97}", rank % 50, 1e6) for rank in range(4000)]
    lines = drawn(report_of(snapshots, 3210), width, height)
    assert len(lines) < height
    assert "rank 3210 is stuck" in " ".join(" ".join(lines[:3]).split())
    assert any(line.split()[:3] == ["3210", "1", "straggler"] for line in lines)
    assert lines[-1].startswith("...")


def test_markup_and_escapes_in_a_phase_name_stay_text():
    lines = drawn(report_of([loading(0, "[/red]\x1b[2J:smile:", 0)], 0), 120, 40)
    assert r"[/red]\x1b[2J:smile:" in lines[-1]
    assert "\x1b" not in "".join(lines)
