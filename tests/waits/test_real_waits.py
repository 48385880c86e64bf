"""Every rule for a library's wait, against that library's real frames."""

import json
import sys

import pytest

from initwatch._diagnosis.waits.from_source import CALL_RULES
from initwatch._diagnosis.waits.rules import RULES
from initwatch._sources.look import Order
from initwatch._sources.sampler import Sampler
from tests.jobs import BIN, PATIENCE, until
from tests.waits import real_waits

SCRIPT = real_waits.__file__


def check(job, patience=PATIENCE):
    seen, wanted = json.loads(job.expect(r"seen: (.*)\n", patience)[1])
    assert seen == wanted, job.output


def test_every_rule_has_a_scenario():
    assert {name for group in real_waits.SCENARIOS.values() for name in group} == {*RULES, *CALL_RULES}


@pytest.mark.skipif(sys.platform != "linux", reason="the scenarios read /proc")
@pytest.mark.parametrize("group", ["python", "exit", pytest.param("torch", marks=pytest.mark.torch)])
def test_waits_in_one_process(jobs, group):
    check(jobs.start(sys.executable, SCRIPT, group))


@pytest.mark.torch
def test_waits_in_gloo(jobs):
    check(*[jobs.start(sys.executable, SCRIPT, "gloo", env={"RANK": rank}) for rank in range(3)][:1])


@pytest.mark.mpi
@pytest.mark.parametrize("group", ["mpi", "mpi_pool"])
def test_waits_in_mpi(jobs, group):
    check(jobs.start(BIN / "mpiexec", "-n", 2, sys.executable, SCRIPT, group))


@pytest.mark.mpi
@pytest.mark.parametrize("group", ["mpi_init", "mpi_finalize"])
def test_waits_in_mpi_that_hold_the_gil(jobs, group):
    """These are read from outside, as a witness would."""
    job = jobs.start(BIN / "mpiexec", "-n", 2, sys.executable, SCRIPT, group)
    pid, fields = int(job.expect(r"pid: (\d+)")[1]), real_waits.SCENARIOS[group][group][1]
    sampler = Sampler(pid)

    def seen():
        threads = sampler.look(Order(period=20)).threads
        return [real_waits.seen_in(thread, fields) for thread in threads]

    until(lambda: {"rule": group, **fields} in seen(), seen)
    sampler.read.close()
