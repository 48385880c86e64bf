"""From what a reader has kept to one snapshot for each rank."""

from __future__ import annotations

from msgspec import Struct

from .._base.formatting import rank_list
from .._model.evidence import Snapshot, Span, Stack, Thread
from .._model.report import CAUSES, Finding
from .formats import TRACEBACK, rank_numbers
from .numbering import ProcessDump, dumps_of, number
from .processes import Trace
from .reader import Reader
from .records import ASKED_TO_END, MOST_RANKS, Record, culprit_in, ranks_in

_LIVENESS = {"died": "dead", "stopped": "stopped", "gil_held": "frozen", "unreachable": "unreachable"}


class Merged(Struct):
    snapshots: list[Snapshot]  # The whole roster. A rank of which the log says nothing is `unseen`.
    witnessed: dict[int, Finding]  # What a rank's own witness concluded.
    monitor: Record | None  # The monitor's last word, unless dumps have overtaken it.
    notes: list[str]


class _Threads:
    """Keeps each distinct stack once."""

    def __init__(self) -> None:
        self._stacks: dict[Stack, Stack] = {}

    def of(self, traces: list[Trace]) -> tuple[Thread, ...]:
        threads: list[Thread] = []
        for trace in sorted(traces, key=lambda each: (each.name != "MainThread", not each.is_main)):
            stack = trace.stack
            name = trace.name or ("MainThread" if trace.is_main else f"Thread {trace.ident}".strip())
            thread = Thread(name, self._stacks.setdefault(stack, stack), lead=trace.is_main and not threads)
            if trace.call:
                thread.facts["call"] = trace.call
            # initwatch's own records, which have no thread ids, are written in one piece.
            if not trace.headed or (trace.style == TRACEBACK and (trace.ident or trace.fragile)):
                thread.facts["top"] = "may be cut off"
            threads.append(thread)
        return tuple(threads)


def _mark(seen: Snapshot, finding: Finding) -> None:
    if finding.cause == "never_started":
        return
    seen.liveness = _LIVENESS.get(finding.cause, "alive")  # type: ignore[assignment]
    if finding.cause == "failed":
        seen.stage = "failed"


def _take_record(seen: Snapshot, record: Record, witnessed: dict[int, Finding]) -> None:
    seen.elapsed_sec, seen.quiet_sec, seen.phase = record.elapsed, record.quiet, record.phase
    seen.status = tuple(record.said("status"))
    # When a phase began is not logged, only that the rank has been in it since its last checkpoint.
    seen.spans = tuple(Span(name, max(record.elapsed - record.quiet, 0.0)) for name in record.phase)
    if record.resumed:
        summary = f"rank {seen.rank} has made progress again since it logged its stacks"
        witnessed[seen.rank] = Finding("slow", [seen.rank], [], summary, [summary], "wait")
    elif call := record.awaited_call:
        seen.threads = seen.threads or (Thread("MainThread", lead=True),)
        seen.threads[0].facts["call"] = call
    elif (found := record.findings()) and found[0].cause != "unknown":
        witnessed[seen.rank], found[0].culprits = found[0], [seen.rank]
        _mark(seen, found[0])


def _take_monitor(record: Record, reader: Reader, ranks: dict[int, Snapshot], threads: _Threads) -> None:
    def rank(number: int) -> Snapshot:
        return ranks.get(number) or ranks.setdefault(number, Snapshot(number))

    for text, traces in reader.merged.items():
        shared = threads.of([trace for trace in traces if trace.frames])
        for each in rank_numbers(text, MOST_RANKS):
            own = rank(each).threads  # The monitor's have source lines, but are only some of the threads.
            rank(each).threads = shared + tuple(t for t in own if all(t.name != s.name for s in shared))
    findings = record.findings()
    for finding in findings:
        for each in finding.waiting:
            rank(each)
        for each in finding.culprits:
            if each not in ranks:
                rank(each).liveness = "unseen"
            _mark(rank(each), finding)
    for text in record.said("culprit"):
        host, pid, phase, _ = culprit_in(text)
        for each in ranks_in(text):
            seen = rank(each)
            seen.host, seen.pid, seen.phase = host or seen.host, pid or seen.pid, phase or seen.phase
    for each in [*ranks] if record.state == "ready" else ranks_in("; ".join(record.said("ready"))):
        seen = rank(each)
        seen.stage, seen.liveness, seen.phase = "ready", "alive", ()
        seen.spans, seen.elapsed_sec = (), 0.0  # Its own record says nothing of how the startup went on.
    if record.world_size:
        ranks.setdefault(record.world_size - 1, Snapshot(record.world_size - 1, liveness="unseen"))


