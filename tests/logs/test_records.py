"""initwatch reads back what it logs."""

import pytest

from initwatch._base.formatting import stall_line
from initwatch._cli.explain import _from_logs
from initwatch._diagnosis.verdict import diagnose, state_of
from initwatch._model.report import Finding, Report, watched_processes
from initwatch._output import text
from initwatch._output.completion import completion
from tests.diagnosis import test_relatives as engines
from tests.diagnosis.hangs import HANGS, Builder
from tests.logs import logs
from tests.logs.logs import BARRIER, DOWNLOADING, LOADING, MAIN, ONE_LATE, RANK_2_IS_LATE
from tests.render.startups import startup
from tests.replays import cases
from tests.snapshots import collective, died, forming, lock, locking, rank, sleeping, thread, world


def record(rank, frames=(), said="", *details):
    lines = [stall_line(rank, "node7", 500 + rank, 612, ["warmup", "jit"], 600) + (said and f". {said}")]
    lines += [f"  {label:<8} {told}" for label, told in details]
    lines += ['  Thread "MainThread" (most recent call last):'] * bool(frames)
    lines += [f'    File "{file}", line {line}, in {name}' for file, line, name, _ in frames]
    return "\n".join(lines) + "\n"


def waiting(rank, frames=MAIN):
    return record(rank, frames, f"WAITING: rank {rank} waits in Barrier (serve.py:97) for other ranks")


def death(rank, signal):
    return f"initwatch: rank {rank} died: killed by {signal} (node7, pid {500 + rank}, 613 s after arming)\n"


@pytest.mark.parametrize(
    "before", ["", "WARNING:initwatch:", "[12/04/2025-18:38:28] [TRT-LLM] [W] ", "[1,0]<stderr>:"]
)
def test_rank_records_give_host_pid_phase_and_stacks(before):
    log = "".join(before + record(rank, stack) for rank, stack in ONE_LATE.items()) + before + record(2)
    seen = logs.read(log).snapshots[2]
    assert (seen.host, seen.pid, seen.phase, seen.elapsed_sec) == ("node7", 502, ("warmup", "jit"), 612)
    assert logs.main_stacks(log) == logs.bare(ONE_LATE)
    assert logs.verdict(log) == RANK_2_IS_LATE


@pytest.mark.parametrize("prefix", logs.PREFIXES)
def test_interleaved_rank_records(prefix):
    log = logs.interleaved(lambda rank, stack: record(rank, stack).splitlines(), prefix, ONE_LATE)
    assert logs.verdict(log) == RANK_2_IS_LATE


def test_what_a_witness_saw_is_kept():
    said = "STALLED: rank 1 waits for the stale lock /c/lock"
    log = waiting(0) + record(
        1, LOADING, said, ("cause", "stale_lock: /c/lock has no owner"), ("next", "delete it")
    )
    [found] = logs.findings(log + record(1, (), said))
    assert (found.cause, found.culprits, found.waiting) == ("stale_lock", [1], [0])
    assert (found.evidence[0], found.next_step) == ("/c/lock has no owner", "delete it")


def test_the_holder_of_a_lock_is_blamed_if_it_is_a_rank():
    log = record(0, MAIN, "STALLED: rank 0 waits for the lock /c/lock, held by pid 501")
    log += record(1, LOADING, "STALLED: rank 1 is stuck at engine.py:52") + waiting(2)
    assert logs.verdict(log) == [("lock_held", [1], [0, 2])]


def test_most_ranks_are_blamed_where_their_witnesses_saw_them_sleep():
    def stuck(rank, doing):
        return record(
            rank,
            LOADING,
            f"STALLED: rank {rank} is stuck at engine.py:52",
            ("cause", f"straggler: it {doing} in load"),
        )

    assert logs.verdict(waiting(0) + stuck(1, "sleeps") + stuck(2, "sleeps")) == [("straggler", [1, 2], [0])]
    assert logs.verdict(waiting(0) + stuck(1, "sits") + stuck(2, "sits")) == [("unknown", [], [0])]


def test_first_lines_alone_are_enough():
    log = waiting(0, ()) + record(1, (), "STALLED: rank 1 is stopped")
    assert logs.verdict(log) == [("stopped", [1], [0])]
    assert logs.read(log).snapshots[1].liveness == "stopped"


