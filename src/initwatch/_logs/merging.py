"""From what a reader has kept to one snapshot for each rank."""

from __future__ import annotations

from msgspec import Struct

from .._model.evidence import Snapshot
from .._model.logged import LogEvidence, LoggedRank, LogLine
from .._model.report import Quote
from . import torchrun
from .dumps import ProcessDump, dumps_of, with_captions_expanded, without_mixed_stacks
from .evidence import drop_needless_unknown_lines, has_signs_of_a_job, take_facts
from .facts import Waited
from .from_records import blamed_processes, keep_first_ending, monitor_stands, take_monitor, take_record
from .numbering import number
from .partial import cut_off
from .reader import Reader
from .records import Record
from .snapshots import Snapshots, Threads, main_first


class Merged(Struct):
    snapshots: list[Snapshot]  # The whole roster. A rank of which the log says nothing is `unseen`.
    unobserved: set[int]  # Those, and the ranks of which it holds only a part of a dump.
    quotes: dict[int, Quote]  # By rank, what its own witness concluded.
    monitor: Record | None  # The monitor's last record, unless later dumps have outdated it.
    notes: list[str]
    processes: list[Snapshot]  # Those that are not ranks and that the monitor's record blames.
    log: LogEvidence | None  # None if the log has no sign of a job with ranks.


def _take_dump(dump: ProcessDump, snapshot: Snapshot, quotes: dict[int, Quote], threads: Threads) -> None:
    snapshot.host, snapshot.pid = dump.origin_value("place") or snapshot.host, dump.pid or snapshot.pid
    if dump.threads and (dump.threads[0].headed or not snapshot.threads):
        before, snapshot.threads = snapshot.threads, threads.of(dump.threads)
        if before and before[0].frames and before[0].frames[-1].line != snapshot.threads[0].frames[-1].line:
            quotes.pop(snapshot.rank, None)  # It has moved since.
        elif before and before[0].call:
            snapshot.threads[0].call = before[0].call
    if dump.record is not None:
        quotes.pop(snapshot.rank, None)
        take_record(snapshot, dump.record, quotes)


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
    drop_needless_unknown_lines(dumps)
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


def _notes(reader: Reader, dumps: list[ProcessDump], ranks: Snapshots) -> list[str]:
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
    ranks, threads, log = Snapshots(), Threads(), LogEvidence(has_several_files=reader.files > 1)
    quotes: dict[int, Quote] = {}
    with_stacks = [dump for dump in dumps if dump.rank is not None and (dump.threads or dump.record)]
    for dump in sorted(with_stacks, key=lambda each: (each.is_from_a_traceback, each.order)):
        assert dump.rank is not None
        if dump.pid and ranks[dump.rank].pid not in (0, dump.pid):  # A restart.
            del ranks[dump.rank]
            quotes.pop(dump.rank, None)
        _take_dump(dump, ranks[dump.rank], quotes, threads)
        if dump.threads:
            log.ranks[dump.rank] = LoggedRank(stack_lines=[trace.top for trace in main_first(dump.threads)])
    keep_first_ending(quotes)
    monitor = (
        reader.monitor if monitor_stands(reader, [dump for dump in with_stacks if not dump.stops]) else None
    )
    has_signs, size = has_signs_of_a_job(dumps), 0
    if monitor is not None:
        take_monitor(monitor, reader, ranks, threads)
    elif has_signs:
        size = take_facts(
            dumps, ranks, log, reader.end_times, is_whole=not (reader.folded or reader.processes.dropped)
        )
    if monitor is None and (outdated := reader.monitor) and outdated.state in ("stalled", "failed"):
        notes.append(f"earlier in the log: {outdated.first_line}")
    notes += [*log.notes, *_notes(reader, dumps, ranks)]
    size = max(size, max(ranks, default=-1) + 1)
    snapshots = [ranks.get(at) or Snapshot(at, liveness="unseen") for at in range(size)]
    unobserved = {snapshot.rank for snapshot in snapshots if not snapshot.threads}
    unobserved |= cut_off(ranks.values(), lambda thread: id(thread) in threads.may_lack_top)
    unobserved -= {rank for rank, each in log.ranks.items() if each.wait or not ranks[rank].threads}
    processes = blamed_processes(monitor, reader, threads) if monitor is not None else []
    evidence = log if has_signs or snapshots else None
    return Merged(snapshots, unobserved - quotes.keys(), quotes, monitor, notes, processes, evidence)
