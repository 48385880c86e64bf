"""Scores a trial from its text. The rules are the same for every tool; only the wording looked for differs."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator


@dataclasses.dataclass
class Trial:
    """One hang under one tool: the right answer, and what happened."""

    tool: str
    row: str
    cause: str
    healthy: bool
    culprits: list[int]
    guilty_function: str
    job_log: str = ""  # The launcher's and the monitor's.
    rank_logs: list[str] = dataclasses.field(default_factory=list)
    ended: bool = False  # A rank was gone when the watch was over.
    not_applicable: str = ""  # Why, if so.
    not_run: str = ""


@dataclasses.dataclass(frozen=True)
class Score:
    alarm: bool
    ended: bool
    rank_at_line: int | None  # Where in its log the culprit is singled out, if it is.
    guilty_line: bool
    findable: bool
    cause: bool
    lines: int


_RANKS = r"(?P<ranks>\d+(?:(?:-|, ?)\d+)*)"

# Each tool's ways of saying that something is wrong. One without `ranks` accuses the rank that printed it.
_INITWATCH = (
    rf"(?:STALLED|FAILED)\b.*(?:\n  culprit  ranks? {_RANKS})?",
    rf"(?:STALLED|FAILED)[^:]*: (?:(?:the threads of )?ranks? {_RANKS})?",
)
ALARMS = {
    "initwatch-run": _INITWATCH,
    "initwatch": _INITWATCH,
    "nvrx-launcher": (
        rf":{_RANKS}\] Section '\w+' has been open",
        rf":{_RANKS}\] FT timeout elapsed",
        rf"failed \(exitcode: -?\d+\) local_rank: {_RANKS}",
    ),
    "nvrx-inprocess": tuple(
        rf"Interruption\.{kind} on ranks=\{{{_RANKS}\}}"
        for kind in ("SOFT_TIMEOUT", "HARD_TIMEOUT", "TERMINATED", "UNRESPONSIVE", "EXCEPTION")
    ),
    "hanging_threads": (r'"MainThread" hangs',),  # It reports idle threads too, which is not held against it.
    "faulthandler": (r"Timeout \(\d+:\d+:[\d.]+\)!",),
    "monitored_barrier": (
        rf"Ranks? {_RANKS} failed to pass monitoredBarrier",
        r"client socket has timed out",
        r"successfully reached monitoredBarrier, but(?P<ranks>)",  # An alarm that accuses nobody.
    ),
    "torchfrtrace": (rf"missing ranks: \{{{_RANKS}\}}", rf"Culprit rank {_RANKS}"),
    "stack-thread": (r"No heartbeat for",),
}

_NOT_JOINED = r"clients joined|trying to connect"

# Words that count as naming each cause, whoever prints them.
CAUSE_WORDS = {
    "straggler": r"straggler|failed to pass|Not all ranks joining",
    "stopped": r"\bis stopped|SIGSTOP",
    "gil_held": r"\bGIL\b",
    "died": r"SIGKILL|signal 9|exitcode\W+-9|Interruption\.TERMINATED",
    "failed": r"FileNotFoundError",
    "never_started": rf"never.started|{_NOT_JOINED}",
    "rendezvous": rf"rendezvous:|world size \d|{_NOT_JOINED}",
    "diverged": r"diverged|mismatch|MISMATCH|different collective",
    "lock_held": r"lock.held|held by|holds the lock",
    "stale_lock": r"stale.lock",
    "blocked_io": r"blocked.io|blocked (?:in|on)",
    "deadlock": r"deadlock",
    "network": r"network:|connecting to",
}

_STACK_LINE = re.compile(r'(\[rank\d+\]: )?(\s*File "| {4}|\t|frame #)')


def _ranks_in(text: str) -> Iterator[int]:
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        yield from range(int(first), int(last or first) + 1)


def _alarms(trial: Trial, pattern: str) -> Iterator[tuple[set[int], int]]:
    """The ranks that each alarm accuses, and the line of its log on which it ends."""
    for author, log in [(None, trial.job_log), *enumerate(trial.rank_logs)]:
        for found in re.finditer(pattern, log):
            if "ranks" in found.re.groupindex:
                accused = set(_ranks_in(found["ranks"] or ""))
            else:
                accused = set() if author is None else {author}
            yield accused, log.count("\n", 0, found.end()) + 1


def _raised(log: str) -> bool:
    return log.count("Traceback (most recent call last):") > log.count("Exception in thread")


def score(trial: Trial) -> Score:
    culprits, logs = set(trial.culprits), [trial.job_log, *trial.rank_logs]
    kinds = [list(_alarms(trial, pattern)) for pattern in ALARMS[trial.tool]]
    # One kind of alarm is enough, if all the alarms of that kind together accuse the culprits and nobody else.
    right = [alarms for alarms in kinds if {rank for accused, _ in alarms for rank in accused} == culprits]
    rank_at_line = min((line for alarms in right for accused, line in alarms if accused), default=None)
    guilty_line = any(re.search(rf"\bin {re.escape(trial.guilty_function)}\b", log) for log in logs)
    silent = {rank for rank, log in enumerate(trial.rank_logs) if not log.strip()}
    lines = [line for log in logs for line in log.splitlines() if line.strip()]
    prose = "\n".join(line for line in lines if not _STACK_LINE.match(line))
    return Score(
        alarm=any(kinds),
        # On a busy machine, a rank that has raised can take seconds to exit.
        ended=trial.ended or any(_raised(log) for log in trial.rank_logs),
        rank_at_line=rank_at_line,
        guilty_line=guilty_line,
        findable=rank_at_line is not None or guilty_line or silent == culprits,
        cause=not trial.healthy and bool(re.search(CAUSE_WORDS[trial.cause], prose)),
        lines=len(lines),
    )
