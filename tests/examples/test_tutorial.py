"""Follows docs/tutorial.md as a reader would: saves its files, types its commands and compares their output."""

import re
import sys

import pytest

from tests.jobs import ROOT, until

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
BLOCK = re.compile(r"(?:as `(?P<file>[\w.]+)`:\n\n)?^```(?P<kind>\w+)\n(?P<body>.*?)^```$", re.S | re.M)
VARIES = re.compile(r"/tmp/first-hang|node7|(?<=pid )\d+|[\d.]+(?= s\b)")  # The folder, host, pids and times.


def pattern_of(shown):
    """A pattern for these lines in a row. A line of three dots stands for any further lines."""
    return "".join(
        r"(?:.*\n)+" if line.strip() == "..." else r"\S+".join(map(re.escape, VARIES.split(line))) + r"\n"
        for line in shown.splitlines()
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the tutorial is for Linux")
def test_the_tutorial_prints_what_it_shows(jobs):
    first_terminal, typed = None, []
    for block in BLOCK.finditer(TUTORIAL):
        if block["file"]:
            (jobs.folder / block["file"]).write_text(block["body"])
        elif block["kind"] == "text":  # What the first terminal shows as its job ends.
            assert re.search(pattern_of(block["body"]), first_terminal.finish())
        else:
            assert block["kind"] == "console"
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block["body"], re.M):
                typed.append(command)
                job = jobs.start("sh", "-c", command)
                if command.startswith("initwatch run"):
                    first_terminal = job
                    # On crowded cores, records of a slow start may come first.
                    job.expect("^" + pattern_of(shown))
                else:
                    assert re.fullmatch(pattern_of(shown), job.finish()), job.output
    assert {"run", "status", "explain"} <= {command.split()[1] for command in typed}
    assert (jobs.folder / "page.html").exists()
    until(lambda: not jobs.survivors(), "the tutorial to leave no process")