@pytest.mark.parametrize("prefix", ["", "{r}: "])
def test_no_cut_of_the_records_makes_a_culprit_of_a_waiting_rank(prefix):
    def form(rank, stack):
        return record(rank, stack).splitlines()

    stacks = dict.fromkeys(range(3), BARRIER)
    log = logs.interleaved(form, prefix, stacks) if prefix else logs.in_turn(form, stacks)
    for at in range(log.index("\n"), len(log), 11):
        assert [culprits for _, culprits, _ in logs.verdict(log[:at])] == [[]], log[:at]


def test_ranks_that_are_slow_at_different_rates_share_a_finding():
    said = "PROGRESSING: rank {0} is slow: reading at {0} MB/s"
    log = "".join(record(rank, LOADING, said.format(rank)) for rank in range(1, 30))
    assert logs.verdict(waiting(0) + log) == [("slow", [*range(1, 30)], [0])]


def test_a_rank_that_resumed_is_not_stalled():
    log = (
        waiting(0)
        + record(1, LOADING)
        + "initwatch: rank 1 (node7, pid 501) is making progress again after 9 s"
    )
    assert logs.verdict(log) == [("slow", [1], [0])]


def test_only_the_first_to_go_has_died_and_giving_up_hides_no_stall():
    stall = waiting(0) + record(1, LOADING) + waiting(2)
    assert logs.verdict(death(0, "SIGTERM") + death(1, "SIGKILL") + death(2, "SIGKILL")) == [
        ("died", [1], [])
    ]
    assert logs.verdict(stall + death(0, "SIGTERM") + death(1, "SIGTERM")) == [("straggler", [1], [0, 2])]


def test_a_record_names_the_rank_of_a_py_spy_dump():
    log = record(5).replace("pid 505", "pid 500") + record(4).replace("pid 504", "pid 501")
    assert logs.verdict(log + logs.in_turn(logs.py_spy, {0: DOWNLOADING, 1: BARRIER})) == [
        ("straggler", [5], [4])
    ]


@pytest.mark.parametrize("prefix", ["", "> ", "[pod/proxy/main] "])
def test_the_monitors_last_report_is_given_again(prefix):
    earlier, report = startup(8, 1, stalled=True), startup(8, 5, stalled=True)
    report.findings.append(Finding("slow", [6], [], "rank 6 is slow: reading", ["it reads", "fast"], "wait"))
    whole = "\n".join([text.render(earlier), text.render(report), text.headline(report)])
    found = logs.read("".join(f"{prefix}{line}\n" for line in whole.splitlines()))
    assert [
        (f.cause, f.culprits, f.waiting, f.summary, f.evidence, f.next_step) for f in found.monitor.findings()
    ] == [(f.cause, f.culprits, f.waiting, f.summary, f.evidence, f.next_step) for f in report.findings]
    assert (found.monitor.state, found.monitor.elapsed, len(found.snapshots)) == ("stalled", 900, 8)
    assert (found.snapshots[5].pid, found.snapshots[5].phase) == (4005, ("warmup", "jit"))
    assert found.snapshots[5].threads[0].frames == report.snapshots[5].threads[0].frames


def _report_of(job):
    findings = diagnose(job, None)
    ranks, others = [each for each in job if not each.role], [each for each in job if each.role]
    return Report(
        state_of(findings), 612, len(ranks), findings, ranks, [], watched_processes(others, ranks, findings)
    )


def _explained(log, tmp_path):
    (tmp_path / "log").write_text(log + "\n")
    return _from_logs([str(tmp_path / "log")])


STUCK_CORE = engines.engine(engines.STARTING_SERVER, sleeping(), engines.IDLE_WORKER, engines.IDLE_WORKER)
LOADER = engines.process("DataLoader worker", 9, sleeping(), 101)
STUCK_LOADER = [
    rank(0, collective()),
    rank(1, thread("", (engines.QUEUE, "get"), awaits=(9,)), helpers=(LOADER,)),
]


@pytest.mark.parametrize("prefix", ["", "[pod/proxy/main] "])
@pytest.mark.parametrize(("job", "culprits"), [(STUCK_CORE, []), (STUCK_CORE[:2], []), (STUCK_LOADER, [1])])
def test_a_process_that_is_not_a_rank_is_read_back_with_its_stack(job, culprits, prefix, tmp_path):
    report = _report_of(job)
    (blamed,) = report.findings[0].processes
    logged = text.render(report)
    read = _explained("\n".join(prefix + line for line in logged.splitlines()), tmp_path)
    assert (read.findings[0].culprits, read.findings[0].processes) == (culprits, [blamed])
    assert text.render(read).splitlines()[:3] == logged.splitlines()[:3]
    assert read.processes[0].threads[0].frames == sleeping().frames
    assert not any(each.frames == sleeping().frames for seen in read.snapshots for each in seen.threads)
    (alone,) = _explained(text.headline(report), tmp_path).findings
    assert [(each.role, each.pid, each.rank) for each in alone.processes] == [
        (blamed.role, blamed.pid, blamed.rank)
    ]


