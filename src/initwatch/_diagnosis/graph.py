"""Who waits for whom.

A node is a rank, or a `Side`: the ranks that stand in one collective. Ranks point to their side, and
a side to the members that are missing from it, which keeps the graph linear in the number of ranks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from .._waits.resolve import LOCK_KINDS, PEER_KINDS, UNKNOWN_GROUP
from .standing import Standing


class Side(NamedTuple):
    name: str
    group: str = ""
    on: str = ""


# Ranks that wait for others in a way that does not say for which, or in what.
VAGUE = Side("", UNKNOWN_GROUP)
Node = int | Side


def members(group: str, everyone: Collection[int]) -> list[int]:
    try:
        runs = [(int(run.partition("-")[0]), int(run.rpartition("-")[2])) for run in group.split(",")]
    except ValueError:
        return list(everyone)
    named = sum(max(last - first + 1, 0) for first, last in runs)
    if named <= len(everyone):  # There may be many small groups.
        return sorted({rank for first, last in runs for rank in range(first, last + 1) if rank in everyone})
    return [rank for rank in everyone if any(first <= rank <= last for first, last in runs)]


def _reached(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    reached = set(nodes)
    pending = list(reached)
    while pending:
        for neighbour in neighbours(pending.pop()):
            if neighbour not in reached:
                reached.add(neighbour)
                pending.append(neighbour)
    return reached


class Graph:
    def __init__(self, ranks: dict[int, Standing], roots: set[int]) -> None:
        """`roots` are ranks known to be at fault whatever they wait in."""
        self.ranks = ranks
        self.edges: dict[Node, Sequence[Node]] = {}
        self.sides: dict[Side, list[int]] = defaultdict(list)
        self._to_side: dict[Side, tuple[Node]] = {}  # Shared by all the ranks of a side.
        self._by_endpoint: dict[tuple[str, str], int] | None = None
        self._callers: dict[Node, list[Node]] | None = None
        for rank, each in ranks.items():
            if rank not in roots and each.wait.kind and each.seen.liveness != "stopped":
                if targets := self._targets(rank, each):
                    self.edges[rank] = tuple(targets)
        self._vague = set(self.sides.get(VAGUE, ()))
        for side, present in self.sides.items():
            self.edges[side] = self._missing(side, present)

    def _targets(self, rank: int, each: Standing) -> Sequence[Node]:
        wait = each.wait
        if wait.kind == "message" and wait.on.isdecimal() and int(wait.on) in self.ranks:
            return [int(wait.on)]
        if wait.kind in PEER_KINDS:
            side = VAGUE
            if wait.kind == "rendezvous":
                side = Side("init_process_group")
            elif wait.kind == "collective" and wait.group != UNKNOWN_GROUP:
                side = Side(wait.name.lower(), wait.group, wait.on)
            self.sides[side].append(rank)
            return self._to_side.setdefault(side, (side,))
        if each.done:
            return []
        if wait.kind in LOCK_KINDS:
            return [holder for holder in self.holders(each) if holder != rank]
        if wait.kind in ("socket", "connect"):
            peer = self._owner(each.seen.host, wait.on)
            return [] if peer in (None, rank) else [peer]
        return []

    def holders(self, waiter: Standing) -> list[int]:
        """The ranks that hold the lock that this one waits for."""
        lock = waiter.lock
        if lock is None:
            return []
        processes = [(waiter.seen.host, holder.pid) for holder in lock.holders]
        found = [self._by_process.get(each) for each in processes or [(lock.claimed_host, lock.claimed_pid)]]
        if (
            found == [None]
            and lock.holders
            and any(each.age < waiter.patience for each in lock.holders[0].progress)
        ):
            found = [self._by_child.get(processes[0])]  # A rank's build script may take the lock for it.
        return [rank for rank in found if rank is not None]

    @cached_property
    def _by_process(self) -> dict[tuple[str, int], int]:
        return {(each.seen.host, each.seen.pid): rank for rank, each in self.ranks.items() if each.seen.pid}

    @cached_property
    def _by_child(self) -> dict[tuple[str, int], int]:
        ranks = self.ranks.items()
        return {(each.seen.host, child.pid): rank for rank, each in ranks for child in each.seen.children}

    def _owner(self, host: str, endpoint: str) -> int | None:
        def key(host: str, endpoint: str) -> tuple[str, str]:
            return host if endpoint.startswith(("127.", "[::1]", "*")) else "", endpoint

        if self._by_endpoint is None:
            self._by_endpoint = {
                key(each.seen.host, end): rank
                for rank, each in self.ranks.items()
                for end in each.seen.endpoints
            }
        return self._by_endpoint.get(key(host, endpoint))

    def _missing(self, side: Side, present: list[int]) -> list[Node]:
        here, vague = set(present), self._vague
        absent = [rank for rank in members(side.group, self.ranks) if rank not in here and rank not in vague]
        if side == VAGUE:
            absent = [
                rank
                for rank in absent
                if self.ranks[rank].wait.kind not in PEER_KINDS or rank not in self.edges
            ]
        # A rank that has said ready is suspected only when nobody else is left.
        unready: list[Node] = [rank for rank in absent if not self.ranks[rank].done]
        return unready or [*absent]

    def callers(self, node: Node) -> list[Node]:
        if self._callers is None:
            self._callers = defaultdict(list)
            for caller, targets in self.edges.items():
                for target in targets:
                    self._callers[target].append(caller)
        return self._callers.get(node, [])

    def waiting_for(self, nodes: Iterable[Node]) -> set[int]:
        """All ranks whose chain of waits leads to one of these, and these."""
        return {node for node in _reached(nodes, self.callers) if isinstance(node, int)}

    def holding_up_startup(self) -> set[Node]:
        """The ranks that are not ready, and all that they wait for."""
        unready = (rank for rank, each in self.ranks.items() if not each.done)
        return _reached(unready, lambda node: self.edges.get(node, ()))

    def knots(self) -> Iterator[set[Node]]:
        """Sets of waiters that wait for nobody outside the set: cycles, and collectives that lack nobody."""
        ends = (target for targets in self.edges.values() for target in targets if target not in self.edges)
        escaping = _reached(ends, self.callers)
        for component in self._components([node for node in self.edges if node not in escaping]):
            if all(target in component for node in component for target in self.edges[node]):
                yield component

    def _components(self, nodes: list[Node]) -> Iterator[set[Node]]:
        """Kosaraju's strongly connected components, without recursion."""
        unvisited, finished = set(nodes), []
        for start in nodes:
            if start in unvisited:
                unvisited.remove(start)
                path = [(start, iter(self.edges[start]))]
                while path:
                    following = next((each for each in path[-1][1] if each in unvisited), None)
                    if following is None:
                        finished.append(path.pop()[0])
                    else:
                        unvisited.remove(following)
                        path.append((following, iter(self.edges[following])))
        unassigned = set(nodes)
        for start in reversed(finished):
            if start in unassigned:
                unassigned.remove(start)
                component, pending = {start}, [start]
                while pending:
                    callers = [each for each in self.callers(pending.pop()) if each in unassigned]
                    unassigned.difference_update(callers)
                    component.update(callers)
                    pending += callers
                yield component
