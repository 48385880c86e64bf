import errno
import os
import sys

import pytest

from tests.jobs import ROOT

# Each job says where it is, and goes on when it is told to.
_PRELUDE = """
import fcntl, os, socket, sys, filelock, initwatch
from pathlib import Path
from initwatch._locks import locking
from tests.locks import faults
path = Path(sys.argv[1])
if "AS_HOST" in os.environ:
    socket.gethostname = lambda: os.environ["AS_HOST"]
    locking.kernel_holders = lambda _: []  # A host does not see another's locks.
if "FLOCK_ERRNO" in os.environ:
    fcntl.flock = faults.failing_flock(path.parent, int(os.environ["FLOCK_ERRNO"]))
if "HASTY" in os.environ:
    from initwatch._locks import claims, keeping
    claims.QUESTION_SEC, keeping.ANSWER_SEC = float(os.environ["HASTY"]), 0.02
"""
_HOLDER = """
options = {"fallback": os.environ["FALLBACK"]} if "FALLBACK" in os.environ else {}
with filelock.FileLock(path) if "PLAIN" in os.environ else initwatch.file_lock(path, **options):
    print("holding")
    input()
print("released")
"""
_BUILDER = """
def build(temp):
    name = socket.gethostname()
    file = temp / "part" if "FOLDER" in os.environ else temp
    file.parent.mkdir(exist_ok=True)
    with open(file, "w") as output:
        print("begun by", name, file=output, flush=True)
        print("building", temp)
        if input() == "raise":
            raise RuntimeError("the compiler failed")
        print("ended by", name, file=output)
result = initwatch.build_once(path, build)
print("got", (result / "part" if result.is_dir() else result).read_text().split("\\n"))
"""


class Peers:
    """Other processes on the same cache. `host` renames one's host, `broken` makes its flock fail there.

    With HASTY, a holder answers at once, and a waiter gives each question that many seconds.
    """

    def __init__(self, jobs):
        self._jobs = jobs

    def start(self, source, path, *, host=None, broken=None, inside=(), **env):
        env = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "INITWATCH_STALL_WARN_SEC": 0.1, **env}
        if host:
            env["AS_HOST"] = host
        if broken:
            env["FLOCK_ERRNO"] = getattr(errno, broken)
        return self._jobs.start(*inside, sys.executable, self._jobs.script(_PRELUDE + source), path, env=env)

    def contender(self, path, **options):
        return self.start(_HOLDER, path, **options)

    def holder(self, path, **options):
        job = self.contender(path, **options)
        job.expect("^holding")
        return job

    def builder(self, path, **options):
        return self.start(_BUILDER, path, **options)


@pytest.fixture
def peers(jobs):
    return Peers(jobs)


@pytest.fixture
def cache(tmp_path):
    folder = tmp_path / "cache"
    folder.mkdir()
    return folder


@pytest.fixture
def umask():
    old = os.umask(0o002)
    yield
    os.umask(old)
