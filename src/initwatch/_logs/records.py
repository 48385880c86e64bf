"""Reads initwatch's own records back from a log. Unlike a bare stack, they hold what a witness saw.

This is the one place that reads our own sentences, since a log has nothing else. It must know those of every
released version, so add to the patterns and never take one away.
"""

from __future__ import annotations

import re
from typing import cast

from msgspec import Struct

from .._model.report import CAUSES, INFERRED, Cause, Finding, ProcessName, Quote, State
from .formats import rank_numbers

MOST_RANKS = 1 << 16
_MOST_FINDINGS, _MOST_EVIDENCE = 32, 8
_SEC = r"\d{1,12}(?:\.\d+)?"
_WHO = r"rank (?P<rank>\d{1,9}) \((?P<host>[^()]*), pid (?P<pid>\d{1,9})\)"
_VERDICT = r"(?P<state>STALLED|PROGRESSING|FAILED|WAITING|STARTING)(?P<provisional> \(provisional\))?: (?P<summary>.*)"

RANK = re.compile(
    rf"initwatch: {_WHO} has not finished initialization after (?P<elapsed>{_SEC}) s"
    rf"(?:, (?:no phase|phase (?P<phase>.*?)), no checkpoint for (?P<quiet>{_SEC}) s(?:\. {_VERDICT})?)?"
)
RESUMED = re.compile(rf"initwatch: {_WHO} is (making progress again|ready after)")
CLEARED = "initwatch: the stall has cleared."  # All that is said of a job that may never say ready.
DEATH = re.compile(
    r"initwatch: (?P<summary>rank (?P<rank>\d{1,9}) (?P<verb>died:|raised|is exiting) .*) "
    rf"\((?P<host>[^()]*), pid (?P<pid>\d{{1,9}}), (?P<elapsed>{_SEC}) s after arming\)"
)
ASKED_TO_END = re.compile(r"killed by SIG(TERM|INT|HUP)")
MONITOR = re.compile(
    rf"initwatch: (?:.{{0,80}}?: )?(?:initialization (?:has not |(?P<ready>))completed after"
    rf"|(?P<stage>running|exiting) (?:for|after)) (?P<elapsed>{_SEC}) s[.,]"
    rf"(?:.*?{_VERDICT})?"
)
IDLE = re.compile(r"initwatch: (?:[^:]{0,80}\. )?IDLE: (?P<summary>.*)")
DETAIL = re.compile(
    r" *(?P<label>culprit|working|last|process|cause|waiting|next|evidence|also|ready|note|status|missing)"
    r" +(?P<text>.+)"
)
_RANKS = re.compile(r"(?:^|; )ranks? (\d[\d,-]*)")
_CULPRIT = re.compile(
    r"rank (?P<rank>\d{1,9}) \((?P<host>[^()]*), pid (?P<pid>\d{1,9})\)|ranks? \d[\d,-]*(?: \([^()]*\))?"
)
_PROCESS = re.compile(  # One that is not a rank.
    r"(?!rank \d+ )(?:rank \d+'s )?(?P<role>[^()]{1,80}) \((?:(?P<host>[^()]*), )?pid (?P<pid>\d{1,9})\)"
    r"(?: and \d+ more)?"
)
_CULPRIT_END = re.compile(rf"(?:, phase (?P<phase>.*?))?(?:, no progress for (?P<idle>{_SEC}) s)?")
_ALSO = re.compile(r"; (also [a-z_]+(?:, ranks? \d|; |$).*|[^;]* timed out waiting for other ranks$)")
_OF_ALL = re.compile(r"\d+ of (\d{1,9}) ranks are ready")
_WAITS_IN = re.compile(r"rank \d+ waits in ([\w. ]+?)(?: \(| of group| from rank| to rank| for other)")
_HOLDER = re.compile(r"(?:held by|holder,) pid (\d{1,9})")
# For a first line whose details are not in the log, as with INITWATCH_RANK_LOG=brief. Each pattern is matched
# at the start of the summary, where no text of the job's can stand. The first match wins.
_WHO_IS = r"(?:ranks? [\d,-]+(?: and \d+ more)?|[^()]+ \(pid \d+\)) "
_ENDED_FROM_OUTSIDE = re.compile(
    rf"{_WHO_IS}\w+ (ended |exited |out waiting)"
)  # It names ranks, but as victims.
_CAUSE_OF_SUMMARY: dict[Cause, str] = {
    "died": rf"{_WHO_IS}died|the worker with pid",
    "failed": rf"{_WHO_IS}(raised|timed out|\w+ exiting|\w+ (ended|exited) )|the host reports|the command ",
    "slow": rf"{_WHO_IS}(\w+ slow: |\w+ not armed yet|may be slow|waits? for a lock (whose|that is)|has made progress)"
    r"|the ranks are passing through",
    "busy": rf"{_WHO_IS}\w+ computing",
    "never_started": rf"{_WHO_IS}\w+ (never started|no process)",
    "unreachable": rf"{_WHO_IS}\w+ unreachable",
    "stopped": rf"{_WHO_IS}\w+ stopped",
    "gil_held": rf"{_WHO_IS}\w+ stuck in native code that holds the GIL",
    "rendezvous": rf"{_WHO_IS}(\w+ (world size|master |nobody listening|no connection to the store|claimed twice"
    r"|outside the world)|joins? as rank)",
    "stale_lock": rf"{_WHO_IS}waits? for the stale lock",
    "lock_held": rf"(?:{_WHO_IS}|\w+ )(waits? for|holds) (the|a|a file) lock",
    "deadlock": rf"the threads of |{_WHO_IS}waits? for (each other|itself)",
    "blocked_io": rf"{_WHO_IS}\w+ blocked",
    "network": rf"{_WHO_IS}(cannot connect|waits? on a silent connection|keeps? asking)",
    "diverged": rf"the ranks (are in different collectives|disagree)|{_WHO_IS}(\w+ in .* while the others are in"
    r"|issued |made a group|\w+ gone on without)",
    "straggler": rf"{_WHO_IS}(\w+ (stuck|alone|at |absent)|went on without|cannot exit|waits? .*, and has not come to)",
}
_STATES: dict[str, State] = {
    "STALLED": "stalled",
    "WAITING": "stalled",
    "FAILED": "failed",
    "STARTING": "starting",
}


