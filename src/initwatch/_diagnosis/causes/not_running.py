"""A rank that does not run, as far as can be seen: it has not started, is out of reach, or is stopped."""

from __future__ import annotations

from ..._base.formatting import rank_list, seconds
from ..model import Diagnosis, JobState, Rule
from ..phrases import Words, hosts_of, line_of, who

NEVER_STARTED = Rule("never_started", "kernel", lambda state: state.liveness == "unseen" and state.is_stuck)


def say_never_started(found: Diagnosis, job: JobState) -> Words:
    group, ranks = found.subjects, rank_list(found.culprits)
    if job.coverage.arrivals:
        evidence = [
            f"nothing has been heard from {ranks}, and no rank has arrived for {seconds(group[0].still_sec)}"
        ]
        if job.is_hooked:
            step = "read the launcher's output; if it runs on another host, give `initwatch run` --listen and --connect"
            return Words(f"{who(group, 'has', 'have')} never started under this command", evidence, step)
        step = "check that it has initwatch and the monitor's variables; if it runs, `initwatch attach PID` reads it"
        return Words(f"{who(group, 'has', 'have')} never started, or never armed", evidence, step)
    evidence = [
        f"no Python process under the given pids on {hosts_of(state.snapshot for state in job.processes)} is {ranks}"
    ]
    if any(state.wait.kind in ("collective", "message") for state in job.processes):
        evidence.append("the others are past forming their group, so it has run at some time")
    step = "read the launcher's output; if it runs on another host, attach there too"
    return Words(f"{who(group, 'has', 'have')} no process: never started, or gone already", evidence, step)


ARRIVING = Rule("arriving", "kernel", lambda state: state.liveness == "unseen")


def say_arriving(found: Diagnosis, job: JobState) -> Words:
    evidence = [f"ranks are still arriving, the latest {seconds(found.subjects[0].still_sec)} ago"]
    evidence = ["it has only just been missed"] if not job.owed.every_rank else evidence
    done = "started" if job.is_hooked else "armed"
    return Words(f"{who(found.subjects, 'has', 'have')} not {done} yet", evidence, "wait")


UNREACHABLE = Rule("unreachable", "kernel", lambda state: state.liveness == "unreachable")


def say_unreachable(found: Diagnosis, job: JobState) -> Words:
    group, hosts = found.subjects, hosts_of(state.snapshot for state in found.subjects)
    fact = f"nothing has come from the witness on {hosts} for {seconds(group[0].still_sec)}; the rank may well be alive"
    step = f"check {hosts}: the machine, its container, and its network to the monitor"
    return Words(f"{who(group, 'is', 'are')} unreachable", [fact], step)


STOPPED = Rule("stopped", "kernel", lambda state: state.liveness == "stopped")


def say_stopped(found: Diagnosis, job: JobState) -> Words:
    group, snapshot = found.subjects, found.subjects[0].snapshot
    fact = f"pid {snapshot.pid} was stopped by a signal, a debugger or the terminal, in {line_of(group[0])}"
    step = f"resume it with `kill -CONT {snapshot.pid}` on {snapshot.host}, or detach the debugger"
    return Words(f"{who(group, 'is', 'are')} stopped", [fact], step)
