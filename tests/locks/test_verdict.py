import socket

import pytest

import initwatch
from tests.jobs import until


@pytest.mark.parametrize(
    ("holder_is", "broken"),
    [
        ({}, None),
        ({"broken": "ENOLCK"}, "ENOLCK"),
        ({"broken": "ENOLCK", "host": "node7"}, None),
        ({"host": "node7"}, "ENOLCK"),
    ],
    ids=str,
)
def test_an_armed_ranks_wait_shows_in_the_monitors_verdict(cache, peers, holder_is, broken):
    path = cache / "a.lock"
    holder = peers.holder(path, **holder_is)

    def verdict():
        report = monitor.poll(timeout=0.1).to_dict()
        stalled = report["state"] == "stalled"
        return next((each for each in report["findings"] if stalled and each["cause"] == "lock_held"), None)

    with initwatch.Monitor(1, stall_warn_sec=0.5) as monitor:
        rank = peers.start(
            "with initwatch.arm(0), initwatch.file_lock(path):\n    print('holding')",
            path,
            broken=broken,
            host=socket.gethostname(),
            **monitor.env(),
        )
        finding = until(verdict, lambda: f"lock_held in {monitor.poll().to_dict()}")
        assert finding["culprits"] == [0]
        assert str(holder.pid) in str(finding) and str(path) in finding["summary"]
        holder.tell()
        assert monitor.wait().to_dict()["state"] == "ready"
    assert "holding" in rank.finish()
