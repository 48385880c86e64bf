"""Ranks that are in one long native call on the CPU, in a library that is not known: do they work, or wait?"""

from __future__ import annotations

from .._model.claims import FILE_KINDS, PEER_KINDS, THREAD_KINDS, Basis, Wait
from .model import JobState, ProcessState

_OF_ITS_OWN = FILE_KINDS | {"sleep", "mutex", "thread_lock", "openmp", "loader"}


def _waits_for_no_rank(state: ProcessState, is_outnumbered: bool) -> bool:
    if state.liveness in ("stopped", "unseen", "dead") or state.wait.kind in _OF_ITS_OWN:
        return True
    return is_outnumbered and state.wait.kind in THREAD_KINDS


def _only_spins(state: ProcessState) -> bool:
    """A thread also spins while it waits for its process's own native threads, and then those work."""
    return state.wait.kind == "spin" and state.progress is None


def presume_spinners_wait(job: JobState) -> None:
    """Decides which of the ranks that are in one long call on the CPU wait there for other ranks.

    Where samples show a spin, it is such a wait unless most ranks wait for the spinners. Where they do not, it may
    be work. It is then taken for a wait only if some other rank is stuck, and plainly not for the result.
    """
    ranks = job.ranks.values()
    spinners = [state for state in ranks if _only_spins(state) or state.is_in_one_busy_call]
    if not spinners or len(ranks) < 2:
        return
    are_most, are_half = 2 * len(spinners) > len(ranks), 2 * len(spinners) >= len(ranks)
    nobody_waits = not any(state.wait.kind in PEER_KINDS for state in ranks)
    one_is_stuck = any(state.is_stuck and _waits_for_no_rank(state, are_most) for state in ranks)
    for state in spinners:
        if _only_spins(state):
            waits = are_most or nobody_waits
        else:  # Samples that show no spin make work the likelier.
            waits = one_is_stuck and (are_most if state.thread.native else are_half)
        if waits:
            state.wait, state.progress = Wait("peer_spin", Basis.SOURCE, where=state.wait.where), None
            state.idle = min(state.snapshot.looked_sec, state.snapshot.quiet_sec, state.returned_sec)
            state.completed_sec = state.returned_sec
