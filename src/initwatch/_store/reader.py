"""Reads a report folder back, from whichever of its files a kill has left whole.

The monitor writes report.json first, so that is the last word. details.json adds the stacks, and
events.jsonl every phase. Either may be older than it, or even of an earlier run.
"""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct, structs

from .._base.settings import MOST_RANKS
from .._model.evidence import Exit, Liveness, Snapshot, Span
from .._model.report import CAUSES, FORMAT, Finding, Report, State
from .layout import DETAILS, EVENTS, FILES, OLDER_EVENTS, REPORT
from .writer import Details

LARGEST_FILE = 1 << 29
_T = TypeVar("_T")


class Unusable(ValueError):
    """Its text says why."""


class _Rank(Struct):
    rank: int
    host: str | None = None
    pid: int | None = None
    liveness: Liveness = "alive"
    phase: tuple[str, ...] = ()
    ready: bool = False


class _Told(Struct):
    cause: str
    summary: str = ""
    culprits: list[int] = []
    waiting: list[int] = []
    evidence: list[str] = []
    next_step: str = "read the monitor's log, which has the whole report"
    provisional: bool = False

    def finding(self) -> Finding:
        return Finding(**structs.asdict(self))


class _Public(Struct):
    state: State
    elapsed_sec: float
    world_size: int
    findings: list[_Told]
    ranks: list[_Rank]
    notes: list[str] = []


class _Event(Struct):
    event: str
    at: float = 0.0
    format: int = FORMAT
    rank: int = -1
    host: str = ""
    pid: int = 0
    name: str = ""
    sec: float = 0.0
    status: int | None = None
    signal: str = ""
    oom: bool = False
    awaits_url: bool = False
    world_size: int | None = None
    state: State = "starting"
    findings: list[_Told] = []


def _check_format(number: object, path: Path) -> None:
    if isinstance(number, int) and number > FORMAT:
        raise Unusable(
            f"{path} is in format {number}, and this initwatch reads up to {FORMAT}: upgrade initwatch"
        )


def _is_sound(report: Report) -> bool:
    times = [report.elapsed_sec]
    for seen in report.snapshots:
        times += (seen.armed_sec, seen.elapsed_sec, seen.ready_sec or 0.0, seen.ending_sec or 0.0)
        times += (time for span in seen.spans for time in (span.start, span.end or 0.0))
    return (
        0 <= report.world_size <= MOST_RANKS
        and all(abs(time) < 1e10 for time in times)
        and all(each.cause in CAUSES and min(each.focus.values(), default=0) >= 0 for each in report.findings)
    )


def _bytes(path: Path) -> bytes:
    if path.stat().st_size > LARGEST_FILE:
        raise Unusable(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MB")
    data = path.read_bytes()
    encoding = json.detect_encoding(data)  # It may have been through an editor, or PowerShell.
    return data if encoding == "utf-8" else data.decode(encoding, "replace").encode()


class _Version(Struct):
    format: int


def _decode(path: Path, kind: type[_T]) -> _T:
    data = _bytes(path)
    try:
        _check_format(msgspec.json.decode(data, type=_Version).format, path)
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError):
        # A paste may have a fence around it. And `json` takes lone surrogates, which paths may hold.
        loose = json.loads(data[max(data.find(b"{"), 0) :].rstrip(b"`\r\n ").decode(errors="replace"))
        _check_format(msgspec.convert(loose, _Version).format, path)
        return msgspec.convert(loose, kind)


def _public(path: Path) -> Report:
    public = _decode(path, _Public)
    snapshots = [
        Snapshot(
            each.rank, each.host or "", each.pid or 0, liveness=each.liveness, phase=each.phase,
            stage="ready" if each.ready else "starting",
        )
        for each in public.ranks
    ]  # fmt: skip
    findings = [each.finding() for each in public.findings]
    return Report(public.state, public.elapsed_sec, public.world_size, findings, snapshots, public.notes)


def _details(path: Path) -> Report:
    return _decode(path, Details).whole()


class _Replay:
    """The last run in the events."""

    def __init__(self) -> None:
        self.runs = 0
        self._begin()

    def _begin(self) -> None:
        self._ranks: dict[int, Snapshot] = {}
        self._spans: dict[int, list[Span]] = defaultdict(list)
        self._verdict: _Event | None = None
        self._size, self._last = 0, 0.0
        self._awaits_url = False
        self.torn = 0

    def take(self, event: _Event) -> None:
        if event.event == "start":
            self.runs += 1
            self._begin()
            self._awaits_url = event.awaits_url
        self._last, self._size = max(self._last, event.at + event.sec), event.world_size or self._size
        if event.event == "verdict":
            self._verdict = event
        if not 0 <= event.rank < MOST_RANKS:
            return
        if event.event == "armed":
            self._ranks[event.rank] = Snapshot(event.rank, event.host, event.pid, armed_sec=event.at)
            self._spans.pop(event.rank, None)
        seen = self._ranks.get(event.rank) or self._ranks.setdefault(event.rank, Snapshot(event.rank))
        since = event.at - seen.armed_sec
        seen.elapsed_sec = max(seen.elapsed_sec, since + event.sec)
        if event.event == "phase":
            self._spans[event.rank].append(Span(event.name, since, since + event.sec))
        elif event.event == "ready":
            seen.stage, seen.ready_sec = "ready", since
        elif event.event == "failed":
            seen.stage = "failed"
        elif event.event == "exited":
            seen.liveness, seen.exit = "dead", Exit(event.status, event.signal, event.oom)

    def report(self) -> Report:
        if not self.runs and not self._ranks and self._verdict is None:
            raise ValueError("no line is an event")
        verdict = self._verdict or _Event("verdict")
        named = [rank for each in verdict.findings for rank in each.culprits]
        size = min(self._size or 1 + max((*self._ranks, *named), default=-1), MOST_RANKS)
        for rank, spans in self._spans.items():
            self._ranks[rank].spans = tuple(spans)
        snapshots = [self._ranks.get(rank) or Snapshot(rank, liveness="unseen") for rank in range(size)]
        findings = [each.finding() for each in verdict.findings]
        for each in findings:
            liveness = {"stopped": "stopped", "gil_held": "frozen", "unreachable": "unreachable"}.get(
                each.cause
            )
            for rank in each.culprits if liveness else ():
                if rank in self._ranks:
                    self._ranks[rank].liveness = liveness  # type: ignore[assignment]
        report = Report(verdict.state, self._last, size, findings, snapshots)
        all_ready = all(seen.stage == "ready" for seen in snapshots)
        if self._size and verdict.state == "starting" and all_ready and not self._awaits_url:
            report.state = "ready"
        return report


