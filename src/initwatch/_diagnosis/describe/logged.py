"""Words for what only a log shows, and the log's lines that a finding rests on."""

from __future__ import annotations

from collections import defaultdict

from ..._model.claims import PEER_KINDS
from ..._model.logged import LoggedRank, LogLine
from ..logged import all_waits, logged_of
from ..model import Diagnosis, Group, JobState, ProcessState, by_rank, ranks_of
from .collectives import numbered
from .failures import ended
from .phrases import Words, differences, name_of, names, says, unobserved, who

_MOST_CITED = 5
_COLLECT = "next time, use `initwatch run`, or take `py-spy dump` of each rank while the job hangs"
_VERBS = {"timed_out": "timed out", "lost_peer": "lost a peer"}


def _wait_name(state: ProcessState) -> str:
    return numbered(state) if state.wait.group else name_of(state.wait) or "a wait for other ranks"


def _verb(waits: list[LoggedRank]) -> str:
    """A timeout closes the connections of those who wait with it, so it stands for them too."""
    outcomes = {logged.outcome for logged in waits}
    return next(
        (verb for outcome, verb in _VERBS.items() if outcome in outcomes), "wait" if waits[1:] else "waits"
    )


def _unranked(job: JobState) -> list[str]:
    parties = defaultdict(list)
    for logged in job.log.unranked if job.log else ():
        parties[name_of(logged.wait) if logged.wait else ""].append(logged)
    return [
        f"{'a process' if len(party) == 1 else f'{len(party)} processes'} of unknown rank {_verb(party)} in {name}"
        for name, party in parties.items()
    ]


def _who_waited(group: Group, job: JobState) -> list[str]:
    """`ranks 0-2 timed out in barrier`, the largest party first."""
    parties, one_in_each = defaultdict(list), {state.wait: state for state in group}
    named = {wait: _wait_name(state) for wait, state in one_in_each.items()}
    for state in group:
        parties[named[state.wait]].append(state)
    largest = sorted(parties.items(), key=lambda item: -len(item[1]))[:3]
    ranked = [f"{names(party)} {_verb([*map(logged_of, party)])} in {name}" for name, party in largest]
    return ranked + _unranked(job)[:2]


def _why_absent(absent: Group) -> str:
    absence, snapshot = logged_of(absent[0]).absence, absent[0].snapshot
    it, its = ("each", "each one's") if absent[1:] else ("it", "its")
    if absence == "named":
        return "the error of those who waited says who was missing"
    if absence == "counted":
        return f"{its} own count of collectives stops before that one"
    if snapshot.ended_by:
        return f"{it} logged no such wait, and ran until {snapshot.ended_by} ended it"
    return f"{it} logged no such wait, although the log has the output of its host"


def _behind(found: Diagnosis) -> Words:
    first, others = found.subjects[0], names(found.waiting)
    step = first.snapshot.phase[0] if first.snapshot.phase else ""
    if logged_of(first).absence == "unended":
        summary = f"{names(found.subjects)} began {step} and never finished, while {others} finished"
    else:
        summary = f"{who(found.subjects, 'has', 'have')} not come as far as {others}"
        summary += f": the last step logged is {step or ''.join(first.snapshot.passed[-1:])}"
    fact = "its progress lines stop before the others'; they do not show whether it is stuck or only slow"
    return Words(summary, [fact], f"if it still runs, `initwatch attach PID` shows why; {_COLLECT}")


def not_come(found: Diagnosis, job: JobState) -> Words:
    first = found.subjects[0]
    if logged_of(first).absence in ("unended", "behind"):
        return _behind(found)
    waiters = [state for state in found.waiting if state.wait.kind in PEER_KINDS]
    summary = f"{names(found.subjects)} did not come: {'; '.join(_who_waited(waiters, job)[:2])}"
    step = f"read the last lines of {names(found.subjects)}; {_COLLECT}"
    return Words(summary, [_why_absent(found.subjects)], step)


def cut_off(found: Diagnosis, job: JobState) -> Words:
    store = logged_of(found.subjects[0]).store
    summary = f"{names(found.subjects)} could not connect to the store at {store}, so the group cannot form"
    step = "check its MASTER_ADDR and MASTER_PORT: they must lead from its host to rank 0's"
    return Words(summary, ["the store was there, as the other ranks' lines show"], step)


def _endings(job: JobState) -> list[str]:
    parties = defaultdict(list)
    for snapshot in [*(state.snapshot for state in job.ranks.values()), *job.unobserved]:
        if snapshot.exit and not snapshot.ended_by:
            parties[ended(snapshot.exit)].append(snapshot.rank)
    return [says(ranks, how, how.replace("was", "were")) for how, ranks in parties.items()]


