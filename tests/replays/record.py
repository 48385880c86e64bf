"""Runs cases of the corpus and records their readings: python -m tests.replays.record [NAME...]

With no name it records all of them, which takes a quarter of an hour, and needs what `make test-system` needs. Each
is then replayed, and what is wrong with its verdict is printed. On a loaded machine a rank may really stand still
for a period: record that case again.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

import initwatch
from initwatch._demo import runner
from initwatch._sources.system import procfs
from tests.corpus.hangs import CASES
from tests.jobs import BIN, ROOT
from tests.replays import cases, recordings
from tests.replays.recordings import CORPUS, HERE, SOURCES
from tests.replays.replay import replay

SEED, PERIOD = 1, 1.5
_KEPT_VARIABLES = re.compile(r"((LOCAL_|PMI_)?RANK|(WORLD|PMI)_SIZE|MASTER_\w+|GLOO_\w+)$")
_CLOCK_BEGINS = 1000.0


def _tapped_package(folder):
    """A copy, since a witness takes no variables from its rank, and loads only its own package."""
    package = folder / "src/initwatch"
    shutil.copytree(Path(initwatch.__file__).parent, package)
    for name in ("tap.py", "plain.py"):
        shutil.copy(HERE / name, package)
    with open(package / "_witness/witness.py", "a") as witness:
        witness.write(f"\nfrom .. import tap\ntap.install({str(folder / 'tape')!r})\n")


def _run(case, folder):
    """Returns the job, when its monitor began and ended, and the tap's events."""
    times, watch = [], runner._watch

    def watch_longer(monitor, *rest):
        """One more period, so that a product which decides later can be judged on this recording too."""
        times.append(time.monotonic())
        watch(monitor, *rest)
        monitor.poll(PERIOD)
        times.append(time.monotonic())

    (tape := folder / "tape").write_bytes(b"")
    environ = {"PATH": f"{BIN}:{os.defpath}:/usr/sbin", "PYTHONPATH": str(folder / "src"), "LANG": "C.UTF-8"}
    with mock.patch.object(runner, "_watch", watch_longer), mock.patch.dict(os.environ, environ, clear=True):
        job = case.run(SEED, period=PERIOD).job
    lines = tape.read_text().split("\n")[:-1]
    events = (event for event in map(json.loads, lines) if times[0] <= event["at"] <= times[1])
    return job, *times, sorted(events, key=lambda event: event["at"])


def _scrubber(job, folder):
    """Returns a function that takes this machine's folders, name and addresses out of a JSON value."""
    folders = {
        job.folder: "/job",
        folder: "",
        ROOT: "/project",
        sys.prefix: "/venv",
        sys.base_prefix: "/usr",
        job.shared.get("cgroup"): "/sys/fs/cgroup/job",
    }
    streams = (os.readlink(f"/proc/self/fd/{number}") for number in (1, 2))  # A lock's holder inherits them.
    folders |= {path: "/job/monitor.log" for path in streams if procfs.is_file(path)}
    words = {str(old): new for old, new in folders.items() if old} | {socket.gethostname(): "node-a"}
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses if name != "lo" else ():
            words[address.address.partition("%")[0]] = (
                "192.0.2.1" if address.family == socket.AF_INET else "2001:db8::1"
            )
    pattern = re.compile(
        rf"(?<!\w)({'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})(?![\w-])"
    )
    return lambda value: json.loads(pattern.sub(lambda match: words[match[0]], json.dumps(value)))


def _keep_source(path):
    text = Path(path).read_text()
    name = f"{Path(path).stem}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    recordings.save(SOURCES, name, text)
    return name


def record(case, folder):
    job, began, ended, events = _run(case, folder)
    looks = [event for event in events if "look" in event]
    sent = [event for event in events if "snapshot" in event]
    answers, samplers, sources = {}, {}, {}
    places = {look.pop("look"): place for place, look in enumerate(looks)}

    def moved(moment):
        return round(moment - began + _CLOCK_BEGINS, 4)

    for look in looks:
        look["at"], look["order"]["stamp"] = moved(look["at"]), moved(look["order"]["stamp"])
        look["order"]["ras_permitted_at"] = moved(max(look["order"]["ras_permitted_at"], began - 1e9))
        look["sampler"] = samplers.setdefault((look["pid"], look["sampler"]), len(samplers))
        for reading in look["readings"]:
            probe, what, at, answer = reading
            if probe == "procfs.environment" and "$" not in answer:
                answer = {name: value for name, value in answer.items() if _KEPT_VARIABLES.match(name)}
            elif probe == "source_context.read_context" and what[1].startswith(
                (f"{ROOT}/tests", str(folder))
            ):
                sources[what[1]] = sources.get(what[1]) or _keep_source(what[1])
            reading[2:] = moved(at), answers.setdefault(json.dumps(answer), len(answers))
    for event in sent:
        event["at"], event["snapshot"]["armed_at"] = moved(event["at"]), moved(event["snapshot"]["armed_at"])
        for snapshot in (event, *event["helpers"]):
            snapshot["rests_on"] = places.get(snapshot["rests_on"])
    recording = {
        "job": {"size": job.size, "culprit": job.culprit, "shared": job.shared},
        "period": PERIOD,
        "began": moved(began),
        "ended": moved(ended),
        "looks": looks,
        "answers": list(map(json.loads, answers)),
        "sent": sent,
        "sources": sources,
    }
    recordings.save(CORPUS, case.name, _scrubber(job, folder)(recording))


def _remove_unused_sources():
    kept = (recordings.load(CORPUS, name)["sources"].values() for name in recordings.names(CORPUS))
    for name in set(recordings.names(SOURCES)).difference(*kept):
        recordings.remove(SOURCES, name)


def main(names):
    if unknown := [name for name in names if name not in CASES]:
        sys.exit(f"No such case: {', '.join(unknown)}. Choose among {', '.join(CASES)}")
    wrong = []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as afterwards:
        afterwards.callback(_remove_unused_sources)
        _tapped_package(Path(folder))
        for name in names or CASES:
            try:
                record(CASES[name], Path(folder))
            except pytest.skip.Exception as why:
                print(f"{name}: not recorded: {why}", flush=True)
                continue
            played = replay(name)
            cases.keep_last_snapshots(name, played.outcome.reports[-1])
            mistakes = CASES[name].mistakes(played.outcome)
            unanswered = f" (unanswered: {dict(played.unanswered)})" if played.unanswered else ""
            print(f"{name}: {'; '.join(dict.fromkeys(mistakes)) or 'right'}{unanswered}", flush=True)
            wrong += [name] * bool(mistakes)
    sys.exit(f"Wrong: {' '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
