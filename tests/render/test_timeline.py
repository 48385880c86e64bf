import json

import pytest
from msgspec import structs

from initwatch._base.formatting import labelled
from initwatch._model.evidence import Snapshot, Span
from initwatch._model.report import Report
from initwatch._output import page, timeline, trace
from tests.render.startups import startup


def ready(*spans_by_rank, armed=0.0):
    snapshots = [
        Snapshot(rank, stage="ready", armed_sec=armed, elapsed_sec=100.0, ready_sec=100.0, spans=tuple(spans))
        for rank, spans in enumerate(spans_by_rank)
    ]
    return Report("ready", 100.0 + armed, len(snapshots), [], snapshots)


def slices(report):
    return [event for event in json.loads(trace.render(report))["traceEvents"] if event["ph"] == "X"]


def then_barrier(took):
    return [Span("load", 0, took), Span("barrier", took, 100)]


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([then_barrier(20), then_barrier(90)], ("load", 1)),
        ([then_barrier(10), then_barrier(90), then_barrier(90)], None),  # The fastest waits longest.
        ([then_barrier(50), then_barrier(51)], None),
        ([[Span("download", 0, 80)], [], []], ("download", 0)),
        ([[Span("join", 1, 100)], [Span("join", 90, 100)], [Span("join", 2, 100)]], ("in no known phase", 1)),
    ],
)
def test_the_slowest_rank_is_the_one_that_delayed_the_rest(spans, expected):
    found = timeline.laggard(timeline.of(ready(*spans)))
    assert (found and (found.name, found.slowest)) == expected


def test_the_summary_begins_with_the_slowest_rank():
    lines = labelled(timeline.summary_fields(timeline.of(ready(then_barrier(20), then_barrier(90)))))
    assert lines[0] == "  slowest  rank 1, by 70 s in load"


def test_time_is_counted_once_and_what_no_phase_covers_is_shown():
    costs = timeline.of(ready([Span("a", 0, 40), Span("a", 10, 20), Span("b", 30, 60)], armed=25.0)).costs
    assert [(cost.name, cost.longest) for cost in costs] == [
        ("before it was watched", 25), ("a", 40), ("b", 30), ("in no known phase", 40)
    ]  # fmt: skip


@pytest.mark.parametrize(("armed", "start"), [(5.0, 7_000_000), (-5.0, 2_000_000)])
def test_the_trace_is_in_microseconds_on_the_monitors_clock(armed, start):
    [event] = slices(ready([Span("load", 2, 3.5)], armed=armed))
    assert (event["name"], event["pid"], event["ts"], event["dur"]) == ("load", 0, start, 1_500_000)


def test_phases_that_overlap_without_nesting_get_another_track():
    events = slices(ready([Span("a", 0, 10), Span("inner", 1, 2), Span("b", 5, 20), Span("c", 10, 12)]))
    assert [(event["name"], event["tid"]) for event in events] == [("a", 1), ("inner", 1), ("b", 2), ("c", 1)]


def test_an_unfinished_phase_lasts_to_the_end_of_the_report():
    report = startup(4, 2, stalled=True)
    [jit] = [event for event in slices(report) if (event["pid"], event["name"]) == (2, "jit")]
    assert jit["ts"] + jit["dur"] == 900_000_000 and not jit["args"]["finished"]
    assert "rank 2 (node0, culprit: straggler)" in trace.render(report)


@pytest.mark.parametrize(
    ("value", "words"),
    [(0.004, "4 ms"), (61, "61 s"), (119.6, "2 min"), (561, "9 min 21 s"), (7500, "2 h 5 min")],
)
def test_durations_read_as_people_say_them(value, words):
    assert timeline.duration(value) == words


@pytest.mark.parametrize("stalled", [True, False])
def test_the_page_of_4000_ranks_is_small_and_names_the_straggler(stalled):
    html = page.render(startup(4000, 2717, stalled=stalled))
    assert len(html) < 200_000 and "rank 2717" in html.partition("</header>")[0].lower()


def test_with_no_times_the_page_lists_the_ranks_by_phase():
    report = Report(
        "starting", 0.0, 3, [], [Snapshot(rank, phase=("<load>",) * (rank < 2)) for rank in range(3)]
    )
    assert "<td>ranks 0-1</td><td>alive</td><td>&lt;load&gt;</td>" in page.render(report)


def test_names_stay_text_on_the_page():
    markup = "\"'></style></title><x-evil a='\x1b\ud800"
    report = startup(40, 2, stalled=True, phase=markup, path=markup)
    report.notes, seen = [markup], report.snapshots[2]
    seen.host, seen.status, seen.threads[0].name = markup, (markup,), markup
    html = page.render(report).encode().decode()
    assert "<x-evil" not in html and "\x1b" not in html and html.count("&lt;x-evil") > 8


def test_the_time_for_which_a_job_has_served_is_no_part_of_its_startup():
    started = startup(4, 2, stalled=False)
    served = structs.replace(started, ready_sec=started.elapsed_sec, elapsed_sec=90_000.0)
    server = Snapshot(-1, "node0", 7, role="API server", spans=(Span("start engine", 1.0, 500.0),))
    started.processes = [server]
    served.processes = [structs.replace(server, spans=(*server.spans, Span("import late", 8000.0, 8001.0)))]
    assert "Ready after 9 min 21 s" in page.render(served)
    assert page.render(served) == page.render(started)
