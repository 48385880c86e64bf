"""Words for what NCCL's RAS has said, or for why it was not asked."""

from ..._model.report import Report
from ..model import JobState
from ..ras import CURRENT_SEC, Decision, Obstacle

_NOT_ASKED = "missing: NCCL's RAS was not asked, since that could crash the job: "
_OBSTACLES: dict[Obstacle, str] = {
    "other_ranks": "NCCL may link these ranks with processes outside this world",
    "too_large": "not all threads of so large a world are seen",
    "absent": "{} is not seen to be running, or is exiting",
    "moving": "{} is not seen to be stuck",
    "changing": "{} appears to be making or ending a communicator or a group",
    "non_blocking": "{} may be making a communicator on a native thread",
    "unread": "a thread of {} is not seen to be outside NCCL's initialization",
    "no_ras": "{} is not seen to run RAS",
    "old_sample": f"{{}} has not been looked at in the last {CURRENT_SEC:.0f} s",
}


def quotation(job: JobState) -> list[str]:
    answer = next((state.snapshot.ras for state in job.ranks.values() if state.snapshot.ras), ())
    return [f"NCCL's RAS says: {' | '.join(answer)}"] if answer else []


def note_if_withheld(report: Report, decision: Decision | None) -> None:
    if decision is None or decision.obstacle is None:
        return
    who = f"rank {decision.rank}" if decision.rank >= 0 else "another process"
    finding = next(finding for finding in report.findings if finding.cause == "unknown")
    # The monitor may carry a finding over from an earlier report, with that report's line.
    kept = [line for line in finding.evidence if not line.startswith(_NOT_ASKED)]
    finding.evidence = [*kept, _NOT_ASKED + _OBSTACLES[decision.obstacle].format(who)]
