"""Watches an unarmed job for one period, and makes a report for each of its worlds.

The first look covers every Python process under the given pids, to find out which are ranks. From then
on the ranks are sampled eight times a period, as a witness would do it, and so are the others that are not idle.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Collection, Sequence

from msgspec import structs

from ..._base.background import BackgroundQueue
from ..._base.errors import UsageError
from ..._base.launchers import local_size
from ..._base.pids import ancestors
from ..._base.settings import details_after
from ..._base.threads import accept_signals
from ..._diagnosis.describe.ras import note_if_withheld
from ..._diagnosis.ras import decide
from ..._diagnosis.waits.resolve import wait_of
from ..._model.evidence import Exit, Snapshot
from ..._model.report import Report
from ..._sources import roles
from ..._sources.outside import OutsideProcess
from ..._sources.system import procfs, ras
from ..._sources.system.exits import exit_of_zombie
from ..._sources.system.limit import Limiter
from ..helpers import note_awaited
from . import search
from .conclusion import Scene, conclude

_LOOKS_PER_PERIOD = 8
_THREADS = 16
_MOST_OTHERS = 32


def attach(pids: Sequence[int], period: float) -> list[Report]:
    """Raises UsageError if no rank can be read at or under `pids`."""
    named, tree = search.tree(pids)
    with contextlib.ExitStack() as stack:
        limit = stack.enter_context(contextlib.closing(Limiter(1.0)))
        pythons, refused = search.python_processes(tree, pids, limit)
        watched = {
            pid: stack.enter_context(contextlib.closing(OutsideProcess(pid, details_after(period))))
            for pid in pythons
        }
        _look_at_all(watched.values())
        refused += [pid for pid in pythons if isinstance(watched[pid].error, PermissionError)]
        readable = {_executable(pid) for pid in pythons if watched[pid].stacks}
        if refused and not readable:
            raise search.permission_error(refused[0], pids)
        candidates = {pid: watched[pid].candidate(named=pid in named) for pid in pythons}
        worlds = roles.worlds(list(candidates.values()))
        rank_of = {member.process.pid: member.rank for world in worlds for member in world}
        if not rank_of:
            raise UsageError("none of the Python processes there is a rank: name the job's launcher")
        others = [each for pid, each in watched.items() if pid not in rank_of and _may_matter(each)]
        del others[_MOST_OTHERS:]
        watched = {pid: watched[pid] for pid in rank_of}

        def scene_of(world: list[roles.Member]) -> Scene:
            ranks = [watched[member.process.pid] for member in world]
            environ = ranks[0].environ
            return Scene(
                [
                    rank.snapshot(member.rank, member.world_size, period)
                    for rank, member in zip(ranks, world, strict=True)
                ],
                max(rank.age for rank in ranks),
                local_size(environ),
                dict(search.siblings_left_out([rank.pid for rank in ranks], tree, environ, limit)),
                _failed_siblings(world, tree),
                # If py-spy reads the same executable in another process, then Python has shut down in this one.
                [rank.pid for rank in ranks if rank.has_no_interpreter and _executable(rank.pid) in readable],
                [member.rank for member in world if member.guessed],
                refused,
                _other_snapshots(others, world, rank_of, period),
            )

        _watch([*watched.values(), *others], period, until=period)
        if any(_needs_longer(conclude(scene_of(world)), period) for world in worlds):
            _watch([*watched.values(), *others], period, until=2 * period)
        worlds = _renumbered(candidates, watched) or worlds
        return [_final(scene_of(world), watched, is_only_world=len(worlds) == 1) for world in worlds]


def _final(scene: Scene, ranks: dict[int, OutsideProcess], *, is_only_world: bool) -> Report:
    """The report, with what NCCL's RAS says if it may be asked."""
    if not (report := conclude(scene)).waits_with_nobody_missing:
        return report
    scene.snapshots = [ranks[snapshot.pid].with_ras_evidence(snapshot) for snapshot in scene.snapshots]
    for snapshot in scene.snapshots:
        snapshot.sample_age = ranks[snapshot.pid].sample_age
    report = conclude(scene)
    is_size_known = any(snapshot.world_size for snapshot in scene.snapshots) and not scene.guessed
    is_whole = is_only_world and is_size_known and not scene.refused
    decision = decide(report, may_have_other_ranks=not is_whole or len(scene.snapshots) > report.world_size)
    if decision is None or decision.obstacle:
        note_if_withheld(report, decision)
        return report
    asked = scene.snapshots[0]
    asked.ras = ras.ask(asked.pid, asked.ras_address, [snapshot.pid for snapshot in scene.snapshots])
    return conclude(scene)


