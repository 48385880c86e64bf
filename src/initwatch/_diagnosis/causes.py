"""The cause that one rank's own evidence shows, for a rank that waits for no other."""

from __future__ import annotations

from collections.abc import Callable

from .._base.formatting import phase_path, rank_list, seconds
from .._model.evidence import Thread
from .._model.report import Finding
from .._waits.resolve import LOCK_KINDS, Wait, classify
from . import locks
from .endings import ended
from .standing import Standing
from .wording import activity, finding, hosts_of, lately, line_of, numbers, says

Group = list[Standing]


def thread_cycle(each: Standing) -> list[tuple[Thread, Wait]]:
    """Threads that wait for each other, by joins and by the names in nested `with` blocks."""
    if each.wait.kind not in ("join", "thread_lock", "future", "event") and len(each.seen.threads) < 2:
        return []
    pairs = [(thread, classify(thread)) for thread in each.seen.threads if not thread.wakes]

    def names(wait: Wait) -> list[str]:
        return [name.strip() for name in wait.on.split(",")] if wait.kind == "thread_lock" else []

    def awaited(wait: Wait) -> int | None:
        for at, (other, its_wait) in enumerate(pairs):
            joined = wait.kind == "join" and wait.on == str(other.ident)
            if joined or any(name in (*other.holds, *names(its_wait)[:-1]) for name in names(wait)[-1:]):
                return at
        return None

    for start in range(len(pairs)):
        chain, at = [start], awaited(pairs[start][1])
        while at is not None and at not in chain:
            chain.append(at)
            at = awaited(pairs[at][1])
        if at == start:
            return [pairs[link] for link in chain]
    return []


def own_cause(each: Standing) -> tuple[str, object]:
    """A key of `EXPLAIN`, and what ranks must have in common to share one finding."""
    seen, wait = each.seen, each.wait
    if seen.liveness == "unseen":
        return "never_started" if each.stuck else "arriving", None
    if wait.kind in LOCK_KINDS and not each.done and seen.liveness != "stopped" and locks.is_moving(each):
        return "lock_moving", wait.on
    if not each.stuck:
        progress = each.progress
        checkpoints = seen.quiet_sec < each.patience and each.has_checkpoint
        if progress is not None and progress.kind == "unmeasured" and not checkpoints:
            return "unmeasured", None
        return "busy" if progress is not None and progress.kind == "cpu" and not checkpoints else "slow", None
    if seen.liveness in ("unreachable", "stopped"):
        return seen.liveness, None
    if each.done:
        return "skipped", seen.liveness == "dead"
    if wait.kind == "io":
        return "blocked_io", wait.on.rpartition("/")[0]
    if wait.kind in LOCK_KINDS:
        return "lock", (wait.on, seen.host if each.lock and (each.lock.local or each.lock.holders) else "")
    if wait.kind in ("connect", "socket"):
        return "network", wait.on
    if seen.liveness == "frozen":
        return "gil_held", wait.where
    return "deadlock" if thread_cycle(each) else "straggler", wait.where


def _never_started(group: Group) -> Finding:
    ranks = numbers(group)
    evidence = [
        f"nothing has been heard from {rank_list(ranks)}, and no rank has arrived for {seconds(group[0].idle)}"
    ]
    step = (
        "check that it was launched with the monitor's variables; if it runs, `initwatch attach PID` reads it"
    )
    return finding(
        "never_started", ranks, f"{says(ranks, 'has', 'have')} never started, or never armed", evidence, step
    )


def _arriving(group: Group) -> Finding:
    ranks = numbers(group)
    evidence = [f"ranks are still arriving, the latest {seconds(group[0].idle)} ago"]
    return finding("slow", ranks, f"{says(ranks, 'has', 'have')} not armed yet", evidence, "wait")


