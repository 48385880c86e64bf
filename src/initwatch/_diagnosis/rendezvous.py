"""Why a group cannot form: its ranks disagree on a setting, or cannot reach its store."""

from __future__ import annotations

import re
from collections import Counter

from .._model.claims import PEER_KINDS
from . import vote
from .model import Diagnosis, Group, JobState, Mismatch, ProcessState, ranks_of

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def address_of(state: ProcessState) -> tuple[str, str]:
    """The host and port where it looks for the group's store: what it passed to torch, or else its variables."""
    facts, settings = state.thread.facts, state.snapshot.settings
    method = facts.get("init_method", "env://")
    if "port" in facts:
        host, port = facts.get("hostname", ""), facts["port"]
    elif match := re.match(r"tcp://\[?(.*?)\]?:(\d+)", method):
        host, port = match[1], match[2]
    elif method.startswith("env:") and state.wait.call != "TCPStore":
        host, port = settings.get("MASTER_ADDR", ""), settings.get("MASTER_PORT", "")
    else:
        host, port = method.partition("?")[0] if "init_method" in facts else "", ""
    return "localhost" if host in _LOOPBACK else host, port


def _world_size(state: ProcessState) -> int | None:
    given = state.thread.facts.get("world_size", "") if state.wait.kind == "rendezvous" else ""
    return int(given) if given.isdecimal() else state.snapshot.world_size


def is_connected(state: ProcessState) -> bool:
    return any(peer.endswith(f":{address_of(state)[1]}") for peer in state.snapshot.peers)


def _odd_ones(found: Mismatch, right: object) -> Mismatch | None:
    """Names those who differ from `right`, or else from most. On a tie the lowest rank's value stands."""
    found.right = str(right or vote.commonest(found.values.values())[0])
    found.culprits = [rank for rank, value in found.values.items() if value != found.right]
    return found if found.culprits else None


def _wrong_ranks(job: JobState, forming: Group) -> Mismatch | None:
    if twice := [snapshot.rank for snapshot in job.surplus if snapshot.rank in job.ranks]:
        return Mismatch("rank twice", twice)
    if job.surplus:
        return Mismatch("rank outside", [snapshot.rank for snapshot in job.surplus])
    given = {state.rank: state.thread.facts.get("rank", "") for state in forming}
    counts = Counter(claim for claim in given.values() if claim.isdecimal())
    odd = [rank for rank, claim in given.items() if counts[claim] > 1 and claim != str(rank)]
    return Mismatch("rank argument", odd, given) if odd else None


def _wrong_address(forming: Group) -> Mismatch | None:
    def agreed(part: int) -> str | None:
        """The host or port at which two ranks have really met, which is right even if most say otherwise."""
        value, count = vote.commonest(address_of(state)[part] for state in forming if is_connected(state))
        return value if count > 1 else None

    ports = {state.rank: port for state in forming if (port := address_of(state)[1])}
    if (found := _odd_ones(Mismatch("master port", [], ports), agreed(1))) or all(map(is_connected, forming)):
        return found
    # Two names may mean one host, so only a rank that has not got through is in doubt.
    right = agreed(0)
    hosts = {state.rank: host for state in forming if (host := address_of(state)[0])}
    hosts.update({state.rank: right for state in forming if right and is_connected(state)})
    return _odd_ones(Mismatch("master address", [], hosts), right)


def mismatch(job: JobState) -> Diagnosis | None:
    ranks = job.ranks.values()
    forming = [state for state in ranks if state.wait.kind == "rendezvous"]
    absent = [state for state in ranks if state.liveness == "unseen" and state.is_stuck]
    is_held_up = any(state.is_stuck for state in forming)
    if job.surplus:
        is_held_up |= bool(absent) or any(state.is_stuck and state.wait.kind in PEER_KINDS for state in ranks)
    if job.alone or not (is_held_up or absent):
        return None
    found = _wrong_ranks(job, forming) if is_held_up else None
    sizes = {state.rank: str(size) for state in ranks if (size := _world_size(state))}
    if is_held_up or len(set(sizes.values())) > 1:
        found = found or _odd_ones(Mismatch("world size", [], sizes), job.world_size)
    found = found or (_wrong_address(forming) if is_held_up else None)
    if found is None:
        return None
    subjects = [job.ranks[rank] for rank in found.culprits if rank in job.ranks]
    # A process that claims the wrong rank leaves a gap in the roster, which is then no fault of its own.
    subjects += absent if job.surplus else []
    # Which port or address is right goes by a vote, which the ranks out of sight could overturn.
    is_a_vote = found.setting in ("master port", "master address")
    odd, unseen = len(found.culprits), len(job.unobserved)
    is_in_doubt = is_a_vote and unseen and not vote.outvotes(len(found.values) - odd, odd, unseen)
    return Diagnosis("mismatch", subjects, [] if is_in_doubt else sorted({*found.culprits}), mismatch=found)


def no_store(job: JobState, group: Group) -> Diagnosis | None:
    """For ranks that agree and lack nobody in sight: those that cannot reach the store."""
    forming = [state for state in group if state.wait.kind == "rendezvous"]
    cut_off = [state for state in forming if not is_connected(state)]
    sockets_seen = all(state.thread.tid and not state.snapshot.missing for state in forming)
    if not (cut_off and sockets_seen and address_of(forming[0])[1]):
        return None
    # A rank that was not observed may be the one that has yet to open the store.
    is_certain = not job.unobserved or len(cut_off) < len(forming)
    return Diagnosis("no_store", forming, ranks_of(cut_off) if is_certain else [])