def _may_matter(process: OutsideProcess) -> bool:
    threads = process.latest.threads
    return bool(threads) and wait_of(threads[0]).kind != "idle" and not procfs.is_witness(process.pid)


def _other_snapshots(
    others: list[OutsideProcess], world: list[roles.Member], rank_of: dict[int, int], period: float
) -> list[Snapshot]:
    """Each with the rank that it helps, if any. The helpers of other worlds' ranks are left out."""
    own, found = {member.process.pid: member.rank for member in world}, []
    for snapshot in (process.snapshot_by_role(period) for process in others):
        helped = next((pid for pid in snapshot.ancestors if pid in rank_of), None)
        if snapshot.liveness != "dead" and (helped is None or helped in own):
            found.append(structs.replace(snapshot, rank=own.get(helped or 0, -1)))
    return found


def _look(process: OutsideProcess) -> None:
    accept_signals()  # py-spy inherits this thread's signal mask, and Ctrl-C must end it too.
    process.look()
    note_awaited(process.latest, process.pid, process.limit)


def _look_at_all(processes: Collection[OutsideProcess]) -> None:
    """On several threads, since each look mostly waits for py-spy."""
    errors: list[BaseException] = []
    queues = [BackgroundQueue("attach", errors.append, len(processes)) for _ in range(_THREADS)]
    for queue, process in zip(itertools.cycle(queues), processes):
        queue.add(functools.partial(_look, process))
    for queue in queues:
        queue.flush(float("inf"))  # Every step of a look has a time limit of its own.
    if errors:
        raise errors[0]


def _watch(ranks: Collection[OutsideProcess], period: float, until: float) -> None:
    """Samples the ranks until each has been watched for `until` seconds in all."""
    while min(rank.watched_sec for rank in ranks) < until:
        due = time.monotonic() + min(period / _LOOKS_PER_PERIOD, 2.0)
        _look_at_all(ranks)
        time.sleep(max(due - time.monotonic(), 0.0))


def _needs_longer(report: Report, period: float) -> bool:
    """Whether the only progress may be that ranks reached their waits. A second period shows if they are stuck."""
    is_working = any(
        progress.age < period / 2 and progress.kind not in ("moved", "collective")
        for snapshot in report.snapshots
        for progress in snapshot.progress
    )
    main_threads = [snapshot.threads[0] for snapshot in report.snapshots if snapshot.threads]
    has_arrived = any(thread.arrived_sec is not None for thread in main_threads)
    return report.state == "progressing" and (has_arrived or not is_working)


def _renumbered(
    candidates: dict[int, roles.Candidate], watched: dict[int, OutsideProcess]
) -> list[list[roles.Member]]:
    """The worlds anew, if a worker has reached init_process_group, and so shown its rank, since the first look.

    Empty if none has, or if the new worlds would include a process that was not watched.
    """
    latest = (process.candidate(named=candidates[pid].named) for pid, process in watched.items())
    changed = {
        now.pid: now
        for now in latest
        if now.waits_for_peers
        and now.ancestors
        and now.claimed[1]
        and now.claimed != candidates[now.pid].claimed
    }
    worlds = roles.worlds(list((candidates | changed).values())) if changed else []
    return worlds if all(member.process.pid in watched for world in worlds for member in world) else []


def _failed_siblings(world: list[roles.Member], tree: Sequence[int]) -> dict[int, Exit]:
    """By pid, the zombies that share a parent with a rank and ended badly. They may have been ranks."""
    parents = {member.process.ancestors[:1] for member in world}
    exits = {pid: exit_of_zombie(pid) for pid in tree if ancestors(pid)[:1] in parents}
    return {pid: end for pid, end in exits.items() if not end.is_clean}


def _executable(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return str(pid)  # Equal to no other process's.
