"""Adds a rank's death to a report folder whose monitor was killed before it heard of that.

The witness loads this module, so it imports little. It edits report.json as plain JSON, which keeps any keys
that a newer monitor has written.
"""

from __future__ import annotations

import json
import os

from msgspec import structs

from ..._base import files
from ..._model.report import Report
from .layout import EVENTS, REPORT, json_line, verdict_event


def amend_folder(folder: str, report: Report) -> None:
    """`report` holds the dead rank's snapshot and its finding. This can hang, if the folder's mount does.

    A folder that already says `stalled` is left alone: the job was probably killed because it hung, and the
    stall is the answer. So is a folder that does not list this process, since it belongs to another run.
    """
    dead, path = report.snapshots[0], os.path.join(folder, REPORT)
    with open(path, "rb") as file:
        written = json.load(file)
    own = [entry for entry in written["ranks"] if (entry["rank"], entry["pid"]) == (dead.rank, dead.pid)]
    if not own or written["state"] not in ("starting", "progressing"):
        return
    elapsed = max(written["elapsed_sec"], round(report.elapsed_sec, 3))
    verdict = verdict_event(structs.replace(report, elapsed_sec=elapsed, world_size=written["world_size"]))
    own[0].update(liveness="dead", phase=list(dead.phase))
    written.update(state=verdict["state"], findings=verdict["findings"], elapsed_sec=elapsed)
    files.replace(path, json_line(written))
    files.append_lines(os.path.join(folder, EVENTS), json_line(verdict))
