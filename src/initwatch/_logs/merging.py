"""From what a reader has kept to one snapshot for each rank."""

from __future__ import annotations

from itertools import takewhile

from msgspec import Struct

from .._base.formatting import rank_list
from .._model.evidence import Liveness, NativeFrame, Snapshot, Span, Stack, Thread
from .._model.logged import LogEvidence, LoggedRank, LogLine
from .._model.report import CAUSES, Finding, Quote
from .._waits.from_native import matching_rule, telling
from . import torchrun
from .dumps import ProcessDump, dumps_of, with_captions_expanded, without_mixed_stacks
from .evidence import drop_other_lines, has_signs_of_a_job, take_facts
from .facts import Waited
from .formats import DEBUGGER, TRACEBACK, rank_numbers
from .numbering import number
from .partial import cut_off
from .processes import Trace
from .reader import Reader
from .records import ASKED_TO_END, MOST_RANKS, Record, culprit_in, quote_of, ranks_in

_LIVENESS: dict[str, Liveness] = {
    "died": "dead",
    "stopped": "stopped",
    "gil_held": "frozen",
    "unreachable": "unreachable",
}


class Merged(Struct):
    snapshots: list[Snapshot]  # The whole roster. A rank of which the log says nothing is `unseen`.
    unobserved: set[int]  # Those, and the ranks of which it holds only a part of a dump.
    quotes: dict[int, Quote]  # By rank, what its own witness concluded.
    monitor: Record | None  # The monitor's last record, unless later dumps have outdated it.
    notes: list[str]
    processes: list[Snapshot]  # Those that are not ranks and that the monitor's record blames.
    log: LogEvidence | None  # None if the log has no sign of a job with ranks.


def _main_first(traces: list[Trace]) -> list[Trace]:
    return sorted(traces, key=lambda each: (each.name != "MainThread", not each.is_main))


def _frames_of(trace: Trace) -> tuple[Stack, tuple[NativeFrame, ...]]:
    """With the native frames that matter. Of a debugger's, those inside a known wait come and go, and are dropped."""
    if trace.style != DEBUGGER:
        return trace.stack, telling(tuple(reversed(trace.native))) or tuple(trace.native[:1])
    inner = [*takewhile(lambda frame: "PyEval_EvalFrame" not in frame.function, trace.frames)]
    native = tuple(NativeFrame(each.file, each.function.strip("?")) for each in reversed(inner))
    if match := matching_rule(native):
        return trace.stack[: len(trace.frames) - len(inner) + match[1] + 1], (native[match[1]],)
    return trace.stack, ()


class _Threads:
    """Keeps each distinct stack once."""

    def __init__(self) -> None:
        self._stacks: dict[Stack, Stack] = {}
        self.may_lack_top: dict[int, Thread] = {}  # By id(), threads whose innermost frames may be cut off.

    def of(self, traces: list[Trace]) -> tuple[Thread, ...]:
        threads: list[Thread] = []
        for trace in _main_first(traces):
            stack, native = _frames_of(trace)
            name = trace.name or ("MainThread" if trace.is_main else f"Thread {trace.ident}".strip())
            thread = Thread(name, self._stacks.setdefault(stack, stack), lead=trace.is_main and not threads)
            thread.native = native
            # initwatch's own records, which have no thread ids, are written in one piece.
            is_open = trace.style == TRACEBACK and (trace.ident or trace.fragile) and not trace.exception
            if not trace.headed or is_open:
                self.may_lack_top[id(thread)] = thread
            threads.append(thread)
        return tuple(threads)


def _mark(snapshot: Snapshot, finding: Finding) -> None:
    if finding.cause == "never_started":
        return
    snapshot.liveness = _LIVENESS.get(finding.cause, "alive")
    if finding.cause == "failed":
        snapshot.stage = "failed"


def _take_record(snapshot: Snapshot, record: Record, quotes: dict[int, Quote]) -> None:
    snapshot.elapsed_sec, snapshot.quiet_sec, snapshot.phase = record.elapsed, record.quiet, record.phase
    snapshot.status = tuple(record.said("status"))
    # When a phase began is not logged, only that the rank has been in it since its last checkpoint.
    snapshot.spans = tuple(Span(name, max(record.elapsed - record.quiet, 0.0)) for name in record.phase)
    if record.resumed:
        summary = f"rank {snapshot.rank} has made progress again since it logged its stacks"
        quotes[snapshot.rank] = Quote(Finding("slow", [], [], summary, [summary], "wait"), "slow")
    elif call := record.awaited_call:
        snapshot.threads = snapshot.threads or (Thread("MainThread", lead=True),)
        snapshot.threads[0].call = call
    elif (found := record.findings()) and found[0].cause != "unknown":
        quotes[snapshot.rank] = quote_of(found[0], snapshot.rank)
        _mark(snapshot, found[0])