def _unreachable(group: Group) -> Finding:
    ranks, hosts = numbers(group), hosts_of(each.seen for each in group)
    evidence = [
        f"nothing has come from the witness on {hosts} for {seconds(group[0].idle)}; the rank may well be alive"
    ]
    step = f"check {hosts}: the machine, its container, and its network to the monitor"
    return finding("unreachable", ranks, f"{says(ranks, 'is', 'are')} unreachable", evidence, step)


def _stopped(group: Group) -> Finding:
    ranks, seen = numbers(group), group[0].seen
    evidence = [f"pid {seen.pid} was stopped by a signal, a debugger or the terminal, in {line_of(group[0])}"]
    step = f"resume it with `kill -CONT {seen.pid}` on {seen.host}, or detach the debugger"
    return finding("stopped", ranks, f"{says(ranks, 'is', 'are')} stopped", evidence, step)


def _gil_held(group: Group) -> Finding:
    ranks, first = numbers(group), group[0]
    summary = f"{says(ranks, 'is', 'are')} stuck in native code that holds the GIL ({first.wait.where or 'no stack'})"
    evidence = [f"no Python thread can run, and nothing advances, in {line_of(first)}"]
    step = (
        f"see the native frames with `py-spy dump --native --pid {first.seen.pid}`, which pauses it briefly"
    )
    return finding("gil_held", ranks, summary, evidence, step)


def _blocked_io(group: Group) -> Finding:
    ranks, first = numbers(group), group[0]
    target = first.wait.on or "a path that could not be read"
    if first.thread.blocked == "pipe_write":
        summary = f"{says(ranks, 'is', 'are')} blocked writing to a full pipe, {target}"
        step = "have the other end of the pipe read it: often a launcher or parent that does not drain the output"
    else:
        summary = f"{says(ranks, 'is', 'are')} blocked on the file system, at {target}"
        step = f"check that mount and its server from {first.seen.host}; `ls` there may hang too"
    return finding(
        "blocked_io",
        ranks,
        summary,
        [f"{first.wait.name} on {target} does not return, in {line_of(first)}"],
        step,
    )


def _network(group: Group) -> Finding:
    ranks, first = numbers(group), group[0]
    peer = first.wait.on or "an unknown peer"
    if first.wait.kind == "connect":
        summary, fact = (
            f"{says(ranks, 'cannot', 'cannot')} connect to {peer}",
            "no answer to the connection comes",
        )
    else:
        summary, fact = (
            f"{says(ranks, 'waits', 'wait')} on a silent connection to {peer}",
            "no byte goes to or comes",
        )
    step = f"check {peer} and the route or proxy to it from {first.seen.host}; give the call a timeout"
    return finding("network", ranks, summary, [f"{fact} from {peer}, in {line_of(first)}"], step)


def _deadlock(group: Group) -> Finding:
    ranks = numbers(group)
    told = [
        f'"{thread.name}" '
        + (f"holds {thread.holds[0]} and " if thread.holds else "")
        + f"waits for {wait.on if wait.kind == 'thread_lock' else 'the next thread'} ({wait.where})"
        for thread, wait in thread_cycle(group[0])
    ]
    step = "take the locks in one order everywhere; this will not clear by itself"
    return finding(
        "deadlock", ranks, f"the threads of {rank_list(ranks)} are deadlocked", ["; ".join(told)], step
    )


def _straggler(group: Group) -> Finding:
    ranks, first = numbers(group), group[0]
    seen, wait = first.seen, first.wait
    doing = {"sleep": "polls in a loop" if first.thread.wakes else "sleeps", "": "sits"}.get(
        wait.kind, f"is in {wait.name},"
    )
    evidence = [f"it {doing} in {line_of(first)}" if first.thread.frames else "its stack could not be read"]
    if seen.rereading:
        evidence.append(f"it reads {seen.rereading} over and over, which is no progress")
    if wait.kind in ("child", "pipe"):
        evidence += [
            f"its child, pid {c.pid} {c.command}, is {c.state} and makes no progress"
            for c in seen.children[:2]
        ]
    summary = f"{says(ranks, 'is', 'are')} stuck" + (f" at {wait.where}" if wait.where else "")
    summary += f" in phase {phase_path(seen.phase)}" if seen.phase else ""
    return finding(
        "straggler", ranks, summary, evidence, "read its stack below, and find what that line waits for"
    )


