"""From what a reader has kept to one snapshot for each rank."""

from __future__ import annotations

from msgspec import Struct

from .._base.formatting import rank_list
from .._model.evidence import Liveness, Snapshot, Span, Stack, Thread
from .._model.report import CAUSES, Finding, Quote
from .formats import TRACEBACK, rank_numbers
from .numbering import ProcessDump, dumps_of, number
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


class _Threads:
    """Keeps each distinct stack once."""

    def __init__(self) -> None:
        self._stacks: dict[Stack, Stack] = {}
        self.may_lack_top: dict[int, Thread] = {}  # By id(), threads whose innermost frames may be cut off.

    def of(self, traces: list[Trace]) -> tuple[Thread, ...]:
        threads: list[Thread] = []
        for trace in sorted(traces, key=lambda each: (each.name != "MainThread", not each.is_main)):
            stack = trace.stack
            name = trace.name or ("MainThread" if trace.is_main else f"Thread {trace.ident}".strip())
            thread = Thread(name, self._stacks.setdefault(stack, stack), lead=trace.is_main and not threads)
            thread.call = trace.call if trace.call.startswith("MPI_Init") else trace.call.removeprefix("MPI_")
            # initwatch's own records, which have no thread ids, are written in one piece.
            if not trace.headed or (trace.style == TRACEBACK and (trace.ident or trace.fragile)):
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


def merge(reader: Reader) -> Merged:
    dumps = [dump for process in reader.processes.by_origin.values() for dump in dumps_of(process)]
    notes = number(dumps, reader.global_ranks)
    ranks, threads = _Roster(), _Threads()
    quotes: dict[int, Quote] = {}
    telling = [dump for dump in dumps if dump.rank is not None and (dump.threads or dump.record)]
    for dump in sorted(telling, key=lambda each: each.order):
        assert dump.rank is not None
        if dump.pid and ranks[dump.rank].pid not in (0, dump.pid):  # A restart.
            del ranks[dump.rank]
            quotes.pop(dump.rank, None)
        _take_dump(dump, ranks[dump.rank], quotes, threads)
    _keep_first_ending(quotes)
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
    snapshots = [ranks.get(at) or Snapshot(at, liveness="unseen") for at in range(max(ranks, default=-1) + 1)]
    unobserved = {snapshot.rank for snapshot in snapshots if not snapshot.threads}
    unobserved |= cut_off(ranks.values(), lambda thread: id(thread) in threads.may_lack_top)
    processes = _blamed_processes(monitor, reader, threads) if monitor is not None else []
    return Merged(snapshots, unobserved - quotes.keys(), quotes, monitor, notes, processes)
