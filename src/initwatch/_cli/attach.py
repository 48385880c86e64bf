"""`initwatch attach`: the verdict on a job that was never armed."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from .._attach import roles, search
from .._attach.conclusion import Scene, conclude
from .._attach.process import AttachedProcess, exit_of_zombie
from .._base.errors import UsageError
from .._base.settings import parse_period
from .._model.evidence import Exit
from .._model.report import Report
from .._probes import procfs
from .._probes.limit import Limiter
from .printing import add_form_arguments, print_reports

_DEFAULT_SEC, _LEAST_SEC, _MOST_SEC = 3.0, 1.0, 3600.0
_LOOKS_A_PERIOD = 8
_AT_ONCE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pids", nargs="+", metavar="PID", help="the launcher, or the ranks; children are included"
    )
    parser.add_argument(
        "--seconds",
        metavar="S",
        default=_DEFAULT_SEC,
        help="how long to watch, as in 10 or 2m: a rank with no progress for this long is stuck (default: 3)",
    )
    add_form_arguments(parser)


def _pids(words: Sequence[str]) -> list[int]:
    """Also as `pgrep -d,` and a quoted `$(pgrep ...)` give them."""
    parts = [part for word in words for part in re.split(r"[\s,]+", word) if part]
    for part in parts or [""]:
        if not re.fullmatch(r"[0-9]{1,9}", part) or not int(part):
            raise UsageError(f"{part!r:.80} is not a pid: give the number that `ps` shows for the launcher")
    return list(dict.fromkeys(map(int, parts)))


def _period(value: object) -> float:
    with contextlib.suppress(ValueError):
        if _LEAST_SEC <= (period := parse_period(value, "--seconds")) <= _MOST_SEC:
            return period
    raise UsageError(f"--seconds {value!r:.80} is not a time from 1 s to 1 h, as in 10 or 2m")


def _pythons(everyone: Sequence[int], pids: Sequence[int], limit: Limiter) -> tuple[list[int], list[int]]:
    """The Python processes, and those that may not be read."""
    found, refused = [], []
    for pid in everyone:
        try:
            found += [pid] * search.is_python(pid, limit)
        except PermissionError:
            refused += [pid] * procfs.is_alive(pid)
        if len(found) > search.MOST_PROCESSES:
            raise UsageError(f"more than {search.MOST_PROCESSES} Python processes run there: name the ranks")
    if refused and not found:
        raise search.refusal(refused[0], pids)
    if not found:
        named = ", ".join(map(str, pids[:16]))
        raise UsageError(
            f"no Python process runs at or under pid {named}: name the job's launcher, or its ranks"
        )
    return found, refused


def _zombies(world: list[roles.Member], everyone: Sequence[int]) -> dict[int, Exit]:
    parents = {member.process.ancestors[:1] for member in world}
    ends = {pid: exit_of_zombie(pid) for pid in everyone if search.ancestors(pid)[:1] in parents}
    return {pid: end for pid, end in ends.items() if end.signal or end.status}


def _may_be_settling(report: Report, period: float) -> bool:
    """Ranks that only reached their waits while they were watched may yet turn out to be stuck."""
    work = [
        each
        for seen in report.snapshots
        for each in seen.progress
        if each.age < period / 2 and each.kind not in ("moved", "collective")
    ]
    arrived = any(thread.arrived_sec is not None for seen in report.snapshots for thread in seen.threads[:1])
    return report.state == "progressing" and (arrived or not work)


def _watch(look: Callable[[], None], ranks: Sequence[AttachedProcess], period: float, until: float) -> None:
    interval = min(period / _LOOKS_A_PERIOD, 2.0)
    while min(each.watched_sec for each in ranks) < until:
        due = time.monotonic() + interval
        look()
        time.sleep(max(due - time.monotonic(), 0.0))


def _renumbered(
    candidates: dict[int, roles.Candidate], watched: dict[int, AttachedProcess]
) -> list[list[roles.Member]]:
    """A worker that has reached init_process_group since the first look has only now given its rank."""
    later = (each.candidate(candidates[pid].named) for pid, each in watched.items())
    news = {
        each.pid: each
        for each in later
        if each.waits_for_peers
        and each.ancestors
        and each.claimed[1]
        and each.claimed != candidates[each.pid].claimed
    }
    worlds = roles.worlds(list((candidates | news).values())) if news else []
    return worlds if all(member.process.pid in watched for world in worlds for member in world) else []


def attach(pids: Sequence[int], period: float) -> list[Report]:
    named, everyone = search.tree(pids)
    with contextlib.ExitStack() as stack:
        limit = stack.enter_context(contextlib.closing(Limiter(1.0)))
        pythons, refused = _pythons(everyone, pids, limit)
        watched = {pid: stack.enter_context(contextlib.closing(AttachedProcess(pid))) for pid in pythons}
        pool = stack.enter_context(ThreadPoolExecutor(_AT_ONCE))

        def look() -> None:
            list(pool.map(AttachedProcess.look, watched.values()))

        look()
        refused += [pid for pid, each in watched.items() if isinstance(each.error, PermissionError)]
        readable = {_program(pid) for pid, each in watched.items() if each.dump}
        if refused and not readable:
            raise search.refusal(refused[0], pids)
        candidates = {pid: each.candidate(pid in named) for pid, each in watched.items()}
        worlds = roles.worlds(list(candidates.values()))
        watched = {member.process.pid: watched[member.process.pid] for world in worlds for member in world}
        if not watched:
            raise UsageError("none of the Python processes there is a rank: name the job's launcher")

        def report(world: list[roles.Member]) -> Report:
            ranks = [watched[member.process.pid] for member in world]
            first, here = ranks[0].environ, [each.pid for each in ranks]
            scene = Scene(
                [each.snapshot(member, period) for each, member in zip(ranks, world, strict=True)],
                max(each.age for each in ranks),
                search.local_size(first),
                dict(search.siblings_left_out(here, everyone, first, limit)),
                _zombies(world, everyone),
                # Where py-spy reads the same program in another process, the fault is not py-spy's.
                [each.pid for each in ranks if each.has_no_interpreter and _program(each.pid) in readable],
                [member.rank for member in world if member.guessed],
                refused,
            )
            return conclude(scene)

        _watch(look, list(watched.values()), period, period)
        if any(_may_be_settling(report(world), period) for world in worlds):
            _watch(look, list(watched.values()), period, 2 * period)
        return [report(world) for world in _renumbered(candidates, watched) or worlds]


def _program(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return str(pid)


def main(arguments: argparse.Namespace) -> int:
    pids, period = _pids(arguments.pids), _period(arguments.seconds)
    if sys.platform != "linux":
        raise UsageError("it reads /proc, so it needs Linux; elsewhere start the job under `initwatch run`")
    print_reports(attach(pids, period), arguments)
    return 0