def _skipped(group: Group) -> Finding:
    ranks, first = numbers(group), group[0]
    if first.seen.liveness == "dead":
        seen = first.seen
        fact = "it said ready and exited" if seen.stage == "ready" else f"it {ended(seen.exit)}"
        fact += f", after a signal from {seen.ended_by}" if seen.ended_by else ""
    else:
        fact = f"it said ready, and is now in {line_of(first)}"
    summary = (
        f"{rank_list(ranks)} went on without the ranks that wait for {'it' if len(ranks) == 1 else 'them'}"
    )
    return finding(
        "straggler", ranks, summary, [fact], "find why it skipped the call in which the others wait"
    )


def _sign_of_life(each: Standing) -> str:
    seen = each.seen
    where = f" in phase {phase_path(seen.phase)}" if seen.phase else ""
    if seen.paused:
        return f"inside initwatch.pause(){where}"
    if each.progress is not None and (
        each.progress.kind not in ("cpu", "unmeasured") or seen.quiet_sec >= each.patience
    ):
        return lately(each.progress)
    if seen.liveness == "unreachable":
        return f"out of reach for {seconds(seen.silent_sec)}, less than its period"
    if seen.quiet_sec >= each.patience:
        return f"not yet watched for a whole period{where}"
    if each.has_checkpoint:
        return f"within its period{where}, with a checkpoint {seconds(seen.quiet_sec)} ago"
    return f"within its period{where}, armed {seconds(seen.elapsed_sec)} ago with no progress seen yet"


def _slow(group: Group) -> Finding:
    ranks = numbers(group)
    # The one with bytes to show comes first.
    shown = sorted(
        group[:64], key=lambda each: each.progress is None or each.progress.kind in ("moved", "cpu")
    )[:3]
    evidence = [f"rank {each.seen.rank} is {_sign_of_life(each)}" for each in shown]
    summary = f"{says(ranks, 'is', 'are')} slow: {_sign_of_life(shown[0])}"
    return finding("slow", ranks, summary, evidence, "wait; if this is too slow, look at what it is doing")


def _unmeasured(group: Group) -> Finding:
    ranks, first = numbers(group), group[0]
    assert first.progress is not None
    summary = f"{rank_list(ranks)} may be slow or stuck" + (
        f" at {first.wait.where}" if first.wait.where else ""
    )
    evidence = [f"it is in {line_of(first)}; whether that advances cannot be seen"]
    step = "read its stack below; with initwatch.checkpoint() in that step, its progress would show"
    return finding("slow", ranks, f"{summary}: {first.progress.target}", evidence, step)


def _busy(group: Group) -> Finding:
    ranks, first = numbers(group), group[0]
    assert first.progress is not None
    how = ", holding the GIL" if first.seen.liveness == "frozen" else ""
    evidence = [f"it is {activity(first.progress)}{how}, in {line_of(first)}"]
    summary = (
        f"{says(ranks, 'is', 'are')} computing ({first.wait.where}); an endless loop would look the same"
    )
    return finding(
        "busy", ranks, summary, evidence, "wait, and call initwatch.checkpoint() in that loop to be sure"
    )


EXPLAIN: dict[str, Callable[[Group], Finding]] = {
    "never_started": _never_started,
    "arriving": _arriving,
    "unreachable": _unreachable,
    "stopped": _stopped,
    "gil_held": _gil_held,
    "blocked_io": _blocked_io,
    "lock": locks.stalled,
    "lock_moving": locks.moving,
    "network": _network,
    "deadlock": _deadlock,
    "straggler": _straggler,
    "skipped": _skipped,
    "slow": _slow,
    "busy": _busy,
    "unmeasured": _unmeasured,
}
