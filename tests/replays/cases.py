"""Evidence recorded from real hangs, which the diagnosis can be run on again without any process.

evidence.json.gz holds it by name: `live` cases are the corpus, `attached` ones the jobs of test_attach.py, and
`logged` ones the logs of tests/logs. verdicts.json has the cause, culprits and waiting ranks of each finding.

To add a case, from a report folder or a log: python -m tests.replays.cases NAME PATH
"""

import gzip
import json
import sys
from pathlib import Path

import msgspec

from initwatch._diagnosis.verdict import diagnose
from initwatch._model.evidence import Snapshot
from initwatch._output.folder.layout import Details
from initwatch._witness.attach.conclusion import Scene, conclude
from tests.logs import logs

HERE = Path(__file__).parent
EVIDENCE = json.loads(gzip.decompress((HERE / "evidence.json.gz").read_bytes()))
VERDICTS = json.loads((HERE / "verdicts.json").read_text())
LIVE = [name for name in EVIDENCE if name.startswith("live: ")]


def snapshots_of(name):
    return msgspec.convert(EVIDENCE[name]["snapshots"], list[Snapshot])


def findings_of(name):
    evidence = EVIDENCE[name]
    if "log" in evidence:
        return logs.findings(evidence["log"])
    if "scene" in evidence:
        return conclude(msgspec.convert(evidence["scene"], Scene, str_keys=True)).findings
    return diagnose(snapshots_of(name), evidence["world_size"])


def verdict(findings):
    return [[each.cause, each.culprits, each.waiting] for each in findings]


def save():
    data = json.dumps(EVIDENCE, sort_keys=True).encode()
    (HERE / "evidence.json.gz").write_bytes(gzip.compress(data, mtime=0))
    rows = (f"{json.dumps(name)}: {json.dumps(VERDICTS[name])}" for name in sorted(VERDICTS))
    (HERE / "verdicts.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


def add(name, path):
    if path.is_dir():
        report = msgspec.json.decode((path / "details.json").read_bytes(), type=Details).whole()
        name = f"live: {name}"
        EVIDENCE[name] = {"snapshots": msgspec.to_builtins(report.snapshots), "world_size": report.world_size}
    else:
        name = f"logged: {name}"
        EVIDENCE[name] = {"log": path.read_text()}
    VERDICTS[name] = verdict(findings_of(name))
    save()
    print(f"Check that this is right: {VERDICTS[name]}")


if __name__ == "__main__":
    add(sys.argv[1], Path(sys.argv[2]))