def ranks_in(text: str) -> list[int]:
    return sorted({rank for runs in _RANKS.findall(text)[:8] for rank in rank_numbers(runs, MOST_RANKS)})


class Record(Struct):
    """One rank's record, or the monitor's."""

    state: State = "stalled"
    elapsed: float = 0.0
    quiet: float = 0.0
    phase: tuple[str, ...] = ()
    summary: str = ""
    provisional: bool = False
    details: list[tuple[str, str]] = []
    repeated: bool = False  # The details are those of an earlier record.
    resumed: bool = False
    stage: str = "startup"

    @staticmethod
    def of(match: re.Match[str], earlier: Record | None) -> Record:
        found = match.groupdict()
        state = "ready" if found.get("ready") is not None else _STATES.get(found["state"], "progressing")
        phase = tuple(found["phase"].split(" > ")) if found.get("phase") else ()
        record = Record(state, float(found["elapsed"]), float(found.get("quiet") or 0), phase)
        record.summary, record.provisional = found["summary"] or "", bool(found["provisional"])
        record.stage = found.get("stage") or "startup"
        # An unchanged report shrinks to its first line, in which only rates and ages differ.
        if earlier is not None and not earlier.resumed and earlier._gist() == record._gist():
            record.details, record.repeated = earlier.details, True
        elif earlier is not None and state == "ready":
            told = f"before that, at {earlier.elapsed:g} s, {earlier.summary}"
            record.details = [("note", told)] if earlier.summary else earlier.details
        return record

    @staticmethod
    def idle(summary: str) -> Record:
        return Record(
            "progressing", summary=summary, details=[("cause", f"idle: {summary}"), ("next", "nothing")]
        )

    def cleared(self) -> Record:
        note = f"The stall has cleared. Before that, {self.summary}."
        return Record("progressing", self.elapsed, details=[("note", note)])

    def _gist(self) -> object:
        return self.state, self.summary.partition(" slow: ")[0]

    def add(self, label: str, text: str, first: bool) -> None:
        if first:
            self.details, self.repeated = [], False
        if len(self.details) < _MOST_FINDINGS * _MOST_EVIDENCE:
            self.details.append(("culprit" if label == "working" else label, text))

    def said(self, label: str) -> list[str]:
        return [text for each, text in self.details if each == label]

    @property
    def world_size(self) -> int:
        match = _OF_ALL.match(self.summary)
        return min(int(match[1]), MOST_RANKS) if match else 0

    @property
    def awaited_call(self) -> str:
        """The witness read the source line, which the rank's own stack lacks."""
        match = _WAITS_IN.match(self.summary)
        return match[1] if match else ""

    def findings(self) -> list[Finding]:
        if not self.summary or self.state == "ready" or self.world_size:
            return []
        summary = _ALSO.sub("", self.summary) if self.details or "; also " in self.summary else self.summary
        found = [Finding("", [], [], summary, [], "", self.provisional)]
        for label, text in self.details:
            last = found[-1]
            if label == "also" and len(found) < _MOST_FINDINGS:
                found.append(Finding("", [], [], text, [], "", self.provisional))
            elif label == "process":
                last.processes = _process_in(text, last.culprits)
            elif label == "culprit":
                last.culprits, last.processes = ranks_in(text), _process_in(text, [])
                last.idle_sec = 0.0 if self.repeated else culprit_in(text)[3]
            elif label == "cause":
                last.cause, _, evidence = text.partition(": ")
                last.evidence.insert(0, evidence)
            elif label == "waiting":
                last.waiting, last.waiting_in = ranks_in(text), text.split("; ")
            elif label == "next":
                last.next_step = text
            elif label in ("evidence", "last"):
                last.evidence.append(text)
        return [_completed(each) for each in found]


