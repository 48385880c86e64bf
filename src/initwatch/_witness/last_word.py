"""For a death that the monitor did not live to hear of: mpiexec kills the proxy within milliseconds.

The witnesses outlive that. On each host the first to see its rank die speaks, and the rest keep quiet.
"""

from __future__ import annotations

import json
import os
import socket
import zlib

from .._base import files
from .._diagnosis.verdict import diagnose
from .._model.evidence import Snapshot
from .._model.report import Report, finding_dict

_CAVEAT = (
    "the monitor did not answer, so this is from the rank's witness. It was the first to go on its host; "
    "if the whole job was killed from outside, that is all that sets it apart"
)


def claim_to_be_first(address: str) -> socket.socket | None:
    """The claim lasts while the socket is open. Its name is abstract, so nothing is left behind."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0initwatch-first-{os.getuid()}-{zlib.crc32(address.encode())}")
    except OSError:
        claim.close()
        return None
    return claim


def report_of(seen: Snapshot) -> Report:
    finding = diagnose([seen], None, alone=True)[0]
    finding.evidence.append(_CAVEAT)
    return Report("failed", seen.elapsed_sec, seen.world_size or seen.rank + 1, [finding], [seen])


def amend_folder(folder: str, report: Report) -> None:
    """Can hang. A stall's verdict is kept: a job that was killed for hanging did not die of the kill."""
    seen, path = report.snapshots[0], os.path.join(folder, "report.json")
    with open(path, "rb") as file:
        written = json.load(file)
    ours = [each for each in written["ranks"] if (each["rank"], each["pid"]) == (seen.rank, seen.pid)]
    if ours and written["state"] in ("starting", "progressing"):
        ours[0].update(liveness="dead", phase=list(seen.phase))
        news = {"state": "failed", "findings": [finding_dict(report.findings[0])]}
        written.update(news, elapsed_sec=max(written["elapsed_sec"], round(report.elapsed_sec, 3)))
        files.replace(path, json.dumps(written).encode() + b"\n")
        event = {
            "event": "verdict",
            "at": written["elapsed_sec"],
            "world_size": written["world_size"],
            **news,
        }
        files.append_lines(os.path.join(folder, "events.jsonl"), json.dumps(event).encode() + b"\n")
