"""Ranks that wait only for each other: a divergence, a deadlock, or a collective that never ends."""

from __future__ import annotations

from .._base.formatting import rank_list, seconds
from .._model.report import Finding
from .graph import VAGUE, Graph, Node, Side
from .rendezvous import unanswered
from .standing import Standing
from .wording import by_wait, differences, finding, hosts_of, numbers, says, wait_of


def inside(graph: Graph, knot: set[Node]) -> list[Standing]:
    ranks = {node for node in knot if isinstance(node, int)}
    if not ranks:
        ranks = {rank for node in knot if isinstance(node, Side) for rank in graph.sides[node]}
    return [graph.ranks[rank] for rank in sorted(ranks)]


def _is_matched_pair(graph: Graph, each: Standing) -> bool:
    if each.wait.kind != "message" or not isinstance(peer := graph.edges[each.seen.rank][0], int):
        return False
    other = graph.ranks[peer].wait
    sends = ["send" in wait.name.lower() for wait in (each.wait, other)]
    return other.kind == "message" and other.on == str(each.seen.rank) and sends[0] != sends[1]


def explain(graph: Graph, knot: set[Node]) -> Finding | None:
    """None where no cause can be named."""
    group = inside(graph, knot)
    sides = [node for node in knot if isinstance(node, Side)]
    all_receive = len(group) == len(graph.ranks) > 1 and all(
        each.wait.name.lower() == "recv" for each in group
    )
    if len(knot) == 1 and sides and not all_receive:
        forming = [each for each in group if each.wait.kind == "rendezvous"]
        return unanswered(forming) if forming else None
    if (VAGUE in sides and len(sides) > 1) or any(_is_matched_pair(graph, each) for each in group):
        return None
    if len(sides) > 1 and all(each.wait.kind in ("collective", "rendezvous") for each in group):
        if len({side.on for side in sides}) > 1 or len({side.name for side in sides}) < len(sides):
            if len({side.group for side in sides}) == 1:
                return None  # Communicators whose members are not known.
        elif len({side.group for side in sides}) == 1:
            behind = [each for each in group if each.wait.kind == "rendezvous"]
            return (unanswered(behind) if behind else None) or _diverged(graph, sides, group)
    ranks = numbers(group)
    return finding(
        "deadlock",
        ranks,
        f"{says(ranks, 'waits for itself', 'wait for each other')}",
        ["a cycle: " + "; ".join(by_wait(group, most=6))],
        "have the ranks take locks, send and enter collectives in one order; this will not clear by itself",
    )


def _diverged(graph: Graph, sides: list[Side], group: list[Standing]) -> Finding:
    parties = sorted((graph.sides[side] for side in sides), key=lambda ranks: (-len(ranks), ranks))
    tie = len(parties[0]) == len(parties[1])
    culprits = [] if tie else [rank for party in parties if len(party) < len(parties[0]) for rank in party]
    told = [f"{rank_list(party)} {wait_of(graph.ranks[party[0]])}" for party in parties[:6]]
    if tie:
        summary = f"the ranks are in different collectives: {told[0]}, but {told[1]}"
    else:
        odd, most = graph.ranks[culprits[0]], graph.ranks[parties[0][0]]
        summary = f"{says(culprits, 'is', 'are')} in {odd.wait.name} while the others are in {most.wait.name}"
    step = "find the branch that sent them different ways, such as a cache that only some ranks found warm"
    return finding(
        "diverged", culprits, summary, ["; ".join(told), *differences([e.seen for e in group])], step
    )


def unknown(graph: Graph, group: list[Standing], alone: bool) -> Finding:
    ranks, places = numbers(group), by_wait(group)
    idle = seconds(min(min(each.idle, each.seen.quiet_sec) for each in group))
    if alone:
        summary = f"{says(ranks, 'waits', 'wait')} {wait_of(group[0])} for other ranks"
        step = (
            "read the other ranks' reports: the one that is not here is the culprit. A Monitor compares them"
        )
        return finding("unknown", [], summary, ["one rank alone cannot see which rank is missing"], step)
    everyone = [each.seen for each in graph.ranks.values()]
    in_collective = all(each.seen.rank in graph.edges for each in group)
    ruled_out = "no rank is missing, stopped, or seen waiting for a lock, a file or a socket"
    if any(seen.missing for seen in everyone):
        ruled_out += ", as far as could be seen"
    evidence = [f"ruled out: {ruled_out}; no progress for {idle}"]
    evidence += differences(everyone) or [
        f"the group's settings and library versions agree ({hosts_of(everyone)})"
    ] * any(seen.settings for seen in everyone)
    if in_collective:
        step = "suspect the fabric or the driver: compare the hosts, and run again with NCCL_DEBUG=INFO"
    else:
        step = "read the stacks below: initwatch does not know what these lines wait for"
    summary = f"no culprit can be named: {places[0]}" + (" and others elsewhere" if len(places) > 1 else "")
    return finding("unknown", [], summary, evidence, step)
