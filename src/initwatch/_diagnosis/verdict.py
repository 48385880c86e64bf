"""Follows who waits for whom to its ends, and gives one finding for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from .._base.formatting import rank_list
from .._model.evidence import Snapshot
from .._model.report import CAUSES, Finding, State
from .._waits.resolve import LOCK_KINDS, PEER_KINDS
from . import endings, knots, locks, rendezvous
from .causes import EXPLAIN, own_cause
from .graph import Graph, Node
from .standing import Standing, standing
from .wording import by_wait, finding, numbers

_GRAVITY = {cause: order for order, cause in enumerate(CAUSES)}
_MOST_OF_A_KIND = 12  # Findings of one cause. The rest share the last.
_ADVANCING = ("slow", "busy", "arriving", "lock_moving", "unmeasured")
Roots = dict[tuple[str, object], list[Standing]]


def state_of(findings: Sequence[Finding]) -> State:
    return CAUSES[findings[0].cause] if findings else "progressing"


def diagnose(
    snapshots: Sequence[Snapshot],
    world_size: int | None,
    *,
    alone: bool = False,
    impatience: float | None = None,
) -> list[Finding]:
    """The root causes, the gravest first.

    `alone`: only one rank of the job can be seen. `impatience`: take this many idle seconds for a
    stall, and mark what follows as provisional.
    """
    ranks: dict[int, Standing] = {}
    extra = []
    for seen in snapshots:
        if seen.rank in ranks or (world_size is not None and seen.rank >= world_size):
            extra.append(seen)
        else:
            ranks[seen.rank] = standing(seen, impatience)
    if findings := endings.endings([each.seen for each in ranks.values()]):
        return _with_survivors(findings, ranks)
    unwatched = _unwatched(ranks)
    for rank in unwatched:
        del ranks[rank]
    findings = _Inquiry(ranks, extra, world_size, alone or bool(unwatched)).findings()
    for each in findings:
        if unwatched:
            advice = "give `initwatch run` --listen on one host and --connect on the others"
            each.evidence.append(f"{rank_list(unwatched)} joined the group but cannot be seen: {advice}")
        each.provisional = impatience is not None
    return findings


def _unwatched(ranks: dict[int, Standing]) -> list[int]:
    """Ranks never heard from that must have started, since a hook has seen the whole group form."""
    unseen = [rank for rank, each in ranks.items() if each.seen.liveness == "unseen"]
    formed = unseen and any(
        each.seen.automatic
        and ("MPI_Init" in each.seen.passed or (rank == 0 and "init_process_group" in each.seen.passed))
        for rank, each in ranks.items()
    )
    return unseen if formed else []


def _with_survivors(findings: list[Finding], ranks: dict[int, Standing]) -> list[Finding]:
    living = {rank: each for rank, each in ranks.items() if each.seen.ending_sec is None}
    waiting = [living[node] for node in Graph(living, set()).edges if isinstance(node, int)]
    findings[0].waiting, findings[0].waiting_in = numbers(waiting), by_wait(waiting)
    # This rank may have timed out waiting for another, so also look for stalls among the survivors.
    if any(endings.points_at_another_rank(ranks[rank].seen) for rank in findings[0].culprits[:1]):
        stalls = _Inquiry(living, [], None, False).findings()
        findings += [each for each in stalls if each.culprits and CAUSES[each.cause] == "stalled"]
    return findings


class _Inquiry:
    def __init__(
        self, ranks: dict[int, Standing], extra: list[Snapshot], world_size: int | None, alone: bool
    ) -> None:
        self._ranks, self._alone = ranks, alone
        self._discord = None if alone else rendezvous.disagreement(ranks, extra, world_size)
        # A wrong rank or size leaves a gap in the roster, which is then no fault of its own.
        self._gap_explained = bool(extra) and self._discord is not None
        self._at_fault = set(self._discord.culprits) if self._discord else set()
        self._graph = Graph(ranks, self._at_fault)
        self._relevant = self._graph.holding_up_startup()

    def findings(self) -> list[Finding]:
        graph, roots = self._graph, self._roots()
        found: list[tuple[Finding, Iterable[Node]]] = []
        if self._discord is not None:
            gaps = numbers(roots.pop(("never_started", None), [])) if self._gap_explained else []
            found.append((self._discord, [*self._discord.culprits, *gaps]))
        advancing: list[Standing] = []
        puzzled: list[Standing] = []
        puzzles: list[Node] = []
        for knot in graph.knots():
            group = knots.inside(graph, knot)
            if knot.isdisjoint(self._relevant):
                continue
            if not all(each.stuck for each in group):
                advancing += group
            elif (explained := knots.explain(graph, knot)) is not None:
                found.append((explained, knot))
            else:
                puzzled += group
                puzzles += knot
        if puzzles:
            found.append((knots.unknown(graph, puzzled, self._alone), puzzles))
        found += self._held_by_ranks(roots)
        presumed = self._presumed_waiters(roots, bool(found))
        is_stalled = bool(found) or any(key not in _ADVANCING for key, _ in roots)
        for (key, _), group in _bounded(roots).items():
            if (
                is_stalled and key in _ADVANCING
            ):  # Then a rank at work is a cause only if somebody waits for it.
                group = [each for each in group if graph.callers(each.seen.rank)]
            if group:
                found.append((EXPLAIN[key](group), numbers(group)))
        if not found and presumed:
            found.append((knots.unknown(graph, presumed, self._alone), []))
        if not found and advancing:
            summary = "the ranks are passing through collectives, or have only just entered one"
            found.append(
                (finding("slow", [], summary, ["; ".join(by_wait(advancing))], "wait"), numbers(advancing))
            )
        found.sort(key=lambda pair: (_GRAVITY[pair[0].cause], pair[0].culprits[:1]))
        return [
            self._completed(each, nodes, presumed if not at else [])
            for at, (each, nodes) in enumerate(_folded(found))
        ]

    def _roots(self) -> Roots:
        graph = self._graph
        # When a collective of all ranks has just completed, every rank has just taken part in one.
        in_step = any(
            progress.kind == "collective" and progress.age < each.patience
            for each in self._ranks.values()
            for progress in each.seen.progress
        )
        roots: Roots = defaultdict(list)
        for rank, each in self._ranks.items():
            if rank in graph.edges or rank in self._at_fault or rank not in self._relevant:
                continue
            key = own_cause(each)
            roots[("slow", None) if in_step and key[0] in ("straggler", "skipped") else key].append(each)
        return roots

    def _held_by_ranks(self, roots: Roots) -> list[tuple[Finding, Iterable[Node]]]:
        """A lock that others wait for is the most specific thing known of an otherwise plain straggler."""
        found: list[tuple[Finding, Iterable[Node]]] = []
        for key in [key for key in roots if key[0] in ("straggler", "skipped", "lock")]:
            kept = []
            for each in roots.pop(key):
                rank = each.seen.rank
                callers = (self._ranks[node] for node in self._graph.callers(rank) if isinstance(node, int))
                waiter = next((caller for caller in callers if caller.wait.kind in LOCK_KINDS), None)
                if key[0] == "lock":
                    waiter = each if rank in self._graph.holders(each) else None
                if waiter is None:
                    kept.append(each)
                else:
                    found.append((locks.held_by_rank(each, waiter), [rank]))
            if kept:
                roots[key] = kept
        return found

    def _presumed_waiters(self, roots: Roots, other_faults: bool) -> list[Standing]:
        """Takes out of `roots` the stuck ranks that may be waiting in some way that is not in the table.

        Where a rank is ready or in a known collective, the others are behind it. Otherwise a stuck rank
        is blamed only if it is seen to be behind, or sleeps while the rest wait for something.
        """
        keys = [key for key in roots if key[0] == "straggler"]
        vague = [each for key in keys for each in roots[key]]
        ahead = any(each.done for each in self._ranks.values())
        if not vague or len(self._ranks) == 1:
            return []
        sleepers = [each for each in vague if each.wait.kind == "sleep" and not each.thread.wakes]
        others = [key[0] for key in roots if key[0] != "straggler"]
        if self._graph.edges or ahead:
            # A multiprocessing lock, event or pipe may well lead to the rank at fault, if there is another.
            blamed = [each for each in vague if each.wait.kind != "process"]
            blamed = blamed if blamed or others or other_faults else vague
        elif other_faults or any(key not in _ADVANCING for key in others):
            blamed = []
        elif others:
            # Ranks that fell quiet at about one time are in step, though some have lapsed and some not yet.
            at_work = [
                each for key in roots if key[0] in ("slow", "busy", "unmeasured") for each in roots[key]
            ]
            latest = min((_since_progress(each) for each in at_work), default=float("inf"))
            blamed = [each for each in sleepers if each.idle - latest >= 0.75 * each.patience]
            # A rank that has set itself a shorter period than theirs has said that it should not take this long.
            longest = min((each.patience for each in at_work), default=0.0)
            blamed += [each for each in vague if 2 * each.patience < longest]
        else:
            blamed = _behind(vague) or (sleepers if len(sleepers) < len(vague) else [])
        blamed_ranks = set(numbers(blamed))
        for key in keys:
            if kept := [each for each in roots.pop(key) if each.seen.rank in blamed_ranks]:
                roots[key] = kept
        return [each for each in vague if each.seen.rank not in blamed_ranks]

    def _completed(self, found: Finding, nodes: Iterable[Node], presumed: list[Standing]) -> Finding:
        ranks = self._ranks
        waiting = self._graph.waiting_for(nodes).union(numbers(presumed)).difference(found.culprits)
        waiters = [
            ranks[rank] for rank in sorted(waiting) if rank in ranks and ranks[rank].seen.liveness != "unseen"
        ]
        culprits = [ranks[rank] for rank in found.culprits if rank in ranks]
        found.waiting, found.waiting_in = numbers(waiters), by_wait(waiters)
        found.idle_sec = min((min(each.idle, each.seen.quiet_sec) for each in culprits), default=0.0)
        found.in_collective = any(each.wait.kind in PEER_KINDS for each in (*culprits, *waiters))
        found.focus = {each.seen.rank: each.index for each in (*culprits, *waiters) if each.index}
        children = (each.thread.facts["child"] for each in culprits[:3] if "child" in each.thread.facts)
        found.evidence += [f"it is its child, {child}, that waits" for child in children]
        missing = dict.fromkeys(what for each in (culprits or waiters)[:16] for what in each.seen.missing)
        found.evidence += [f"missing: {what}" for what in list(missing)[:3]]
        return found


def _since_progress(each: Standing) -> float:
    ages = [each.seen.quiet_sec] * each.has_checkpoint + ([each.progress.age] if each.progress else [])
    return 0.0 if each.seen.paused else min(ages, default=float("inf"))


def _behind(vague: list[Standing]) -> list[Standing]:
    """Those in a phase that another rank has already finished, unless that makes all of them."""
    finished = {name for each in vague for name in each.seen.passed if name not in each.seen.phase}
    behind = [
        each
        for each in vague
        if any(name in finished and name not in each.seen.passed for name in each.seen.phase)
    ]
    return behind if len(behind) < len(vague) else []


def _folded(found: list[tuple[Finding, Iterable[Node]]]) -> Iterator[tuple[Finding, Iterable[Node]]]:
    """Of findings that are sorted by cause. Each costs a walk over all who wait for it."""
    for _, alike in groupby(found, key=lambda pair: pair[0].cause):
        pairs = list(alike)
        yield from pairs[: _MOST_OF_A_KIND - 1]
        if rest := pairs[_MOST_OF_A_KIND - 1 :]:
            last = rest[0][0]
            last.culprits = sorted({rank for each, _ in rest for rank in each.culprits})
            last.summary += f"; and {len(rest) - 1} more like it" * (len(rest) > 1)
            yield last, [node for _, nodes in rest for node in nodes]


def _bounded(roots: Roots) -> Roots:
    kept: Roots = defaultdict(list)
    counts: dict[str, int] = defaultdict(int)
    for key, group in roots.items():
        counts[key[0]] += 1
        kept[key if counts[key[0]] < _MOST_OF_A_KIND else (key[0], ...)] += group
    return kept
