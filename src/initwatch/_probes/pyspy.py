"""Stacks of a process that cannot give its own, read from outside by py-spy without pausing it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import time
from typing import TYPE_CHECKING

from .._waits.frame_facts import facts_to_read
from . import procfs

if TYPE_CHECKING:
    from .._base.raw_stacks import RawThread

_THREAD = re.compile(r'Thread (0x[0-9A-Fa-f]+|\d+)(?: \([^)]*\))?(?:: "(.*)")?$')
_FRAME = re.compile(r" {4}(\S.*?) \((.*?)(?::(\d+))?\)$")
_LOCAL = re.compile(r' {12}(\w+): (?:"(.*)"|(\d+))$')


def program() -> str:
    installed = [os.path.join(folder, "..", "..", "..", "bin") for folder in sys.path]
    targets = [os.path.join(folder, "bin") for folder in sys.path]
    folders = [os.path.dirname(sys.executable), *installed, *targets, os.environ.get("PATH", "")]
    program = shutil.which("py-spy", path=os.pathsep.join(folders))
    if program is None:
        raise FileNotFoundError("py-spy is not installed")
    return program


def parse(text: str) -> list[RawThread]:
    """In the form of `_rank.stacks.capture`."""
    threads: list[RawThread] = []
    for line in text.split("\n"):
        if match := _THREAD.match(line):
            ident, tid = (int(match[1], 16), 0) if match[1].startswith("0x") else (0, int(match[1]))
            name = match[2] or f"Thread {match[1]}"
            threads.append(
                {
                    "name": name,
                    "ident": ident,
                    "tid": tid,
                    "daemon": False,
                    "cpu": None,
                    "frames": [],
                    "facts": {},
                }
            )
        elif threads and (match := _FRAME.match(line)):
            threads[-1]["frames"].insert(0, (match[2], int(match[3] or 0), match[1].rpartition(".")[2]))
        elif threads and threads[-1]["frames"] and (match := _LOCAL.match(line)):
            file, _, function = threads[-1]["frames"][0]
            for fact, expression in facts_to_read(file, function):
                if expression == match[1]:
                    threads[-1]["facts"].setdefault(fact, match[2] or match[3] or "")
    return threads


def dump(pid: int, seconds: float, *, with_facts: bool = False) -> list[RawThread]:
    """Tries until `seconds` have passed, since a busy target often changes under it."""
    procfs.check_namespace()
    # Without --nonblocking it pauses the target. With --json, or short names, it opens source files.
    command = [program(), "dump", "--nonblocking", "--full-filenames", "--pid", str(pid)]
    give_up, reason = time.monotonic() + seconds, "it did not answer in time"
    for attempt in range(8):
        extra = ["--locals"] if with_facts and attempt < 4 else []
        reader = subprocess.Popen(
            command + extra, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env={}
        )
        try:
            output, errors = reader.communicate(timeout=max(give_up - time.monotonic(), 0.01))
        except subprocess.TimeoutExpired:
            reader.kill()  # Our own py-spy, never the rank.
            try:
                reader.communicate(timeout=0.2)
            except subprocess.TimeoutExpired:
                pass
            break
        threads = parse(output.decode(errors="replace"))
        if reader.returncode == 0 and any(thread["frames"] for thread in threads):
            return threads
        complaint = (errors + output).decode(errors="replace").strip()
        if re.search("permission denied|not permitted", complaint, re.I):
            raise PermissionError("py-spy was refused: it needs the same user and ptrace permission")
        reason = complaint.partition("\n")[0][:200] if reader.returncode else "no Python frames"
    raise OSError(f"py-spy failed: {reason}")
