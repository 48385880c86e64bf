import pytest

from tests.replays.cases import EVIDENCE, VERDICTS, findings_of, verdict


@pytest.mark.parametrize("name", EVIDENCE)
def test_recorded_evidence_gives_its_verdict(name):
    assert verdict(findings_of(name)) == VERDICTS[name]
