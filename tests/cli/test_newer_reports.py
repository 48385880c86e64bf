"""Reports from a newer initwatch, with causes and keys that this one does not know."""

import io
import json
import shutil
import time

import pytest
from rich.console import Console

import initwatch
from initwatch._cli.main import main
from initwatch._model.evidence import Snapshot
from initwatch._model.report import Finding, Report
from initwatch._output.folder import reader
from initwatch._output.folder.amend import amend_folder
from initwatch._output.table import LiveView
from tests.cli.test_explain import explain
from tests.cli.test_explain_folder import FILES, FORMAT_1, gist, report_of
from tests.jobs import until

NEW = "gpu_<wedged>"


def newer(text):
    for old, new in (
        ('"lock_held"', f'"{NEW}", "processes": [{{"pid": 7}}]'),
        ('"state":', '"stage": "running", "state":'),
    ):
        text = text.replace(old, new)
    return text


@pytest.fixture(params=[FILES, *((name,) for name in FILES)], ids="+".join)
def folder(request, tmp_path):
    (tmp_path / "report").mkdir()
    for name in request.param:
        (tmp_path / "report" / name).write_text(newer((FORMAT_1 / name).read_text()))
    return tmp_path / "report"


def test_explain_shows_an_unknown_cause_in_every_form(capsys, folder, tmp_path):
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    shown = explain(capsys, folder, "--html", page, "--trace", trace)
    assert "STALLED: rank 2 waits" in shown.splitlines()[0] and f"cause    {NEW}: " in shown
    assert "gpu_&lt;wedged&gt;" in page.read_text() and NEW not in page.read_text()
    assert f"culprit: {NEW}" in trace.read_text()
    assert gist(report_of(capsys, folder)) == ("stalled", 4, [(NEW, [2])])


def test_status_shows_an_unknown_cause_as_text_and_as_a_table(capsys, folder):
    assert main(["status", str(folder)]) == 0
    assert "STALLED: rank 2 waits" in capsys.readouterr().out
    console = Console(file=io.StringIO(), width=160)
    console.print(LiveView([reader.read(folder)], True, fit=False))
    assert ["2", "1", NEW] in [line.split()[:3] for line in console.file.getvalue().splitlines()]


@pytest.mark.parametrize("name", FILES)
def test_a_file_with_new_keys_is_known_under_any_name(capsys, tmp_path, name):
    (tmp_path / "attached.txt").write_text(newer((FORMAT_1 / name).read_text()))
    assert gist(report_of(capsys, tmp_path / "attached.txt")) == ("stalled", 4, [(NEW, [2])])


def test_an_inferred_finding_of_an_unknown_cause_survives_the_answer_and_each_file(capsys, tmp_path):
    folder = tmp_path / "live"
    with initwatch.Monitor(1, report_dir=folder) as monitor:
        with monitor._lock:
            monitor._world.host_says_failed(
                Finding(NEW, [], [], "it broke", [], "look", inferred=True), time.monotonic()
            )
        monitor.poll(None)
        address = monitor.env()["INITWATCH_MONITOR"]
        assert main(["status", address]) == 0
        assert "FAILED: it broke" in capsys.readouterr().out
        assert main(["status", address, "--json"]) == 0
        reports = [json.loads(capsys.readouterr().out)]
    until(lambda: "it broke" in (folder / "details.json").read_text())
    for name in FILES:
        reports.append(report_of(capsys, shutil.copy(folder / name, tmp_path / "copy.txt")))
    assert [(each["findings"][0]["cause"], each["findings"][0]["inferred"]) for each in reports] == [
        (NEW, True)
    ] * 4


@pytest.mark.parametrize(
    ("state", "same_process", "amended"),
    [("progressing", True, True), ("stalled", True, False), ("progressing", False, False)],
)
def test_a_witness_adds_a_death_but_keeps_a_stall_another_run_and_new_keys(
    capsys, tmp_path, state, same_process, amended
):
    before = {**json.loads(newer((FORMAT_1 / "report.json").read_text())), "state": state}
    (tmp_path / "report.json").write_text(json.dumps(before))
    dead = Snapshot(1, pid=before["ranks"][1]["pid"] if same_process else 1)
    amend_folder(
        str(tmp_path), Report("failed", 0.5, 2, [Finding("died", [1], [], "it died", [], "")], [dead])
    )
    after = json.loads((tmp_path / "report.json").read_text())
    if not amended:
        assert after == before and not (tmp_path / "events.jsonl").exists()
        return
    assert (after["stage"], after["ranks"][1]["liveness"]) == ("running", "dead")
    assert gist(report_of(capsys, tmp_path)) == ("failed", 4, [("died", [1])])
    (tmp_path / "report.json").unlink()
    assert gist(report_of(capsys, tmp_path)) == ("failed", 4, [("died", [1])])
