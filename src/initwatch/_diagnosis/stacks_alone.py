"""The verdict on stacks found in a log. Frames say what is awaited; only evidence says why.

`diagnose` finds who waits for whom. Whatever it would add from the absence of evidence is taken back
here, since nobody looked: a stale lock and a healthy build have the same frames, as have a dead
connection and a download.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from .._base.formatting import phase_path, rank_list
from .._model.evidence import Frame, Snapshot, Stack, Thread
from .._model.report import CAUSES, Finding
from .._waits.resolve import LOCK_KINDS, PEER_KINDS, classify
from .._waits.rules import is_idle
from .standing import Standing, standing
from .verdict import diagnose
from .wording import by_wait, finding, line_of, numbers, says, wait_of

_LOOK_AGAIN = "`initwatch attach PID` on its host"
_GRAVITY = {cause: order for order, cause in enumerate(CAUSES)}
_MOST_FINDINGS = 12
_LOCK_FRAME = re.compile(r"file_baton|filelock|fasteners|portalocker|_fixes\.py|contextlib\.py|:__enter__$")
_HOLDER = re.compile(r"(?:held by|holder,) pid (\d+)")


def _is_background(frames: Stack) -> bool:
    return bool(frames) and frames[0].file.endswith(("threading.py", "_base/threads.py"))


def _prepared(thread: Thread) -> Thread:
    frames = thread.frames
    if (call := thread.facts.get("call")) and classify(thread).kind not in PEER_KINDS:
        # The log names the call but lacks its source line. One of the table's own spellings stands in.
        name = call.removeprefix("MPI_")
        code = "MPI.Init()" if name.startswith("Init") else f"comm.{name}()"
        code = code if classify(Thread("", (Frame("", 0, "", code),))).kind in PEER_KINDS else "work.wait()"
        last = frames[-1] if frames else Frame("", 0, "")
        frames = (*frames[:-1], structs.replace(last, code=code))
    # A dump does not say which threads are daemons. One in a collective, or in a pool, does the job's work.
    works = classify(Thread("", frames)).kind in ("collective", "rendezvous") or any(
        frame.file.endswith("thread.py") and frame.function == "_worker" for frame in frames[:4]
    )
    return Thread(thread.name, frames, lead=thread.lead, daemon=not works, facts=thread.facts)


def _cut_off(ranks: dict[int, Standing]) -> set[int]:
    """Ranks that seem not to wait only because a part of their dump is not in the log."""

    def bare(frames: Stack) -> tuple[tuple[str, int], ...]:
        return tuple((frame.file, frame.line) for frame in frames)

    others = {
        rank: each for rank, each in ranks.items() if each.wait.kind not in PEER_KINDS and each.seen.threads
    }
    waiting = {each.thread.frames for each in ranks.values() if each.wait.kind in PEER_KINDS}
    lengths = {len(thread.frames) for each in others.values() for thread in each.seen.threads}
    outer = {bare(frames[:length]) for frames in list(waiting)[:256] for length in lengths}
    background = {t.frames for each in ranks.values() for t in each.seen.threads if _is_background(t.frames)}
    inner = {
        bare(frames[-length:]) for frames in [*waiting][:256] + [*background][:256] for length in lengths
    }
    main_shown = any(thread.lead for each in ranks.values() for thread in each.seen.threads)

    def is_part(thread: Thread) -> bool:
        unfinished = "top" in thread.facts and not classify(thread).kind
        return bare(thread.frames) in inner or (unfinished and bare(thread.frames) in outer)

    def lacks_main(seen: Snapshot) -> bool:
        return all(
            not each.lead and (_is_background(each.frames) or is_idle(each.frames) or is_part(each))
            for each in seen.threads
        )

    return {
        rank
        for rank, each in others.items()
        if is_part(each.thread) or (main_shown and lacks_main(each.seen))
    }


def _builders(free: list[Standing], locked_out: list[Standing]) -> list[Standing]:
    """Those that run a child process from the very function in which the others wait for a lock."""
    callers = {
        (frame.file, frame.function)
        for frames in {each.thread.frames for each in locked_out}
        for frame in [each for each in frames if not _LOCK_FRAME.search(f"{each.file}:{each.function}")][-1:]
        if frame.function != "<module>"
    }
    building = (each for each in free if each.wait.kind == "child")
    return [each for each in building if any((f.file, f.function) in callers for f in each.thread.frames)]


def _by_wait(group: list[Standing]) -> list[str]:
    return [text.replace("the lock  (", "a file lock (").removesuffix(" (:0)") for text in by_wait(group)]


def _doing(each: Standing) -> str:
    if not each.wait.where or each.wait.where == ":0":
        return "it logged a stall, but no stack"
    waits = f"is in {each.wait.name}," if each.wait.kind not in ("", "idle") else "is"
    return f"it {waits} in {line_of(each)}"


def _straggler(group: list[Standing], waiters: list[Standing], for_a_lock: bool) -> Finding:
    ranks, first = numbers(group), group[0]
    at = f" at {first.wait.where}" if first.wait.where else ""
    at += f" in phase {phase_path(first.seen.phase)}" if first.seen.phase else ""
    where = "for a lock that it seems to hold" if for_a_lock else f"in {waiters[0].wait.name}"
    summary = f"{says(ranks, 'is', 'are')}{at or ' elsewhere'}, while {says(numbers(waiters), 'waits', 'wait')} {where}"
    evidence = [_doing(first), "stacks do not show why, nor whether it is stuck or only slow"]
    return finding(
        "straggler", ranks, summary, evidence, f"read its stack below; {_LOOK_AGAIN} tells stuck from slow"
    )


def _locked_out(group: list[Standing], free: list[Standing]) -> Finding:
    ranks = numbers(group)
    evidence = [
        f"the lock's path and holder cannot be seen in stacks; the wait is in {line_of(group[0])}",
        "a build that is going well and one that was killed look the same here",
        f"a rank that does not wait may hold it: {'; '.join(by_wait(free))}" if free else "",
    ]
    step = f"find the holder with {_LOOK_AGAIN}; leave the lock file alone until then"
    return finding("lock_held", ranks, f"{says(ranks, 'waits', 'wait')} for a file lock", evidence, step)


def _unknown(ranks: dict[int, Standing], absent: list[int]) -> Finding:
    shown = [each for each in ranks.values() if each.thread.frames]
    if not shown:
        summary = f"{says(list(ranks) or absent, 'has', 'have')} not finished initialization"
        return finding("unknown", [], summary, ["the log has no stack to say more"], f"run {_LOOK_AGAIN}")
    waiters = [each for each in shown if each.wait.kind in PEER_KINDS]
    places = _by_wait(shown)
    summary = (
        "no culprit can be named: " + "; ".join(places[:2]) + "; and others elsewhere" * (len(places) > 2)
    )
    if waiters and absent:
        summary += f"; the log has no whole stack of {rank_list(absent)}"
        evidence = f"they wait for other ranks, and {says(absent, 'is', 'are')} not seen to"
        step = f"look at {rank_list(absent)} first: dump its stacks, or find whether it still runs"
    elif len(shown) == 1:
        evidence = f"the log has the stacks of one rank, which is {wait_of(shown[0])}"
        step = "dump the other ranks too, with `py-spy dump --nonblocking --pid PID`, and give all dumps"
    elif len(waiters) == len(shown):
        evidence = "every rank in the log waits for other ranks; stacks do not show whether the job has more"
        step = "check that no rank is missing from the log; then suspect the group's settings or the fabric"
    else:
        evidence = (
            "no stack shows a wait for other ranks; a call into native code, such as mpi4py's, has no frame"
        )
        step = f"read the source at these lines, or run {_LOOK_AGAIN}"
    found = finding("unknown", [], summary, [evidence], step)
    found.waiting = numbers(waiters)
    return found


def _merge_witnessed(group: list[Standing], witnessed: dict[int, Finding]) -> list[Finding]:
    """One finding for ranks whose witnesses say the same."""
    parties: dict[object, list[int]] = defaultdict(list)
    for rank in numbers(group):
        cause, told = witnessed[rank].cause, witnessed[rank].summary.replace(f"rank {rank}", "", 1)
        apart = CAUSES[cause] != "progressing" and ((cause, told) in parties or len(parties) < _MOST_FINDINGS)
        parties[cause, told if apart else ""].append(rank)
    found = []
    for ranks in parties.values():
        first = witnessed[ranks[0]]
        also = f"; likewise {rank_list(ranks[1:])}" * (len(ranks) > 1)
        found.append(
            structs.replace(first, culprits=ranks, summary=first.summary + also, evidence=[*first.evidence])
        )
    return found


def _holders(ranks: dict[int, Standing], said: dict[int, Finding]) -> dict[int, int]:
    """By rank that waits for a lock, the rank that holds it, where a witness or the frames show that."""
    by_process = {(each.seen.host, each.seen.pid): rank for rank, each in ranks.items()}
    holders = {}
    for rank, told in said.items():
        if match := _HOLDER.search(told.summary):
            holders[rank] = by_process.get((ranks[rank].seen.host, int(match[1])), rank)
    locked_out = [each for rank, each in ranks.items() if each.wait.kind in LOCK_KINDS and rank not in said]
    if builders := _builders(list(ranks.values()), locked_out):
        holders.update(dict.fromkeys(numbers(locked_out), builders[0].seen.rank))
    return {rank: holder for rank, holder in holders.items() if holder != rank and holder not in holders}


def _roots(ranks: dict[int, Standing], witnessed: dict[int, Finding]) -> list[Finding]:
    """Findings for the ranks that wait for no other. Only those who wait for their locks are in `waiting` yet."""
    if gone := [each for each in witnessed.values() if CAUSES[each.cause] == "failed"]:
        return gone
    waiters = [each for each in ranks.values() if each.wait.kind in PEER_KINDS]
    # A witness calls a rank a straggler when it knows no more. Beside other such ranks, that says nothing.
    said = {
        rank: each
        for rank, each in witnessed.items()
        if each.cause != "straggler" or waiters or len(ranks) == 1
    }
    locked_by: dict[int, list[Standing]] = defaultdict(list)
    holders = _holders(ranks, said)
    for rank, holder in holders.items():
        locked_by[holder].append(ranks[rank])
    for holder, (waiter, *_) in locked_by.items():
        if waiter.seen.rank in said and (holder not in said or said[holder].cause == "straggler"):
            said[holder] = said[waiter.seen.rank]
    rest = [
        each
        for rank, each in ranks.items()
        if rank not in holders and (each.wait.kind not in PEER_KINDS or rank in said)
    ]
    found = _merge_witnessed([each for each in rest if each.seen.rank in said], said)
    rest = [each for each in rest if each.seen.rank not in said]
    free = [each for each in rest if each.wait.kind not in LOCK_KINDS]
    if locked_out := [each for each in rest if each.wait.kind in LOCK_KINDS]:
        found.append(_locked_out(locked_out, free))
    parties: dict[object, list[Standing]] = defaultdict(list)
    for each in free:
        if each.seen.rank in locked_by:
            found.append(_straggler([each], locked_by[each.seen.rank], for_a_lock=True))
        elif waiters:
            where = each.wait.where
            parties[where if where in parties or len(parties) < _MOST_FINDINGS else None].append(each)
    found += [_straggler(group, waiters, for_a_lock=False) for group in parties.values()]
    for root in found:
        root.waiting = [each.seen.rank for rank in root.culprits for each in locked_by.get(rank, ())]
    return found


def _complete(
    found: list[Finding], ranks: dict[int, Standing], chains: list[Finding], absent: list[int]
) -> None:
    chain_of = {rank: at for at, each in enumerate(chains) for rank in each.culprits}
    everyone = {rank for rank, each in ranks.items() if each.wait.kind in PEER_KINDS}
    for each in found:
        if each.culprits and each not in chains:
            behind = chains[chain_of[each.culprits[0]]].waiting if each.culprits[0] in chain_of else everyone
            each.waiting = sorted({*each.waiting, *everyone.intersection(behind)}.difference(each.culprits))
        each.waiting_in, each.idle_sec = _by_wait([ranks[rank] for rank in each.waiting]), 0.0
        if absent and each.cause != "unknown":
            each.evidence.append(f"missing: the log has no whole stack of {rank_list(absent)}")


def conclude(snapshots: Sequence[Snapshot], witnessed: dict[int, Finding]) -> list[Finding]:
    """`witnessed`: by rank, the finding in its own record, which does rest on evidence.

    A thread's facts may name the native "call" that it is in, and say that its "top" may be cut off.
    """
    prepared: dict[object, Thread] = {}

    def ready(thread: Thread) -> Thread:
        key = thread.name, id(thread.frames), thread.lead, *thread.facts.items()
        return prepared.get(key) or prepared.setdefault(key, _prepared(thread))

    ranks = {
        seen.rank: standing(
            Snapshot(
                seen.rank, seen.host, seen.pid, phase=seen.phase, threads=tuple(map(ready, seen.threads)),
                period=1.0, elapsed_sec=1.0, quiet_sec=1.0, looked_sec=1.0,
            )
        )
        for seen in snapshots
        if seen.liveness != "unseen"
    }  # fmt: skip
    focus = {rank: each.index for rank, each in ranks.items() if each.index}
    for rank, each in ranks.items():
        if rank in witnessed and each.wait.kind in PEER_KINDS:  # Stopped in a barrier, or past it by now.
            each.wait = structs.replace(each.wait, kind="")
    blank = {rank for rank, each in ranks.items() if not each.seen.threads}
    for rank in (_cut_off(ranks) | blank) - witnessed.keys():
        del ranks[rank]
    absent = [seen.rank for seen in snapshots if seen.rank not in ranks]
    found = _roots(ranks, witnessed)
    chains = diagnose([each.seen for each in ranks.values()], None) if ranks else []
    if not found:
        found = [each for each in chains if each.cause in ("diverged", "deadlock") and each.in_collective]
        for knot in found:
            knot.evidence.append(
                "stacks do not show process groups: this holds if the calls are on the same one"
            )
    found = found or [_unknown(ranks, absent)]
    _complete(found, ranks, chains, absent)
    found.sort(key=lambda each: (_GRAVITY[each.cause], each.culprits[:1]))
    found[0].focus = focus
    return found
