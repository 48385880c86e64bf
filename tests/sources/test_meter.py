"""Which movements of the counters are progress, on made-up readings a second apart."""

import pytest
from msgspec import structs

from initwatch._sources.loops import Loop
from initwatch._sources.meter import Meter
from initwatch._sources.readings import Lookups, Reading, ThreadContext
from initwatch._sources.source_context import around
from initwatch._sources.system.procfs import Task
from initwatch._sources.system.sockets import Socket

LEAD, OTHER = 1, 2
POLL_LOOP = "while not ready():\n    time.sleep(0.1)"


def loop_in(source):
    return around(source, 1).loop or Loop()


def measure(each_second, tid=LEAD, role=None, lookups=None, **series):
    """What advanced in the last of ten seconds. `series` are functions of the time."""
    meter, roles = Meter(), {LEAD: ThreadContext(lead=True), OTHER: ThreadContext()}
    roles[tid] = structs.replace(role or ThreadContext(), lead=tid == LEAD)
    for time in range(10):
        task = Task(**{name: amount * time for name, amount in each_second.items()})
        reading = Reading(time, {tid: task}, **{name: value(time) for name, value in series.items()})
        meter.advance(reading, roles, lookups or Lookups())
    return {each.kind: each.target for each in meter.history.signals(9) if each.age == 0}, meter


def test_an_advancing_offset_is_reading_and_names_the_file():
    found, meter = measure({"read": 8192, "reads": 1}, files=lambda time: {"/m/w.bin": (8192 * time, "r")})
    assert found == {"read": "/m/w.bin"} and round(meter.history.signals(9)[0].rate) == 8192


def test_rereading_one_file_is_no_progress_however_large_it_is():
    lookups = Lookups(catch_open=lambda: "/run/status.json", size=lambda path: 50_000_000)
    found, meter = measure({"read": 500_000_000, "reads": 20, "sleeps": 10, "cpu": 0.6}, lookups=lookups)
    assert (found, meter.rereading) == ({}, "/run/status.json")


def test_ever_new_files_are_progress_even_in_a_loop_that_looks_like_polling():
    names = (f"/m/shard-{number}" for number in range(99))
    lookups = Lookups(catch_open=lambda: next(names), size=lambda path: 4000)
    assert (
        "read"
        in measure(
            {"read": 40_000, "reads": 20}, role=ThreadContext(loop=loop_in(POLL_LOOP)), lookups=lookups
        )[0]
    )


@pytest.mark.parametrize(
    ("loop", "per_read", "is_progress"),
    [
        (POLL_LOOP, 100_000, False),
        ("for i in range(9999):\n    if status()['ready']:\n        break\n    sleep(1)", 2000, False),
        ("while True:\n    open(path).read()\n    sleep(1)", 2000, False),
        ("", 2000, False),  # A coroutine's loop is not on the stack.
        ("for shard in shards:\n    sleep(1)", 2000, True),
        ("while pipe.read(4096):\n    sleep(1)", 2000, True),
        ("while todo:\n    load(todo.pop())\n    sleep(1)", 100_000, True),
        ("while True:\n    chunk = more()\n    if not chunk: break\n    sleep(1)", 100_000, True),
    ],
)
def test_without_a_glimpse_the_loop_and_the_size_of_the_reads_decide(loop, per_read, is_progress):
    counters = {"read": 20 * per_read, "reads": 20, "sleeps": 10}
    assert (
        "read" in measure(counters, role=ThreadContext(loop=loop_in(loop), blocked="sleep"))[0]
    ) == is_progress


def test_memory_that_fills_is_progress_and_a_slow_leak_is_not():
    assert measure({"faults": 500}, anonymous=lambda time: 2_000_000 * time)[0] == {"memory": ""}
    assert measure({"faults": 5}, anonymous=lambda time: 20_000 * time)[0] == {}


@pytest.mark.parametrize("path", ["/out/results.txt", "/out/results.jsonl", "/out/results.log"])
def test_a_file_that_grows_is_output_whatever_its_name_unless_the_process_logs_to_it(path):
    lines, growing = {"written": 6000, "writes": 100}, {"files": lambda time: {path: (6000 * time, "w")}}
    assert measure(lines, **growing)[0] == {"written": path}
    assert measure(lines, **growing, logs=lambda time: frozenset({path}))[0] == {}


def test_lines_on_stdout_and_the_notes_of_a_loop_that_only_waits_are_no_output():
    lines, growing = {"written": 60, "writes": 1}, {"files": lambda time: {"/out/notes": (60 * time, "w")}}
    waiting = loop_in("while not ready():\n    notes.write('waiting')\n    time.sleep(1)")
    assert measure(lines)[0] == measure(lines, role=ThreadContext(loop=waiting), **growing)[0] == {}


def test_mapped_pages_are_progress():
    lookups = Lookups(mapped_file=lambda: ("/m/w.bin", False))
    assert measure({"faults": 2}, mapped=lambda time: 1e6 + 65536 * time, lookups=lookups)[0] == {
        "mapped": "/m/w.bin"
    }
    assert measure({"faults": 2}, mapped=lambda time: 1e6, lookups=lookups)[0] == {}


def test_a_download_is_progress_and_heartbeats_and_requests_are_not():
    def traffic(received, sent, segments):
        def sockets(time):
            return {"s": Socket("a:1", "hub:443", 1, sent * time, received * time, segments * time)}

        return measure({}, sockets=sockets)[0]

    assert traffic(20_000, 0, 14) == {"received": "hub:443"}
    assert traffic(0, 1_000_000, 0) == {"sent": "hub:443"}
    assert traffic(400, 0, 20) == traffic(20_000, 1500, 10) == {}


def test_computing_is_told_from_polling_on_crowded_cores():
    assert "cpu" in measure({"cpu": 0.05, "queued": 0.9, "sleeps": 2})[0]
    assert "cpu" not in measure({"cpu": 0.1, "sleeps": 5}, tid=OTHER, role=ThreadContext(daemon=True))[0]
    assert "cpu" not in measure({"cpu": 0.05, "queued": 0.9, "sleeps": 500})[0]


def test_short_lived_compilers_count_when_they_are_reaped():
    assert "child" in measure({"sleeps": 5}, reaped_cpu=lambda time: 0.4 * time)[0]
    assert (
        "child"
        not in measure(
            {"sleeps": 5}, role=ThreadContext(loop=loop_in(POLL_LOOP)), reaped_cpu=lambda time: 0.2 * time
        )[0]
    )
    assert "child" not in measure({"sleeps": 5}, reaped_cpu=lambda time: 0.01 * time)[0]
