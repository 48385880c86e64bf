"""Takes what initwatch's own records say into the ranks' snapshots."""

from __future__ import annotations

from .._base.formatting import rank_list
from .._model.evidence import Liveness, Snapshot, Span, Thread
from .._model.report import CAUSES, Finding, Quote
from .dumps import ProcessDump
from .formats import rank_numbers
from .reader import Reader
from .records import ASKED_TO_END, MOST_RANKS, Record, culprit_in, quote_of, ranks_in
from .snapshots import Snapshots, Threads

_LIVENESS: dict[str, Liveness] = {
    "died": "dead",
    "stopped": "stopped",
    "gil_held": "frozen",
    "unreachable": "unreachable",
}


def _mark(snapshot: Snapshot, finding: Finding) -> None:
    if finding.cause == "never_started":
        return
    snapshot.liveness = _LIVENESS.get(finding.cause, "alive")
    if finding.cause == "failed":
        snapshot.stage = "failed"


def take_record(snapshot: Snapshot, record: Record, quotes: dict[int, Quote]) -> None:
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


def _take_findings(record: Record, ranks: Snapshots) -> None:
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


def take_monitor(record: Record, reader: Reader, ranks: Snapshots, threads: Threads) -> None:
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


def blamed_processes(record: Record, reader: Reader, threads: Threads) -> list[Snapshot]:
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


def keep_first_ending(quotes: dict[int, Quote]) -> None:
    """The others were ended by the launcher, or lost a peer. `quotes` is in the order of the log."""
    gone = [rank for rank, each in quotes.items() if CAUSES[each.cause] == "failed"]
    gone.sort(key=lambda rank: bool(ASKED_TO_END.search(quotes[rank].finding.summary)))
    for rank in gone[1:]:
        del quotes[rank]
    if gone[1:]:
        quotes[gone[0]].finding.evidence.append(f"{rank_list(gone[1:])} ended or raised too")


def monitor_stands(reader: Reader, dumps: list[ProcessDump]) -> bool:
    record = reader.monitor
    if record is None or not dumps:
        return record is not None
    later = [dump for dump in dumps if dump.order > reader.monitor_order]
    if record.state in ("ready", "failed"):  # What follows is a hang after the startup, or another run.
        return not later or (record.state == "failed" and all(dump.record is None for dump in later))
    if any(dump.record is not None and dump.record.state == "failed" for dump in later):
        return False
    return bool(record.details) or (bool(record.findings()) and not any(dump.threads for dump in dumps))