def _process_in(text: str, helped: list[int]) -> list[ProcessName]:
    """The process that is not a rank with which `text` begins, if any. A record names only the first."""
    if (match := _PROCESS.match(text)) is None:
        return []
    return [ProcessName(int(match["pid"]), match["host"] or "", match["role"], next(iter(helped), None))]


def _completed(finding: Finding) -> Finding:
    """Adds what the summary shows, for a record whose other lines are not in the log."""
    finding.next_step = finding.next_step or "look for this record's other lines, which are not in the log"
    finding.inferred = finding.summary.endswith(INFERRED)
    if not re.fullmatch(r"[a-z_]+", finding.cause):
        causes = (cause for cause, words in _CAUSE_OF_SUMMARY.items() if re.match(words, finding.summary))
        finding.cause = next(causes, "unknown")
        if (
            not finding.culprits
            and finding.cause != "unknown"
            and not _ENDED_FROM_OUTSIDE.match(finding.summary)
        ):
            finding.culprits = ranks_in(finding.summary.removeprefix("the threads of ").partition("; ")[0])
            finding.processes = finding.processes or _process_in(finding.summary, finding.culprits)
    finding.process_focus = [0] * len(finding.processes)
    return finding


def quote_of(finding: Finding, rank: int) -> Quote:
    """For a finding in that rank's own record. Rates and ages do not tell slow ranks apart."""
    cause = cast(Cause, finding.cause if finding.cause in CAUSES else "straggler")
    gist = "" if CAUSES[cause] == "progressing" else finding.summary.replace(f"rank {rank}", "", 1)
    sleeps = any(line.startswith("it sleeps in ") for line in finding.evidence[:1])
    holder = _HOLDER.search(finding.summary)
    return Quote(finding, cause, f"{cause} {gist}", int(holder[1]) if holder else 0, sleeps)


def culprit_in(text: str) -> tuple[str, int, tuple[str, ...], float]:
    """The host, pid, phase and idle time in a `culprit` line."""
    who = _CULPRIT.match(text) or _PROCESS.match(text)
    end = who and _CULPRIT_END.fullmatch(text, who.end())
    if not who or not end:
        return "", 0, (), 0.0
    phase = tuple(end["phase"].split(" > ")) if end["phase"] else ()
    return who["host"] or "", int(who["pid"] or 0), phase, float(end["idle"] or 0)