def _phases(job: JobState) -> list[str]:
    parties = defaultdict(list)
    for snapshot in (snapshot for snapshot in job.unobserved if snapshot.phase):
        parties[snapshot.phase[0]].append(snapshot.rank)
    return [f"{says(ranks, 'was', 'were')} last {step}" for step, ranks in parties.items()]


def _what_is_lacking(found: Diagnosis, job: JobState, waiters: Group) -> tuple[str, str]:
    """Why nobody is named, and what to do."""
    if found.related:
        fact = f"{says(ranks_of(found.related), 'was', 'were')} not there, but those are most of the ranks"
        return fact, f"check whether {names(waiters)} alone made a call too many; {_COLLECT}"
    if job.log and job.log.lacks_nccl_start:
        fact = unobserved(job)[0] if job.unobserved else "the log does not show who is behind"
        fact += ": it lacks the start of NCCL's communicators, so some lines cannot be compared between ranks"
        return (
            fact,
            "give every host's log from its start, with NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,COLL",
        )
    if job.unobserved:
        fact, step = unobserved(job)
        return fact, f"{step}; {_COLLECT}"
    if not waiters:
        return "no line says which rank the others waited for", _COLLECT
    if not any(logged_of(state).outcome for state in waiters):
        return "no rank in the log is behind; its lines do not show whether that step has ended", _COLLECT
    fact = "no rank in the log is missing from the wait; it does not show whether the job has more hosts"
    step = (
        "give every host's output; if these are all, suspect the network, and run again with NCCL_DEBUG=INFO"
    )
    return fact, step


def nobody(found: Diagnosis, job: JobState) -> Words:
    """For a log that has more than stacks, and names no culprit."""
    waiters = by_rank(state for state in job.ranks.values() if state.wait.kind in PEER_KINDS)
    seen = _who_waited(waiters, job) or _endings(job) or _phases(job) or ["no line says which rank waited"]
    fact, step = _what_is_lacking(found, job, waiters)
    evidence = [fact, *differences([*(state.snapshot for state in job.ranks.values()), *job.unobserved])[:2]]
    return Words(f"no culprit can be named: {'; '.join(seen[:2])}", evidence, step)


def has_more_than_stacks(job: JobState) -> bool:
    has_stacks = any(state.thread.frames or state.thread.call for state in job.ranks.values())
    has_stacks |= any(snapshot.threads for snapshot in job.unobserved)
    return job.log is not None and (bool(all_waits(job)) or not has_stacks)


def _lines_of(state: ProcessState, found: Diagnosis) -> list[LogLine]:
    logged = logged_of(state)
    if found.mismatch and logged.setting_line:
        return [logged.setting_line]
    return logged.lines or [line for line in logged.stack_lines[state.index :][:1] if line]


def citations(found: Diagnosis, job: JobState) -> list[str]:
    """The lines of the culprits, and then of one rank in each wait."""
    if (log := job.log) is None:
        return []
    culprits = [job.ranks[rank] for rank in found.culprits[:2] if rank in job.ranks]
    waiting = set(found.waiting)
    in_a_wait = (state for state in job.ranks.values() if logged_of(state).wait)
    others = (*found.waiting, *found.subjects, *found.related, *in_a_wait)
    by_wait = {
        (state.wait, logged_of(state).outcome): state for state in reversed(others) if state not in culprits
    }
    witnesses = sorted(
        by_wait.values(), key=lambda state: (state not in waiting, not logged_of(state).awaits)
    )
    cited: dict[LogLine, int | None] = {}
    for states, most in ((culprits, 3 - len(culprits)), (witnesses[:2], 1)):
        for state in states:
            cited.update(dict.fromkeys(_lines_of(state, found)[:most], state.rank))
    rest = [*(line for logged in log.unranked[:1] for line in logged.lines[:1]), *log.remarks]
    unseen = sorted(job.unobserved, key=lambda snapshot: bool(snapshot.ended_by))[: 0 if cited else 2]
    cited.update(
        {
            line: snapshot.rank
            for snapshot in unseen
            for line in log.ranks.get(snapshot.rank, LoggedRank()).lines[:1]
        }
    )
    cited.update({line: None for line in rest if line not in cited})
    return [_citation(line, rank, log.has_several_files) for line, rank in list(cited.items())[:_MOST_CITED]]


def _citation(line: LogLine, rank: int | None, with_file: bool) -> str:
    place = f"line {line.number}" if line.number else ""
    if with_file or not place:
        place = f"{line.file} {place}".rstrip()
    return f"{place}{'' if rank is None else f' (rank {rank})'}: {line.text}"


def misleading_root_cause(found: Diagnosis, job: JobState) -> str:
    first = job.log.first_failed if job.log else None
    state = None if first is None or first in found.culprits else job.ranks.get(first)
    if state is None or not logged_of(state).outcome:
        return ""
    return f'torchrun\'s "Root Cause", rank {first}, is a victim: it only exited first'
