"""The contributors' example: one file and one line add a source that changes a verdict."""

import shutil
from pathlib import Path

import pytest

import initwatch
from tests.jobs import ROOT, verdict

# Both ranks stand in one barrier, so nothing in either process tells them apart.
RANK = """
    import threading, initwatch
    class Comm: Barrier = threading.Event().wait
    with initwatch.arm(): Comm().Barrier()
"""


def package_with_the_source(folder, health_file):
    sources = shutil.copytree(Path(initwatch.__file__).parent, folder / "initwatch") / "_sources"
    example = (ROOT / "examples/node_health_source.py").read_text()
    (sources / "node_health.py").write_text(example.replace("/run/node-health/storage", str(health_file)))
    listing = (sources / "sampler.py").read_text()
    listing = listing.replace("from .counters", "from . import node_health\nfrom .counters")
    listing = listing.replace("    Unmeasured,\n", "    node_health.NodeHealth,\n    Unmeasured,\n")
    (sources / "sampler.py").write_text(listing)
    return {"PYTHONPATH": folder}


@pytest.mark.parametrize("has_the_source", [False, True])
def test_a_rank_on_a_sick_node_is_named_only_with_the_source(jobs, log, tmp_path, has_the_source):
    (tmp_path / "health1").write_text("nvme0 is read-only\n")
    with initwatch.Monitor(2, stall_warn_sec=0.5, logger=log) as monitor:
        for rank in range(2):  # Each has a copy of the package and a health file, as on a node of its own.
            node = tmp_path / f"node{rank}", tmp_path / f"health{rank}"
            package = package_with_the_source(*node) if has_the_source else {}
            jobs.ranks(RANK, 2, env={**monitor.env(), **package}, only=[rank])
        if not has_the_source:
            assert verdict(monitor, "unknown", [])
            return
        (finding,) = verdict(monitor, "blocked_io", [1])["findings"]
    assert finding["summary"] == "rank 1 is stuck, and its node's storage has failed: nvme0 is read-only"
    assert (finding["waiting"], finding["next_step"]) == ([0], "drain that node, and restart the job")
