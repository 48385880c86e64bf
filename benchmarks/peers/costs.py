"""What each tool costs a rank: runs the probes, each in a fresh process."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import initwatch
from tests.corpus.hangs import free_ports
from tests.jobs import PATIENCE, ROOT, clean_environ

from .children import reaped
from .watching import QUIET_PERIOD

_HEARTBEAT, _MEMORY = "Heartbeat, in empty calls", "Memory a rank, MB"


def _probe(kind: str, tools: Sequence[str]) -> dict[str, float]:
    """Empty if it failed, which is then said."""
    with tempfile.TemporaryDirectory(prefix="peers-") as folder, reaped(), contextlib.ExitStack() as stack:
        environ = {**clean_environ(), "TMPDIR": folder, "RANK": "0", "WORLD_SIZE": "1"}
        environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
        if kind == "memory" and "initwatch" in tools:  # A witness is larger when it has a monitor to talk to.
            environ |= stack.enter_context(initwatch.Monitor(1, stall_warn_sec=QUIET_PERIOD)).env()
        command = [sys.executable, "-m", "benchmarks.peers.probes", kind, folder, *tools]
        log, figures = Path(folder, "log"), Path(folder, "figures.json")
        with open(log, "wb") as output, contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, env=environ, cwd=ROOT, stdout=output, stderr=output, timeout=PATIENCE)
        if figures.exists():
            return json.loads(figures.read_text())
        print(f"The {kind} of {', '.join(tools)} could not be measured:\n{log.read_text()[-2000:]}")
        return {}


def measure(tools: Sequence[str]) -> dict[str, dict[str, str]]:
    costs = {
        tool: dict.fromkeys((_HEARTBEAT, _MEMORY), "as initwatch")
        for tool in tools
        if tool == "initwatch-run"
    }
    probed = [tool for tool in tools if tool not in costs]
    beats = _probe("heartbeats", probed)
    for tool in probed:
        beat, size = beats.get(tool), _probe("memory", [tool]).get(tool)
        missing = "has none" if tool in ("hanging_threads", "torchfrtrace") else "failed"
        costs[tool] = {
            _HEARTBEAT: missing if beat is None else f"{beat:,.{int(beat < 10)}f}",
            _MEMORY: "failed" if size is None else f"{max(size, 0):.1f}",
        }
    return costs
