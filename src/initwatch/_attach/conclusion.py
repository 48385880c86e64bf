"""From the ranks that were seen on this host to a report that claims nothing about the others. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct, structs

from .._base.formatting import rank_list, seconds
from .._base.settings import MOST_RANKS
from .._diagnosis.verdict import diagnose, state_of
from .._diagnosis.wording import says
from .._model.evidence import Exit, Snapshot
from .._model.report import Finding, Report
from .._waits.resolve import classify

_LONG_AGO_SEC = 3600.0  # Before anything that was watched.


class Scene(Struct):
    """One world, as seen from this host."""

    snapshots: list[Snapshot]
    age: float = 0.0  # Of its oldest process.
    local_size: int | None = None  # How many ranks the launcher put on this host.
    left_out: dict[int, int] = {}  # By rank, pids on this host that were not among those given.
    zombies: dict[int, Exit] = {}  # By pid, the ranks' siblings that ended badly and are not reaped.
    finalized: list[int] = []  # Pids in which Python has shut down.
    guessed: list[int] = []  # Ranks that were numbered by the order of starting.
    refused: list[int] = []  # Pids that may not be read.


def _size(snapshots: Sequence[Snapshot]) -> int:
    claimed = Counter(seen.world_size for seen in snapshots if seen.world_size)
    # gloo can let a rank through although the sizes differ, and its stack then has no vote.
    votes = {size: (count, size == len(snapshots)) for size, count in claimed.items()}
    size = max(votes, key=votes.__getitem__, default=max(seen.rank for seen in snapshots) + 1)
    return min(max(size, len({seen.rank for seen in snapshots})), MOST_RANKS)


def _group_has_formed(snapshots: Sequence[Snapshot]) -> bool:
    waits = [classify(thread) for seen in snapshots for thread in seen.threads]
    return any(wait.kind in ("collective", "message") and wait.name != "MPI_Init" for wait in waits)


def _talks_to_other_hosts(snapshots: Sequence[Snapshot]) -> bool:
    def hosts(ends: Sequence[str]) -> set[str]:
        return {end.rpartition(":")[0] for end in ends if not end.startswith(("127.", "[::1]"))}

    return any(hosts((*seen.peers, *seen.connecting)) - hosts(seen.endpoints) for seen in snapshots)


def _out_of_sight(scene: Scene, absent: list[int], size: int) -> list[int]:
    """Those of the absent ranks that may well be running, so that their absence here says nothing."""
    here, local = {seen.rank for seen in scene.snapshots}, scene.local_size
    if scene.refused:
        return absent
    if not local:
        return (
            absent if _talks_to_other_hosts(scene.snapshots) else [r for r in absent if r in scene.left_out]
        )
    if local < size and (len(here) >= local or min(here) // local != max(here) // local):
        return absent
    block = min(here) // local if local < size else None
    # With one rank in sight, the launcher may have dealt the ranks out in turn and not in blocks.
    doubtful = block is not None and len(here) < 2
    return [r for r in absent if doubtful or r in scene.left_out or block not in (None, r // local)]


def _stand_ins(scene: Scene, lost: list[int], size: int) -> list[Snapshot]:
    first = scene.snapshots[0]
    if scene.zombies and len(lost) == 1:
        pid, end = next(iter(scene.zombies.items()))
        return [Snapshot(lost[0], first.host, pid, liveness="dead", exit=end, ending_sec=_LONG_AGO_SEC)]
    return [Snapshot(rank, liveness="unseen", period=first.period, silent_sec=first.period) for rank in lost]


def _reworded(found: Finding, scene: Scene, unseen: list[int]) -> Finding:
    """The diagnosis speaks of arming and of witnesses, and takes the whole roster to be in sight."""
    ranks, host = found.culprits, scene.snapshots[0].host
    sleeps = any(
        seen.rank in ranks and seen.threads and seen.threads[0].blocked == "sleep" for seen in scene.snapshots
    )
    if found.cause == "straggler" and unseen and not found.waiting and not sleeps:
        # It may wait for a rank that is out of sight, in a way that is not in the table.
        found.cause, found.culprits, found.waiting = "unknown", [], ranks
    if found.cause == "never_started":
        found.summary = f"{says(ranks, 'has', 'have')} no process: never started, or gone already"
        found.evidence = [f"no Python process under the given pids on {host} is {rank_list(ranks)}"]
        found.next_step = "read the launcher's output; if it runs on another host, attach there too"
        if _group_has_formed(scene.snapshots):
            found.evidence.append("the others are past forming their group, so it has run at some time")
    elif found.cause == "unknown" and unseen:
        found.summary += f"; {says(unseen, 'was', 'were')} not looked at"
        found.evidence = [f"no rank that was looked at on {host} holds the others up"]
        found.next_step = f"run `initwatch attach` on the launcher of {rank_list(unseen)}, on each host"
    elif found.cause == "failed":
        found.evidence = ["Python has shut down in it, as after an exception, but its process lingers"]
        found.next_step = "read this rank's own output for its traceback, then end the job"
    elif found.cause == "died":
        found.evidence = [line.replace(", while it was armed", "") for line in found.evidence]
    return found


def conclude(scene: Scene) -> Report:
    size = _size(scene.snapshots)
    present = [
        structs.replace(seen, stage="failed", ending_sec=_LONG_AGO_SEC)
        if seen.pid in scene.finalized
        else seen
        for seen in scene.snapshots
    ]
    for at, seen in enumerate(present):
        if seen.exit is not None and not seen.exit.signal and not seen.exit.status:
            present[at] = structs.replace(seen, stage="ready", ending_sec=None)  # It ended, as jobs do.
    absent = sorted(set(range(size)).difference(seen.rank for seen in present))
    unseen = _out_of_sight(scene, absent, size) if absent else []
    judged = present + _stand_ins(scene, sorted(set(absent).difference(unseen)), size)
    judged.sort(key=lambda seen: seen.rank)
    ended = all(seen.stage == "ready" for seen in present)
    findings = [] if ended else [_reworded(each, scene, unseen) for each in diagnose(judged, size)]
    roster = {rank: Snapshot(rank, liveness="unseen") for rank in unseen}
    roster.update({seen.rank: seen for seen in reversed(judged) if seen.rank < size})
    watched = max(seen.looked_sec for seen in present)
    notes = [f"watched from outside for {seconds(watched)}; a longer pause in the work looks like a stall"]
    if ended:
        notes = ["every rank exited while it was watched"]
    if scene.guessed:
        notes.append(f"{says(scene.guessed, 'is', 'are')} numbered in the order of starting; go by the pids")
    if scene.refused:
        pids = " ".join(map(str, scene.refused[:16]))
        notes.append(f"permission was denied for pid {pids}: run this as root, with ptrace permission")
    elif beside := [str(scene.left_out[rank]) for rank in unseen if rank in scene.left_out]:
        notes.append(
            f"more ranks of this job run here: add pid {' '.join(beside[:16])}, or name the launcher"
        )
    elif unseen:
        notes.append(f"{says(unseen, 'runs', 'run')} on other hosts, and cannot be seen from here")
    state = "ready" if ended else state_of(findings)
    return Report(state, scene.age + watched, size, findings, [roster[rank] for rank in range(size)], notes)