class _Roster(dict[int, Snapshot]):
    def __missing__(self, rank: int) -> Snapshot:
        return self.setdefault(rank, Snapshot(rank))


def _take_findings(record: Record, ranks: _Roster) -> None:
    for finding in record.findings():
        ranks.update({rank: ranks[rank] for rank in finding.waiting})
        for rank in finding.culprits:
            _mark(ranks.setdefault(rank, Snapshot(rank, liveness="unseen")), finding)
    for text in record.said("culprit"):
        host, pid, phase, _ = culprit_in(text)
        for snapshot in map(ranks.__getitem__, ranks_in(text)):
            snapshot.host, snapshot.pid, snapshot.phase = (
                host or snapshot.host,
                pid or snapshot.pid,
                phase or snapshot.phase,
            )


def _take_monitor(record: Record, reader: Reader, ranks: _Roster, threads: _Threads) -> None:
    for text, traces in reader.merged.items():
        if isinstance(text, int):
            continue
        shared = threads.of([trace for trace in traces if trace.frames])
        names = {thread.name for thread in shared}
        for snapshot in map(ranks.__getitem__, rank_numbers(text, MOST_RANKS)):
            # The monitor's stacks have source lines, but are only some of the threads.
            snapshot.threads = shared + tuple(
                thread for thread in snapshot.threads if thread.name not in names
            )
    _take_findings(record, ranks)
    for rank in [*ranks] if record.state == "ready" else ranks_in("; ".join(record.said("ready"))):
        snapshot = ranks[rank]
        snapshot.stage, snapshot.liveness, snapshot.phase = "ready", "alive", ()
        # Its own record says nothing of how the startup went on.
        snapshot.spans, snapshot.elapsed_sec = (
            (),
            0.0,
        )
    if record.world_size:
        ranks.setdefault(record.world_size - 1, Snapshot(record.world_size - 1, liveness="unseen"))


def _blamed_processes(record: Record, reader: Reader, threads: _Threads) -> list[Snapshot]:
    phases = {pid: phase for _, pid, phase, _ in map(culprit_in, record.said("culprit"))}
    return [
        Snapshot(
            -1 if name.rank is None else name.rank,
            host=name.host,
            pid=name.pid,
            role=name.role,
            phase=phases.get(name.pid, ()),
            threads=threads.of([trace for trace in reader.merged.get(name.pid, ()) if trace.frames]),
        )
        for finding in record.findings()
        for name in finding.processes
    ]


def _keep_first_ending(quotes: dict[int, Quote]) -> None:
    """The others were ended by the launcher, or lost a peer. `quotes` is in the order of the log."""
    gone = [rank for rank, each in quotes.items() if CAUSES[each.cause] == "failed"]
    gone.sort(key=lambda rank: bool(ASKED_TO_END.search(quotes[rank].finding.summary)))
    for rank in gone[1:]:
        del quotes[rank]
    if gone[1:]:
        quotes[gone[0]].finding.evidence.append(f"{rank_list(gone[1:])} ended or raised too")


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


def _take_dump(dump: ProcessDump, snapshot: Snapshot, quotes: dict[int, Quote], threads: _Threads) -> None:
    snapshot.host, snapshot.pid = dump.origin_value("place") or snapshot.host, dump.pid or snapshot.pid
    if dump.threads and (dump.threads[0].headed or not snapshot.threads):
        before, snapshot.threads = snapshot.threads, threads.of(dump.threads)
        if before and before[0].frames and before[0].frames[-1].line != snapshot.threads[0].frames[-1].line:
            quotes.pop(snapshot.rank, None)  # It has moved since.
        elif before and before[0].call:
            snapshot.threads[0].call = before[0].call
    if dump.record is not None:
        quotes.pop(snapshot.rank, None)
        _take_record(snapshot, dump.record, quotes)


def _take_stop(dump: ProcessDump, dumped_at: LogLine | None) -> None:
    """A traceback stands for a dump, unless the rank has dumped its stacks since, and so had caught the error."""
    trace, line = dump.stops[-1]
    is_caught = dumped_at is not None and line.is_before(dumped_at)
    if is_caught or trace.is_interrupt:
        dump.facts = [fact for fact in dump.facts if not isinstance(fact, Waited)]
    if not (is_caught or trace.is_mixed):
        trace.name, dump.threads = "MainThread", [trace]


