"""The monitor's logic, on a fake clock."""

import pytest

from initwatch._model.evidence import Exit, Span
from initwatch._monitor.world import World
from tests.snapshots import PERIOD, collective, did, rank, sleeping


class Clocked:
    def __init__(self, size, **options):
        self.records, self.now = [], 0.0
        self.world = World(size, PERIOD, self, None, self.now, **options)

    def say(self, text, fields):
        self.records.append((round(self.now), text))

    def run(self, until, *makers):
        """Each rank reports twice a second."""
        while self.now < until:
            self.now += 0.5
            for make in makers:
                self.world.take(make(), self.now)
            self.world.tick(self.now)
        report = self.world.report
        return report.state, [(each.cause, each.culprits) for each in report.findings]


def fresh():
    return rank(1, quiet_sec=0.1, looked_sec=0.0)


def waiting():
    return rank(0, collective())


def stuck():
    return rank(1, sleeping())


def test_it_logs_each_period_in_full_once_and_at_once_when_the_verdict_changes():
    clock = Clocked(2)
    assert clock.run(9, fresh) == ("starting", [])
    assert clock.run(33, waiting, fresh) == ("progressing", [("slow", [1])])
    assert clock.run(53, waiting, stuck) == ("stalled", [("straggler", [1])])
    clock.run(55, waiting, lambda: rank(1, sleeping(), progress=did("read")))
    told = [(at, "\n" in text) for at, text in clock.records]
    assert told == [(10, True), (20, False), (30, False), (34, True), (40, False), (50, False), (54, True)]
    assert "The stall has cleared" in clock.records[-1][1]


@pytest.mark.parametrize(("recovers", "first"), [(False, (12, "STALLED")), (True, (11, "PROGRESSING"))])
def test_the_first_record_waits_a_moment_for_a_rank_that_is_about_to_lapse(recovers, first):
    def late(number, thread):
        now = clock.now
        quiet = 0.0 if recovers and now > 10.5 else max(now - 1, 0.0)
        return rank(number, thread, quiet_sec=quiet, looked_sec=quiet)

    clock = Clocked(2)
    while not clock.records:
        clock.run(clock.now + 0.5, lambda: late(0, collective()), lambda: late(1, sleeping()))
    assert clock.records[0][0] == first[0] and first[1] in clock.records[0][1]


def test_a_stall_that_one_round_of_reports_undoes_is_never_published():
    clock = Clocked(2)
    clock.run(11, waiting, fresh)
    clock.run(11.5, waiting, stuck)
    clock.run(15, waiting, fresh)
    assert not any("STALLED" in text for _, text in clock.records)


def test_silence_is_unreachable_never_dead_and_it_heals():
    clock = Clocked(2)
    clock.run(1, waiting, fresh)
    assert clock.run(10.5, waiting) == ("progressing", [("slow", [1])])
    assert clock.run(1000, waiting) == ("stalled", [("unreachable", [1])])
    assert clock.run(1001, waiting, fresh)[0] == "progressing"


def test_the_monitors_own_pause_is_not_held_against_the_ranks():
    clock = Clocked(2)
    clock.run(1, waiting, fresh)
    clock.now += 500
    clock.world.roster.excuse_silence(500)
    assert clock.run(505)[0] == "progressing"


def test_a_rank_outside_the_world_or_a_second_claim_makes_nobody_ready():
    clock = Clocked(2)
    claims = [lambda: rank(0, stage="ready"), fresh, lambda: rank(2, stage="ready")]
    assert clock.run(5, *claims, lambda: rank(1, stage="ready", pid=9, session="twin")) == ("starting", [])
    assert len(clock.world.report.to_dict()["ranks"]) == 2


def test_arming_again_makes_a_rank_unready_again():
    clock = Clocked(2)
    clock.run(1, lambda: rank(1, stage="ready"))
    clock.run(2, lambda: rank(1, session="again", elapsed_sec=0.1, quiet_sec=0.1))
    assert clock.run(3, lambda: rank(0, stage="ready"))[0] == "starting"


def test_an_ending_is_final():
    clock = Clocked(1)
    clock.run(2, lambda: rank(0, liveness="dead", exit=Exit(signal="SIGKILL"), ending_sec=0.0))
    assert clock.run(99, lambda: rank(0, stage="ready", session="restart")) == ("failed", [("died", [0])])
    assert len(clock.records) == 1


def test_the_order_of_deaths_is_that_of_the_hosts_clock_and_not_of_their_news():
    clock = Clocked(2)
    clock.run(1, lambda: rank(0, elapsed_sec=clock.now), lambda: rank(1, elapsed_sec=clock.now))
    for number, died_at, heard_at in ((0, 1.11, 1.12), (1, 1.10, 1.15)):
        killed = rank(
            number, liveness="dead", exit=Exit(signal="SIGKILL"), elapsed_sec=died_at, ending_sec=0.0
        )
        clock.world.take(killed, heard_at)
    assert clock.run(3) == ("failed", [("died", [1])])


def test_thousands_of_phases_and_stacks_do_not_grow_it():
    clock = Clocked(1)
    clock.say = lambda text, fields: None

    def step():
        return rank(
            0, sleeping(line=int(clock.now * 2)), spans=(Span(f"step {clock.now}", clock.now, clock.now + 1),)
        )

    sizes = []
    for until in (600, 1200):
        clock.run(until, step)
        roster = clock.world.roster
        sizes.append(
            (
                len(roster.entries[0].snapshot.spans),
                len(roster._stacks) <= 1100,
                len(clock.world._recording._events),
            )
        )
    assert sizes == [(512, True, 0)] * 2


def test_a_note_leaves_stall_detection_on_and_only_blindness_turns_it_off():
    noted = Clocked(2, notes=("a remark",))
    assert noted.run(25, waiting, stuck) == ("stalled", [("straggler", [1])])
    assert noted.world.report.notes == ["a remark"]
    assert Clocked(2, is_blind=True).run(25, waiting, stuck) == ("starting", [])
