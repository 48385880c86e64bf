"""The quick form of `make soak`."""

import re
import sys

import pytest

from tests.jobs import ROOT


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_startups_that_misbehave_end_as_they_would_have_and_leave_nothing(jobs):
    soak = jobs.start(sys.executable, "-m", "tests.harm.soak", "--startups=10", "--dumps=0", cwd=ROOT)
    dumps = re.search(r"10 startups and (\d+) dumps; 0 went wrong", soak.finish(patience=380))
    assert int(dumps[1]) > 0


def test_the_soak_notices_harm(jobs, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, os, sys\nif 'victim' in str(sys.orig_argv): atexit.register(os._exit, 9)"
    )
    command = [sys.executable, "-m", "tests.harm.soak", "--startups=1", "--dumps=0"]
    assert "status 9, not 0" in jobs.start(*command, cwd=ROOT, env={"PYTHONPATH": tmp_path}).finish(1)