def _events(path: Path) -> Report:
    replay, decode = _Replay(), msgspec.json.Decoder(_Event).decode
    for each in filter(Path.is_file, (path.with_name(OLDER_EVENTS), path)):
        for line in filter(bytes.strip, _bytes(each).splitlines()):
            try:
                event = decode(line)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                replay.torn += 1
                continue
            _check_format(event.format, each)
            replay.take(event)
    report = replay.report()
    if replay.runs > 1:
        report.notes.append(f"{path.name} holds {replay.runs} runs; this is the last")
    if replay.torn:
        report.notes.append(f"{replay.torn} line{'s' * (replay.torn > 1)} of {path.name} could not be read")
    return report


def _same_processes(report: Report, other: Report) -> list[tuple[Snapshot, Snapshot]]:
    theirs = {(seen.rank, seen.host, seen.pid): seen for seen in other.snapshots if seen.pid}
    pairs = ((seen, theirs.get((seen.rank, seen.host, seen.pid))) for seen in report.snapshots)
    return [(seen, twin) for seen, twin in pairs if twin is not None]


def _is_newer(events: Report, details: Report) -> bool:
    """The events have a verdict that details.json lacks, or are of a later run."""
    gists = [(each.state, [(f.cause, f.culprits) for f in each.findings]) for each in (events, details)]
    if not _same_processes(events, details):
        return any(seen.pid for seen in events.snapshots)
    return gists[0] != gists[1] and events.elapsed_sec > details.elapsed_sec


def _with_details(report: Report, details: Report) -> Report:
    if details.to_dict() == report.to_dict():
        return details
    age = max(report.elapsed_sec - details.elapsed_sec, 0.0)
    older = {id(seen): twin for seen, twin in _same_processes(report, details)}
    report.snapshots = [
        structs.replace(
            twin, liveness=seen.liveness, phase=seen.phase, stacks_age=twin.stacks_age + age,
            stage="ready" if seen.stage == "ready" else twin.stage,
            spans=tuple(span for span in twin.spans if span.end is not None or span.name in seen.phase),
        )
        if (twin := older.get(id(seen)))
        else seen
        for seen in report.snapshots
    ]  # fmt: skip
    return report


def _add_events(report: Report, events: Report) -> None:
    for seen, twin in _same_processes(report, events):
        if not seen.elapsed_sec:  # Nothing but report.json has told of it.
            seen.armed_sec, seen.elapsed_sec = twin.armed_sec, twin.elapsed_sec
            last = max((span.end or 0.0 for span in twin.spans), default=0.0)
            seen.spans = tuple(Span(name, last) for name in seen.phase)
        seen.ready_sec = twin.ready_sec if seen.ready_sec is None else seen.ready_sec
        finished = [span for span in seen.spans if span.end is not None]
        if len(twin.spans) > len(finished):  # The monitor itself keeps only the longest.
            seen.spans = twin.spans + tuple(span for span in seen.spans if span.end is None)


def holds_report(folder: Path) -> bool:
    return any((folder / name).is_file() for name in FILES)


def load(files: dict[str, Path]) -> Report:
    """`files`: by its name in a report folder, where each one is."""
    read: dict[str, Report] = {}
    faults: dict[str, str] = {}
    for name, reader in ((REPORT, _public), (DETAILS, _details), (EVENTS, _events)):
        try:
            if name in files and _is_sound(found := reader(files[name])):
                read[name] = found
            elif name in files:
                faults[name] = "holds values that initwatch never writes"
        except Unusable:
            raise
        except FileNotFoundError:
            faults[name] = "is missing"
        except OSError as error:
            faults[name] = f"cannot be read ({error.strerror})"
        except (ValueError, msgspec.DecodeError, IndexError, RecursionError) as error:
            exists = files[name].exists() or files[name].with_name(OLDER_EVENTS).exists()
            faults[name] = f"is cut short or damaged ({error})" if exists else "is missing"
    trouble = "; ".join(f"{name} {fault}" for name, fault in faults.items())
    if not read:
        raise Unusable(f"no report can be read in {next(iter(files.values())).parent}: {trouble}")
    source, report = next(iter(read.items()))
    if source == DETAILS and EVENTS in read and _is_newer(read[EVENTS], report):
        source, report = EVENTS, read[EVENTS]
        read[EVENTS] = structs.replace(report)
    if source != DETAILS and DETAILS in read:
        report = _with_details(report, read[DETAILS])
    if EVENTS in read:
        _add_events(report, read[EVENTS])
    if source != REPORT and faults:
        report.notes = [*report.notes, f"this is rebuilt from {source}: {trouble}"]
    return report