def _numbered_dumps(reader: Reader) -> tuple[list[ProcessDump], list[str]]:
    """Of the job's last attempt, with notes for the user."""
    dumps = [dump for process in reader.processes.by_origin.values() for dump in dumps_of(process)]
    notes: list[str] = []
    drop_other_lines(dumps)
    ended, replaced = torchrun.endings(dumps, reader.offsets, notes)
    ends = {line.file: line for line in sorted(replaced, key=lambda line: line.number)}
    for dump in dumps if ends else ():
        dump.facts = [
            fact for fact in dump.facts if not fact.line.is_before(ends.get(fact.line.file, fact.line))
        ]
        dump.stops = [stop for stop in dump.stops if not stop[1].is_before(ends.get(stop[1].file, stop[1]))]
    dumps = [*with_captions_expanded(without_mixed_stacks(dumps)), *ended]
    notes += number(dumps, reader.offsets)
    dumped_at = {dump.rank: dump.threads[0].top for dump in dumps if dump.threads}
    for dump in dumps:
        if dump.stops and dump.rank is not None:
            _take_stop(dump, dumped_at.get(dump.rank))
    return dumps, [*dict.fromkeys(notes)]


def _notes(reader: Reader, dumps: list[ProcessDump], ranks: _Roster) -> list[str]:
    raised = [(dump.rank, dump.exception) for dump in dumps if dump.exception and dump.rank is not None]
    raised = [(rank, text) for rank, text in raised if not (rank in ranks and ranks[rank].failure)]
    raised.sort(key=lambda each: each[0] in ranks and bool(ranks[each[0]].threads))
    notes = [f"rank {rank} also logged an exception: {text}" for rank, text in raised[:3]]
    if any(dump.is_mixed for dump in dumps):
        notes.append(
            "stacks are left out in which several processes' lines are mixed, with no prefix to part them"
        )
    if reader.folded:
        notes.append("Ray folded repeated lines, so stacks may be missing or partial: set RAY_DEDUP_LOGS=0")
    if reader.processes.dropped:
        notes.append("the log holds more dumps than fit in memory, so the earliest were left out")
    return notes


def merge(reader: Reader) -> Merged:
    dumps, notes = _numbered_dumps(reader)
    ranks, threads, log = _Roster(), _Threads(), LogEvidence(has_several_files=reader.files > 1)
    quotes: dict[int, Quote] = {}
    with_stacks = [dump for dump in dumps if dump.rank is not None and (dump.threads or dump.record)]
    for dump in sorted(
        with_stacks, key=lambda each: (bool(each.stops and each.threads == [each.stops[-1][0]]), each.order)
    ):
        assert dump.rank is not None
        if dump.pid and ranks[dump.rank].pid not in (0, dump.pid):  # A restart.
            del ranks[dump.rank]
            quotes.pop(dump.rank, None)
        _take_dump(dump, ranks[dump.rank], quotes, threads)
        if dump.threads:
            log.ranks[dump.rank] = LoggedRank(stack_lines=[trace.top for trace in _main_first(dump.threads)])
    _keep_first_ending(quotes)
    monitor = (
        reader.monitor if _monitor_stands(reader, [dump for dump in with_stacks if not dump.stops]) else None
    )
    has_signs, size = has_signs_of_a_job(dumps), 0
    if monitor is not None:
        _take_monitor(monitor, reader, ranks, threads)
    elif has_signs:
        size = take_facts(
            dumps, ranks, log, reader.end_times, is_whole=not (reader.folded or reader.processes.dropped)
        )
    notes += [*log.notes, *_notes(reader, dumps, ranks)]
    size = max(size, max(ranks, default=-1) + 1)
    snapshots = [ranks.get(at) or Snapshot(at, liveness="unseen") for at in range(size)]
    unobserved = {snapshot.rank for snapshot in snapshots if not snapshot.threads}
    unobserved |= cut_off(ranks.values(), lambda thread: id(thread) in threads.may_lack_top)
    unobserved -= {rank for rank, each in log.ranks.items() if each.wait or not ranks[rank].threads}
    processes = _blamed_processes(monitor, reader, threads) if monitor is not None else []
    evidence = log if has_signs or snapshots else None
    return Merged(snapshots, unobserved - quotes.keys(), quotes, monitor, notes, processes, evidence)
