"""A source that reads a node's health file, so that a rank which is stuck on a sick node is named for that.

Copy it to src/initwatch/_sources/node_health.py, and add `node_health.NodeHealth` to SOURCES in sampler.py.
"""

from pathlib import Path

from initwatch._base.formatting import clean
from initwatch._model.evidence import Fault
from initwatch._sources.look import HostSource, Look
from initwatch._sources.reader import Reader

HEALTH_FILE = "/run/node-health/storage"  # The node's own checks write what is wrong here.


def complaint_in(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except FileNotFoundError:
        return ""


class NodeHealth(HostSource):
    subject = "its node's health"  # If this source fails: "missing: its node's health could not be read".

    def read_host(self, read: Reader) -> str:
        return read(complaint_in, HEALTH_FILE)  # Through `read`, a file that hangs costs only this reading.

    def apply(self, look: Look, reading: str) -> None:
        if reading:
            summary = f"its node's storage has failed: {clean(reading)}"
            look.evidence.faults += (Fault("blocked_io", summary, "drain that node, and restart the job"),)
