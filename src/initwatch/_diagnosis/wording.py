"""Phrases that several kinds of finding share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import nlargest

from .._base.formatting import rank_list, seconds, size
from .._model.evidence import Progress, Snapshot
from .._model.report import Finding
from .._waits.resolve import users_index
from .standing import Standing

_MOST_DIFFERENCES = 6
_VERBS = {"read": "reading", "mapped": "mapping", "written": "writing", "received": "receiving from",
          "sent": "sending to", "memory": "filling"}  # fmt: skip


def finding(
    cause: str, culprits: Iterable[int], summary: str, evidence: Iterable[str], next_step: str
) -> Finding:
    return Finding(cause, sorted(set(culprits)), [], summary, [line for line in evidence if line], next_step)


def numbers(group: Iterable[Standing]) -> list[int]:
    return [each.seen.rank for each in group]


def says(ranks: Sequence[int], singular: str, plural: str) -> str:
    """`rank 2 waits`, `ranks 0-1 wait`."""
    return f"{rank_list(ranks)} {singular if len(set(ranks)) == 1 else plural}"


def line_of(each: Standing) -> str:
    """`load (engine.py:88): time.sleep(60)`"""
    frames = each.thread.frames
    if not frames:
        return "an unknown place"
    frame = frames[users_index(frames)]
    text = f"{frame.function} ({each.wait.where or frame.line})"
    if each.thread.name != "MainThread" and len(each.seen.threads) > 1:
        text += f' on thread "{each.thread.name}"'
    return f"{text}: {frame.code}" if frame.code else text


def wait_of(each: Standing) -> str:
    """`in barrier (engine.py:88)`"""
    wait = each.wait
    where = f" ({wait.where})" if wait.where else ""
    if wait.kind in ("file_lock", "marker_lock"):
        return f"for the lock {wait.on}{where}"
    if wait.kind == "message" and wait.on:
        return f"in {wait.name} {'to' if 'send' in wait.name.lower() else 'from'} rank {wait.on}{where}"
    if wait.kind == "collective" and wait.group not in ("", "?"):
        return f"in {wait.name} of group {wait.group[:40]}{where}"
    return f"in {wait.name}{where}" if wait.name else f"at {wait.where or 'an unknown place'}"


def by_wait(group: Iterable[Standing], most: int = 4) -> list[str]:
    """`ranks 0-1 in barrier (engine.py:88)`, the largest party first."""
    parties: dict[object, int] = {}  # By wait, its place in the next two.
    firsts: list[Standing] = []
    sizes: list[int] = []
    ranks, places = [], []  # Flat, since a list for each party would keep the garbage collector busy.
    for each in group:
        if (place := parties.setdefault(each.wait, len(firsts))) == len(firsts):
            firsts.append(each)
            sizes.append(0)
        sizes[place] += 1
        ranks.append(each.seen.rank)
        places.append(place)
    shown: dict[int, list[int]] = {
        place: [] for place in nlargest(most, range(len(sizes)), sizes.__getitem__)
    }
    rest: list[int] = []
    for rank, place in zip(ranks, places, strict=True):
        shown.get(place, rest).append(rank)
    lines = [f"{rank_list(party)} {wait_of(firsts[place])}" for place, party in shown.items()]
    return [*lines, f"{rank_list(rest)} elsewhere"] if rest else lines


def activity(progress: Progress) -> str:
    """`reading /models/a.safetensors at 12 MB/s`"""
    target, rate = progress.target, f"{size(progress.rate)}/s"
    if progress.kind == "cpu":
        return f"computing on {progress.rate:.0%} of a core"
    if progress.kind == "unmeasured":
        return f"perhaps at work ({target})"
    if progress.kind == "child":
        child = f"a busy child, {target}" if target else "busy child processes"
        return f"running {child}" + (f", on {progress.rate:.0%} of a core" if progress.rate else "")
    if progress.kind in ("moved", "collective"):
        return f"moving on, {'past a collective' if progress.kind == 'collective' else 'to a new line'} ({target})"
    verb = _VERBS.get(progress.kind, "moving")
    return f"{verb} {target or ('memory' if progress.kind == 'memory' else 'files')} at {rate}"


def lately(progress: Progress) -> str:
    return activity(progress) + (f", last seen {seconds(progress.age)} ago" if progress.age >= 0.5 else "")


def hosts_of(snapshots: Iterable[Snapshot]) -> str:
    hosts = list(dict.fromkeys(seen.host for seen in snapshots if seen.host))
    return ", ".join(hosts[:3]) + (f" and {len(hosts) - 3} more hosts" if len(hosts) > 3 else "")


def differences(snapshots: Sequence[Snapshot]) -> list[str]:
    """The group's settings and library versions, where they differ between ranks."""
    alike: dict[tuple[tuple[str, str], ...], list[Snapshot]] = defaultdict(list)
    for seen in snapshots:
        if seen.settings:
            alike[tuple(seen.settings.items())].append(seen)
    lines = []
    names = sorted({name for settings in alike for name, _ in settings})
    for name in names if len(alike) > 1 else ():
        values: dict[str, list[Snapshot]] = defaultdict(list)
        for group in alike.values():
            # A library that a rank has not imported yet is no difference.
            if name in group[0].settings or name.isupper():
                values[group[0].settings.get(name, "unset")] += group
        if len(values) > 1:
            parties = sorted(values.items(), key=lambda item: len(item[1]))[:4]
            told = (
                f"{value} on {rank_list(s.rank for s in group)} ({hosts_of(group)})"
                for value, group in parties
            )
            lines.append(f"{name} differs: {'; '.join(told)}")
    return lines[:_MOST_DIFFERENCES]