def _keep_first_ending(witnessed: dict[int, Finding]) -> None:
    """The others were ended by the launcher, or lost a peer. `witnessed` is in the order of the log."""
    gone = [rank for rank, each in witnessed.items() if CAUSES[each.cause] == "failed"]
    gone.sort(key=lambda rank: bool(ASKED_TO_END.search(witnessed[rank].summary)))
    for rank in gone[1:]:
        del witnessed[rank]
    if gone[1:]:
        witnessed[gone[0]].evidence.append(f"{rank_list(gone[1:])} ended or raised too")


def _monitor_stands(reader: Reader, dumps: list[ProcessDump]) -> bool:
    record = reader.monitor
    if record is None or not dumps:
        return record is not None
    later = [dump for dump in dumps if dump.order > reader.monitor_order]
    if record.state in ("ready", "failed"):  # What follows is a hang after the startup, or another run.
        return not later or (record.state == "failed" and all(dump.record is None for dump in later))
    if any(dump.record is not None and dump.record.state == "failed" for dump in later):
        return False
    return bool(record.details) or (bool(record.findings()) and not any(dump.threads for dump in dumps))


def merge(reader: Reader) -> Merged:
    dumps = [dump for process in reader.processes.by_origin.values() for dump in dumps_of(process)]
    notes = number(dumps, reader.global_ranks)
    ranks: dict[int, Snapshot] = {}
    witnessed: dict[int, Finding] = {}
    threads = _Threads()
    telling = [dump for dump in dumps if dump.rank is not None and (dump.threads or dump.record)]
    for dump in sorted(telling, key=lambda each: each.order):
        assert dump.rank is not None
        seen = ranks.get(dump.rank) or Snapshot(dump.rank)
        if dump.pid and seen.pid and dump.pid != seen.pid:  # A restart.
            seen = Snapshot(dump.rank)
            witnessed.pop(dump.rank, None)
        ranks[dump.rank] = seen
        seen.host, seen.pid = dump.told("place") or seen.host, dump.pid or seen.pid
        if dump.threads and (dump.threads[0].headed or not seen.threads):
            before, seen.threads = seen.threads, threads.of(dump.threads)
            if before and before[0].frames and before[0].frames[-1].line != seen.threads[0].frames[-1].line:
                witnessed.pop(dump.rank, None)  # It has moved since.
            elif before and "call" in before[0].facts:
                seen.threads[0].facts["call"] = before[0].facts["call"]
        if dump.record is not None:
            witnessed.pop(dump.rank, None)
            _take_record(seen, dump.record, witnessed)
    _keep_first_ending(witnessed)
    raised = [dump for dump in dumps if dump.traceback is not None and dump.rank is not None]
    for dump in sorted(raised, key=lambda each: each.rank in ranks)[:3]:
        assert dump.traceback is not None
        notes.append(f"rank {dump.rank} also logged an exception: {dump.traceback.exception}")
    monitor = reader.monitor if _monitor_stands(reader, telling) else None
    if monitor is not None:
        _take_monitor(monitor, reader, ranks, threads)
    if reader.folded:
        notes.append("Ray folded repeated lines, so stacks may be missing or partial: set RAY_DEDUP_LOGS=0")
    if reader.processes.dropped:
        notes.append("the log holds more dumps than fit in memory, so the earliest were left out")
    roster = range(max(ranks, default=-1) + 1)
    return Merged(
        [ranks.get(at) or Snapshot(at, liveness="unseen") for at in roster], witnessed, monitor, notes
    )