def test_a_stall_that_ended_in_an_idle_engine_is_not_reported_as_standing(tmp_path):
    idle = _report_of(engines.engine(engines.SERVING, engines.IDLE_CORE, engines.IDLE_WORKER))
    log = text.render(_report_of(STUCK_CORE)) + "\n" + text.headline(idle, "The stall has cleared.")
    assert text.headline(_explained(log, tmp_path)) == text.headline(idle)


def test_the_line_with_the_critical_path_tells_of_a_completed_startup():
    done = completion([startup(4, 1, stalled=False)], has_logged=True, was_stalled=True)
    assert "Critical path: " in done
    assert logs.read(f"{text.render(startup(4, 1, stalled=True))}\n{done}\n").monitor.state == "ready"


def test_a_rank_that_the_launcher_ended_does_not_replace_the_first_failure():
    said = "initwatch: initialization has not completed after 9 s. FAILED: rank {} died: killed by {}\n"
    assert logs.verdict(said.format(1, "SIGKILL") + said.format(0, "SIGTERM")) == [("died", [1], [])]


def test_a_completed_startup_stands_until_a_later_dump():
    log = text.render(startup(4, 1, stalled=True)) + "\n" + text.headline(startup(4, 1, stalled=False)) + "\n"
    last = logs.read(record(1, LOADING) + log).monitor
    assert last.state == "ready" and "at 900 s, rank 1 is stuck" in last.said("note")[0]
    assert logs.verdict(log + logs.in_turn(logs.py_spy, ONE_LATE)) == RANK_2_IS_LATE


def test_a_stall_that_the_log_says_has_cleared_is_not_reported_as_standing():
    last = logs.read(
        text.render(startup(4, 1, stalled=True)) + "\ninitwatch: the stall has cleared.\n"
    ).monitor
    assert (last.state, last.findings()) == ("progressing", [])
    assert "Before that, rank 1 is stuck" in last.said("note")[0]


def test_a_rank_that_went_on_to_be_ready_is_not_blamed():
    ready = "initwatch: rank 1 (node7, pid 501) is ready after 700 s\n"
    stuck = record(1, LOADING, "STALLED: rank 1 is stuck at load.py:5")
    assert [culprits for _, culprits, _ in logs.verdict(stuck)] == [[1]]
    assert not any(culprits for cause, culprits, _ in logs.verdict(stuck + ready) if cause != "slow")


def _hangs_of_every_reason():
    yield from (hang(Builder([2, 0, 3, 1])).snapshots for hang in HANGS.values())
    yield from map(cases.snapshots_of, cases.LIVE)
    yield [forming(n, rank=str(min(n, 2))) for n in range(4)]
    yield [*map(forming, range(4)), forming(7)]
    yield [rank(0, collective("recv", src="0")), *world(4)[1:]]
    yield world(4, r1=rank(1, locking("/is at work/died"), locks=lock(4711, path="/is at work/died")))
    yield [died(0, 1.0, "SIGTERM"), died(1, 0.99, "SIGTERM")]


def test_every_first_line_alone_gives_its_cause_back():
    for snapshots in _hangs_of_every_reason():
        findings = diagnose(snapshots, min(len(snapshots), 4))
        line = text.headline(Report(state_of(findings), 612, 4, findings, snapshots))
        read = logs.findings(line + "\n")[0]
        assert (read.cause, read.inferred) == (findings[0].cause, findings[0].inferred), line
        assert set(read.culprits) <= set(findings[0].culprits), line


def test_a_cause_from_a_newer_version_is_kept():
    log = (
        "initwatch: initialization has not completed after 9 s. STALLED: rank 1 is odd; also wedged, rank 2\n"
    )
    [found] = logs.findings(log + "  culprit  rank 1\n  cause    haunted: it is\n")
    assert (found.cause, found.culprits, found.summary) == ("haunted", [1], "rank 1 is odd")
