"""Why a group cannot form."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from .._base.formatting import rank_list
from .._model.evidence import Snapshot
from .._model.report import Finding
from .._waits.resolve import PEER_KINDS
from .standing import Standing
from .wording import differences, finding, numbers, says

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def _address(each: Standing) -> tuple[str, str]:
    """Where it looks for the group's store: what it passed to torch, or else its variables."""
    facts, settings = each.thread.facts, each.seen.settings
    method = facts.get("init_method", "env://")
    if "port" in facts:
        host, port = facts.get("hostname", ""), facts["port"]
    elif match := re.match(r"tcp://\[?(.*?)\]?:(\d+)", method):
        host, port = match[1], match[2]
    elif method.startswith("env:") and each.wait.name != "TCPStore":
        host, port = settings.get("MASTER_ADDR", ""), settings.get("MASTER_PORT", "")
    else:
        host, port = method.partition("?")[0] if "init_method" in facts else "", ""
    return "localhost" if host in _LOOPBACK else host, port


def _size(each: Standing) -> int | None:
    given = each.thread.facts.get("world_size", "") if each.wait.kind == "rendezvous" else ""
    return int(given) if given.isdecimal() else each.seen.world_size


def _is_connected(each: Standing) -> bool:
    return any(peer.endswith(f":{_address(each)[1]}") for peer in each.seen.peers)


def _odd_ones(what: str, values: dict[int, str], right: str | None = None) -> Finding | None:
    """Those who differ from `right`, or else from most; on a tie the lowest rank's value stands."""
    parties: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(values):
        parties[values[rank]].append(rank)
    if right is None and parties:
        right = max(parties, key=lambda value: len(parties[value]))
    odd = [rank for value, ranks in parties.items() if value != right for rank in ranks]
    if not odd:
        return None
    told = "; ".join(f"{value} on {rank_list(ranks)}" for value, ranks in list(parties.items())[:5])
    summary = f"{says(odd, 'has', 'have')} {what} {values[odd[0]]}, not {right}, so the group cannot form"
    return finding(
        "rendezvous", odd, summary, [f"{what} is {told}"], f"give every rank the same {what}, and restart"
    )


def _claims(forming: list[Standing], extra: Sequence[Snapshot], ranks: dict[int, Standing]) -> Finding | None:
    unseen = [rank for rank, each in ranks.items() if each.seen.liveness == "unseen"]
    nobody = f"nobody claims {rank_list(unseen)}" if unseen else ""
    step = "give each process a rank of its own, from 0 to the world size less one, and restart"
    if twins := [seen for seen in extra if seen.rank in ranks]:
        first, second = ranks[twins[0].rank].seen, twins[0]
        both = f"pid {first.pid} on {first.host} and pid {second.pid} on {second.host} both claim rank {first.rank}"
        culprits = [seen.rank for seen in twins]
        return finding(
            "rendezvous", culprits, f"{says(culprits, 'is', 'are')} claimed twice", [both, nobody], step
        )
    if extra:
        culprits = [seen.rank for seen in extra]
        summary = f"{says(culprits, 'is', 'are')} outside the world of {len(ranks)} ranks"
        return finding(
            "rendezvous", culprits, summary, [f"pid {extra[0].pid} claims rank {culprits[0]}", nobody], step
        )
    given = {each.seen.rank: each.thread.facts.get("rank", "") for each in forming}
    counts = Counter(claim for claim in given.values() if claim.isdecimal())
    if odd := [rank for rank, claim in given.items() if counts[claim] > 1 and claim != str(rank)]:
        claim = given[odd[0]]
        twice = f"{rank_list(rank for rank in given if given[rank] == claim)} all pass rank={claim} to torch"
        return finding(
            "rendezvous", odd, f"{says(odd, 'joins', 'join')} as rank {claim}, which is taken", [twice], step
        )
    return None


def disagreement(
    ranks: dict[int, Standing], extra: Sequence[Snapshot], world_size: int | None
) -> Finding | None:
    """`extra`: processes that claim a rank a second time, or one outside the roster."""
    forming = [each for each in ranks.values() if each.wait.kind == "rendezvous"]
    held_up = any(each.stuck for each in forming)
    if extra and not held_up:
        held_up = any(
            each.stuck and (each.wait.kind in PEER_KINDS or each.seen.liveness == "unseen")
            for each in ranks.values()
        )
    absent = [each for each in ranks.values() if each.seen.liveness == "unseen" and each.stuck]
    if not held_up and not absent:
        return None
    found = _claims(forming, extra, ranks) if held_up else None
    sizes = {rank: str(size) for rank, each in ranks.items() if (size := _size(each))}
    if held_up or len(set(sizes.values())) > 1:
        found = found or _odd_ones("world size", sizes, None if world_size is None else str(world_size))
    if held_up:
        ports = {each.seen.rank: port for each in forming if (port := _address(each)[1])}
        found = found or _odd_ones("master port", ports, _agreed(forming, 1))
        # Two names may mean one host. Only a rank that has not got through is in doubt.
        hosts = {each.seen.rank: host for each in forming if (host := _address(each)[0])}
        right = _agreed(forming, 0)
        hosts.update({each.seen.rank: right for each in forming if right and _is_connected(each)})
        if not all(_is_connected(each) for each in forming):
            found = found or _odd_ones("master address", hosts, right)
    if found is not None:
        found.evidence += differences([each.seen for each in ranks.values()])
    return found


def _agreed(forming: list[Standing], part: int) -> str | None:
    """The host or port at which two ranks have really met, which is right even if most say otherwise."""
    met = Counter(_address(each)[part] for each in forming if _is_connected(each))
    return next((value for value, count in met.most_common(1) if count > 1), None)


def unanswered(forming: list[Standing]) -> Finding | None:
    """For ranks that agree, and lack nobody: those that cannot reach the store."""
    host, port = _address(forming[0])
    blind = any(each.seen.missing or not each.thread.tid for each in forming)
    cut_off = [each for each in forming if not _is_connected(each)]
    if not port or blind or not cut_off:
        return None
    listener = next((each.seen for each in forming if f"*:{port}" in each.seen.endpoints), None)
    ranks = numbers(cut_off)
    if listener is None and len(cut_off) == len(forming):
        summary = (
            f"{says(ranks, 'finds', 'find')} nobody listening at {host}:{port}, so the group cannot form"
        )
        step = "start rank 0 or the launcher's store there, or correct MASTER_ADDR and MASTER_PORT"
    else:
        summary = f"{says(ranks, 'has', 'have')} no connection to the store at {host}:{port}"
        step = f"check that {host} names the host of rank 0 from everywhere, and that port {port} is open"
    evidence = [f"no connection to port {port} is established from {rank_list(ranks)}"]
    if listener is not None:
        evidence.append(f"rank {listener.rank} listens on port {port} on {listener.host}")
    return finding(
        "rendezvous", ranks, summary, evidence + differences([each.seen for each in forming]), step
    )
