"""A process that the outside world holds up: a file system, a full pipe, or the network."""

from __future__ import annotations

from collections.abc import Hashable

from ..._model.claims import FILE_KINDS, NETWORK_KINDS
from ..model import Diagnosis, JobState, ProcessState, Rule
from ..phrases import Words, line_of, name_of, who


def _folder(state: ProcessState) -> Hashable:
    return state.wait.target.rpartition("/")[0]


BLOCKED_IO = Rule("blocked_io", "kernel", lambda state: state.wait.kind in FILE_KINDS, _folder)


def say_blocked_io(found: Diagnosis, job: JobState) -> Words:
    group, first = found.subjects, found.subjects[0]
    target = first.wait.target or "a path that could not be read"
    if first.wait.kind == "full_pipe":
        summary = f"{who(group, 'is', 'are')} blocked writing to a full pipe, {target}"
        step = "have the other end of the pipe read it: often a launcher or parent that does not drain the output"
    else:
        summary = f"{who(group, 'is', 'are')} blocked on the file system, at {target}"
        step = f"check that mount and its server from {first.snapshot.host}; `ls` there may hang too"
    return Words(summary, [f"{name_of(first.wait)} on {target} does not return, in {line_of(first)}"], step)


NETWORK = Rule(
    "network", "progress", lambda state: state.wait.kind in NETWORK_KINDS, lambda state: state.wait.target
)


def say_network(found: Diagnosis, job: JobState) -> Words:
    group, first = found.subjects, found.subjects[0]
    peer = first.wait.target or ("the name server" if first.wait.kind == "name_lookup" else "an unknown peer")
    step = f"check {peer} and the route or proxy to it from {first.snapshot.host}; give the call a timeout"
    if first.wait.kind == "connect":
        fact = f"no answer to the connection comes from {peer}, in {line_of(first)}"
        return Words(f"{who(group, 'cannot', 'cannot')} connect to {peer}", [fact], step)
    if first.returned_sec < first.stall_after:
        fact = f"its calls to {peer} return, but its loop seems only to poll, in {line_of(first)}"
        return Words(f"{who(group, 'keeps', 'keep')} asking {peer}, and gets no further", [fact], step)
    fact = f"no byte goes to or comes from {peer}, in {line_of(first)}"
    return Words(f"{who(group, 'waits', 'wait')} on a silent connection to {peer}", [fact], step)
