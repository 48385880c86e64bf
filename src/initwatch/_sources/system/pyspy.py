"""Runs py-spy, to read the stacks of a process from outside without pausing it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from subprocess import DEVNULL, PIPE
from typing import TYPE_CHECKING

from ..._base.raw_stacks import raw_thread
from ..._diagnosis.waits.frame_facts import facts_to_read
from . import procfs

if TYPE_CHECKING:
    from ..._base.raw_stacks import RawThread

_THREAD = re.compile(r'Thread (0x[0-9A-Fa-f]+|\d+)(?: \([^)]*\))?(?:: "(.*)")?$')
_FRAME = re.compile(r" {4}(\S.*?) \((.*?)(?::(\d+))?\)$")
_LOCAL = re.compile(r' {12}(\w+): (?:"(.*)"|(\d+))$')


def program() -> str:
    """The path of py-spy. The one installed with initwatch is preferred, whether or not its folder is on PATH."""
    installed = [os.path.join(folder, "..", "..", "..", "bin") for folder in sys.path]
    targets = [os.path.join(folder, "bin") for folder in sys.path]
    folders = [os.path.dirname(sys.executable), *installed, *targets, os.environ.get("PATH", "")]
    program = shutil.which("py-spy", path=os.pathsep.join(folders))
    if program is None:
        raise FileNotFoundError("py-spy is not installed")
    return program


def run(pid: int, seconds: float, options: list[str]) -> tuple[int, bytes, bytes] | None:
    """One `py-spy dump`: its exit status, stdout and stderr. None if it did not finish within `seconds`."""
    procfs.check_namespace()
    # Without --nonblocking it pauses the target. Without --full-filenames it opens source files, and can hang.
    command = [program(), "dump", "--nonblocking", "--full-filenames", "--pid", str(pid), *options]
    pyspy = subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env={})
    try:
        output, errors = pyspy.communicate(timeout=max(seconds, 0.01))
    except subprocess.TimeoutExpired:
        pyspy.kill()
        # subprocess.run() would now wait without a limit, and a process stuck on a hung mount may not die.
        with contextlib.suppress(subprocess.TimeoutExpired):
            pyspy.communicate(timeout=0.2)
        return None
    return pyspy.returncode, output, errors


def parse(text: str) -> list[RawThread]:
    """Turns py-spy's text output into the form that `_inprocess.stacks.capture` gives."""
    threads: list[RawThread] = []
    for line in text.split("\n"):
        if match := _THREAD.match(line):
            ident, tid = (int(match[1], 16), 0) if match[1].startswith("0x") else (0, int(match[1]))
            threads.append(raw_thread(match[2] or f"Thread {match[1]}", ident, tid))
        elif threads and (match := _FRAME.match(line)):
            threads[-1]["frames"].insert(0, (match[2], int(match[3] or 0), match[1].rpartition(".")[2]))
        elif threads and threads[-1]["frames"] and (match := _LOCAL.match(line)):
            file, _, function = threads[-1]["frames"][0]
            for fact, expression in facts_to_read(file, function):
                if expression == match[1]:
                    threads[-1]["facts"].setdefault(fact, match[2] or match[3] or "")
    return threads


def dump(pid: int, seconds: float, *, with_facts: bool = False) -> list[RawThread]:
    """Every thread's stack, within `seconds`. Raises PermissionError if py-spy is refused, else OSError.

    A busy target often changes while py-spy reads it, so there are several attempts. Reading local
    variables fails most often, so the later attempts do without.
    """
    give_up, reason = time.monotonic() + seconds, "it did not answer in time"
    for attempt in range(8):
        result = run(pid, give_up - time.monotonic(), ["--locals"] if with_facts and attempt < 4 else [])
        if result is None:
            break
        status, output, errors = result
        threads = parse(output.decode(errors="replace"))
        if status == 0 and any(thread["frames"] for thread in threads):
            return threads
        complaint = (errors + output).decode(errors="replace").strip()
        if re.search("permission denied|not permitted", complaint, re.I):
            raise PermissionError("py-spy was refused: it needs the same user and ptrace permission")
        reason = complaint.partition("\n")[0][:200] if status else "no Python frames"
    raise OSError(f"py-spy failed: {reason}")
