"""Words for a culprit that is ahead of the ranks which wait for it. Its own line is then seldom the fault."""

from __future__ import annotations

from ..._model.claims import PEER_KINDS
from ..model import Diagnosis, ProcessState
from ..waits.places import is_installed, place, users_index
from .phrases import who

NEXT_STEP = (
    "it is ahead, not behind: find why it left out the call in which the others wait, as with fewer batches"
)
_CALLERS_READ = 2  # As in `Thread.is_in_loop`.


def _passed_line(culprit: ProcessState, waiter: ProcessState) -> str:
    """The waiter's line in a function that both are in, if the culprit is at a later one and is not a turn behind."""
    ours, theirs = culprit.thread.frames, waiter.thread.frames
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((at for at, (one, other) in pairs if (one.file, one.line) != (other.file, other.line)), None)
    if at is None or (ours[at].file, ours[at].function) != (theirs[at].file, theirs[at].function):
        return ""
    # A loop further out than was read, or a library's, may call the function again.
    outside_loops = (state.thread for state in (culprit, waiter) if not state.thread.is_in_loop)
    is_run_once = any(users_index(thread.frames) <= _CALLERS_READ for thread in outside_loops)
    # In a loop it may be a turn behind, but not in a collective that every rank must come to.
    is_for_all = (
        culprit.wait.kind == "collective" and culprit.thread.is_unconditional and at == users_index(ours)
    )
    is_later = ours[at].line > theirs[at].line and not is_installed(ours[at].file)
    return place(theirs[at]) if is_later and (is_run_once or is_for_all) else ""


def evidence(found: Diagnosis) -> str:
    """Empty unless the culprits are seen to be ahead."""
    waiters = [
        state for state in found.waiting[:16] if state.wait.kind in PEER_KINDS and not state.snapshot.role
    ]
    if not (found.culprits and waiters) or found.processes or found.cause not in ("straggler", "diverged"):
        return ""
    culprits = [state for state in found.subjects[:16] if state.rank in found.culprits]
    if found.reason in ("went_on", "skipped"):
        return f"{who(culprits, 'is', 'are')} ahead of the others"
    lines = {_passed_line(culprit, waiter) for culprit in culprits for waiter in waiters}
    if not lines or "" in lines:
        return ""
    return f"{who(culprits, 'is', 'are')} ahead: past {min(lines)}, where the others wait"
