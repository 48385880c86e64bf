"""Takes one sample of a process: its stacks, joined with what the operating system says of each thread."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Container
from itertools import chain
from typing import TYPE_CHECKING

from msgspec import structs

from .._base.formatting import clean, printable
from .._base.raw_stacks import MOST_THREADS, shortened
from .._base.threads import is_own_thread
from .._diagnosis.waits.flight_recorder import Entry
from .._diagnosis.waits.places import innermost_index, users_index
from .._diagnosis.waits.resolve import wait_of
from .._model.claims import LOCK_KINDS, NETWORK_KINDS, PEER_KINDS, THREAD_KINDS, Wait
from .._model.evidence import Failure, Frame, Snapshot, Stack, Thread
from .answers import Answers
from .lock_watch import LockWatch
from .loops import Loop
from .native_watch import NativeWatch
from .process import Process
from .readings import Role
from .requests import RequestWatch
from .returns import Returns
from .source_context import SourceContext, around
from .stack_history import StackHistory
from .system import ras
from .system.limit import Limiter
from .system.native import nccl_recorder
from .system.source import read_source
from .unmeasured import Unmeasured

if TYPE_CHECKING:
    from .._base.raw_stacks import RawThread
    from .._inprocess.protocol import RawFailure

_GPU = re.compile(r"/dev/(nvidia\d+|kfd)$")
_MOST_LISTED = 64
_MOST_CONTEXTS = 4096
_NATIVE_SEC = 2.0
_KEYS = ("hostname", "holder_host")  # Facts by which hosts are told apart, and so must not be masked.
_ISSUE_NOTHING = THREAD_KINDS | LOCK_KINDS | NETWORK_KINDS | {"idle", "process"}


def failure_of(raw: RawFailure) -> Failure:
    frames = tuple(Frame(clean(file, 400), line, clean(name, 200)) for file, line, name in raw["frames"])
    return Failure(clean(raw["message"]), frames, tuple(map(clean, raw["causes"])))


class Sampler:
    """For one thread at a time. Nothing in here waits longer than the limiter allows each probe."""

    def __init__(self, pid: int, limit_sec: float) -> None:
        self.limit = Limiter(limit_sec)
        self.native_after: float | None = None  # Native frames are read of a call that has lasted this long.
        self._native_limit = Limiter(_NATIVE_SEC)
        self._pid = pid
        self._contexts: dict[tuple[str, int], SourceContext] = {}
        self._requests = RequestWatch()
        self._real_paths: dict[str, str] = {}
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forgets the counters: only what happens after the latest checkpoint counts as progress."""
        self._process = Process(self._pid, self.limit)
        self._locks = LockWatch(self._process, self.limit)
        self._motion = StackHistory()
        self._unmeasured = Unmeasured(self._process)
        self._returns = Returns(self._process, self.limit)
        self._native = NativeWatch(self._process, self._returns, self._native_limit)
        self.answers = Answers(self._process, lambda file, line: self._context(file, line).loop)
        self._sleepers: set[int] = set()  # The threads that have been seen in a sleep.
        self._ledger_mark: int | None = None
        self.looks = 0

    def close(self) -> None:
        self.limit.close()
        self._native_limit.close()

    def nccl_entries(self) -> list[Entry]:
        """Raises OSError with the reason if they cannot be read."""
        return self._native_limit("recorder", lambda: nccl_recorder.read(self._pid))

    def with_ras_evidence(self, evidence: Snapshot) -> Snapshot:
        """Adds to the latest look where RAS listens, and what the native threads do. Only for a rank in a stall."""
        address = ras.address_among(
            self._process.sockets.values(), evidence.settings.get("NCCL_RAS_ADDR", "")
        )
        if not address:
            return evidence
        of_python = [thread.tid for thread in evidence.threads]
        may_init = self.native_after is None or self._native.may_init_natively(of_python, time.monotonic())
        return structs.replace(evidence, ras_address=address, may_init_natively=may_init)

    def _context(self, file: str, line: int) -> SourceContext:
        if (file, line) not in self._contexts:
            if len(self._contexts) >= _MOST_CONTEXTS:
                self._contexts.clear()
            try:
                source = self.limit((file, line), lambda: read_source(self._pid, file))
            except OSError as error:
                self._process.missing.append(f"the source in {clean(file)} could not be read: {error}")
                return SourceContext()
            self._contexts[file, line] = around(source, line)
        return self._contexts[file, line]

    def stack(self, raw: list[tuple[str, int, str]]) -> Stack:
        """With the source of the innermost line, and of the innermost line of the job's own."""
        raw = shortened(raw)
        frames = [Frame(clean(file, 400), line, clean(function, 200)) for file, line, function in raw]
        for at in {innermost_index(frames), users_index(frames)} if frames else ():
            frames[at] = structs.replace(frames[at], code=printable(self._context(*raw[at][:2]).code))
        return tuple(frames)

    def look(
        self,
        stacks: list[RawThread],
        leads: set[int],
        ours: set[int],
        leaving_out: Container[int] = (),
        ledger_mark: int | None = None,
    ) -> Snapshot:
        """The evidence fields of a snapshot.

        `stacks` are as from `_inprocess.stacks.capture`. `leads` holds Python's or the kernel's thread ids. The work
        of the descendants in `leaving_out` does not count. `ledger_mark` is from `_inprocess.recorder.mark`.
        """
        process = self._process
        process.leaving_out, self._real_paths = leaving_out, {}
        try:
            process.read()
        except OSError as error:
            reason = (
                f"/proc could not be read ({error.strerror})"
                if sys.platform == "linux"
                else "this is not Linux"
            )
            process.tasks, process.missing = (
                {},
                [f"{reason}, so progress, locks, sockets and stops are unseen"],
            )
        ours = ours | {raw["tid"] for raw in stacks if is_own_thread(raw["name"], raw["frames"])}
        jobs = [raw for raw in stacks if not is_own_thread(raw["name"], raw["frames"])]
        pairs = [self._thread(raw, leads) for raw in jobs[:MOST_THREADS]]
        if pairs and not any(thread.lead for thread, _ in pairs):  # The thread that armed has ended.
            min(pairs, key=lambda pair: pair[0].name != "MainThread")[0].lead = True
        threads, waits = [thread for thread, _ in pairs], [wait_of(thread) for thread, _ in pairs]
        if process.tasks:
            roles = {
                thread.tid: _role(thread, wait, loop)
                for (thread, loop), wait in zip(pairs, waits, strict=True)
            }
            process.measure(roles, ours)
        self._requests.look_at_clients(process.sockets, threads)
        for thread, wait in zip(threads, waits, strict=True):
            thread.wakes = thread.tid in process.meter.ran or (not self.looks and bool(process.tasks))
            blocked_one = self._through_child(thread) if wait.kind == "child" else process
            if (connection := blocked_one.sockets.get(thread.target)) is not None:
                thread.target = connection.peer
        waits = [wait_of(thread) for thread in threads]
        now = time.monotonic()
        self._sleepers &= process.tasks.keys()
        self._returns.follow(jobs[:MOST_THREADS], now)
        self.answers.look()
        for raw, thread, wait in zip(jobs, threads, waits, strict=False):
            if self._returns.has_just_returned(thread.tid, now):
                self.answers.note(raw["frames"], thread, wait, now)
        self._note_ledger(ledger_mark, threads, waits, now)
        threads = self._motion.follow(threads, waits, process.meter, now)
        if self.native_after is not None and process.tasks and process.state not in "Tt":
            threads = self._native.look(threads, self.native_after, now)
        locks = self._locks.look(self._wanted_locks(threads)) if process.tasks else ()
        self._unmeasured.note(jobs, threads, locks, now)
        self.looks += 1
        progress = self._native.without_spinning(process.meter.progress(now), now)
        connections = list(process.sockets.values())
        listening = [f"*:{each.local.rpartition(':')[2]}" for each in connections if each.listening]
        established = [each for each in connections if not each.listening and not each.connecting]
        snapshot = Snapshot(
            rank=0,
            liveness="stopped" if process.tasks and process.state in "Tt" else "alive",
            threads=tuple(threads),
            progress=tuple(structs.replace(each, target=clean(each.target)) for each in progress),
            returned=self._returns.ages(now),
            rereading=clean(process.meter.rereading),
            locks=locks,
            children=tuple(child.as_holder() for child in list(process.children.values())[:8]),
            endpoints=tuple([*listening, *(each.local for each in established)][:_MOST_LISTED]),
            peers=tuple(dict.fromkeys(each.peer for each in established))[:_MOST_LISTED],
            connecting=tuple(dict.fromkeys(each.peer for each in connections if each.connecting))[:8],
            gpu=any(_GPU.match(target) for target in process.files.values()),
            missing=tuple(dict.fromkeys(process.missing))[:8],
            native_error=self._native.error,
        )
        returned = {each.tid for each in threads if self._returns.has_just_returned(each.tid, now)}
        self._requests.mark(snapshot, returned, now)
        return snapshot

    def _note_ledger(self, mark: int | None, threads: list[Thread], waits: list[Wait], now: float) -> None:
        """The recorder does not say which thread has moved it, so it is the likeliest of those that have run."""
        before, self._ledger_mark = self._ledger_mark, mark or self._ledger_mark
        if not (mark and before) or mark == before:
            return
        likeliest = []
        for thread, wait in zip(threads, waits, strict=True):
            works = thread.lead or not (thread.daemon or thread.is_periodic)
            has_run = self._returns.has_just_returned(thread.tid, now) if works else thread.wakes
            if has_run and (wait.kind not in _ISSUE_NOTHING or thread.is_periodic):
                likeliest.append((not works, wait.kind not in PEER_KINDS, thread.is_periodic, thread.tid))
        self._process.meter.note("ledger", min(likeliest)[-1] if likeliest else 0, now)

    def _thread(self, raw: RawThread, leads: set[int]) -> tuple[Thread, Loop]:
        process, frames = self._process, self.stack(raw["frames"])
        places = dict.fromkeys((innermost_index(frames), users_index(frames))) if frames else {}
        contexts = [self._context(*shortened(raw["frames"])[at][:2]) for at in places]
        # The loop may be a caller or two further out than the function that reads or sleeps.
        outward = shortened(raw["frames"])[: min(places, default=0)][:-3:-1]
        nearby = chain(contexts, (self._context(file, line) for file, line, _ in outward))
        loop = next((context.loop for context in nearby if context.loop), Loop())
        thread = Thread(
            name=clean(raw["name"], 120),
            frames=frames,
            tid=raw["tid"],
            ident=raw["ident"],
            lead=bool(leads & {raw["ident"], raw["tid"]} - {0}),
            daemon=raw["daemon"],
            facts={
                name: (printable if name in _KEYS else clean)(value, 4096)
                for name, value in raw["facts"].items()
            },
            holds=tuple(printable(name) for context in contexts for name in context.holds),
            communicator=contexts[0].communicator if contexts else "unknown",
            loop="probes_ranks" if loop.probes_ranks else "endless" if loop.is_endless else "",
            is_unconditional=bool(contexts) and contexts[-1].is_unconditional,
            is_in_loop=bool(loop.header),
            may_loop_unseen=_may_loop_unseen(raw, loop),
        )
        thread.blocked, target = process.blocked_in(thread.tid, thread.name)
        thread.target = self._shown(target)
        self._sleepers |= {thread.tid} if thread.blocked == "sleep" else set()
        thread.is_periodic = loop.runs_on and (loop.sleeps or thread.tid in self._sleepers)
        path = raw["facts"].get("path", "")
        if not path and process.tasks and loop.takes_a_lock and thread.blocked != "file_lock":
            path = self._locks.held_elsewhere()
        if path:
            cwd = process.attempt("the working folder", lambda: os.readlink(f"/proc/{self._pid}/cwd"), "")
            thread.facts["path"] = self._shown(os.path.join(cwd, path))
        return thread, loop

    def _through_child(self, thread: Thread) -> Process:
        """A thread that waits for a child is held up by whatever holds the child up. Returns which it is."""
        child = self._process.motionless_child(thread.tid)
        if child is not None:
            kind, target = child.blocked_in(child.pid, f"pid {child.pid}")
            if target and kind in ("file_system", "pipe_write", "file_lock", "connect", "socket"):
                thread.blocked, thread.target, thread.wakes = kind, self._shown(target), False
                thread.facts["child"] = f"pid {child.pid} {child.command()}"
                return child
        return self._process

    def _shown(self, path: str) -> str:
        """A path as a snapshot has it. A lock must be looked up by the real one, which may hold a secret."""
        self._real_paths[shown := clean(path)] = path
        return shown

    def _wanted_locks(self, threads: list[Thread]) -> dict[str, tuple[bool, dict[str, str]]]:
        waits = [(wait_of(thread), thread) for thread in threads]
        found = [
            (self._real_paths.get(wait.target, wait.target), (wait.kind == "marker_lock", thread.facts))
            for wait, thread in waits
            if wait.kind in LOCK_KINDS and wait.target
        ]
        return dict(found[:8])


def _may_loop_unseen(raw: RawThread, loop: Loop) -> bool:
    """Variables at a module's top level lie in no frame."""
    is_counted = loop.counts_turns and bool(raw["frames"]) and raw["frames"][-1][2] != "<module>"
    return bool(loop.header) and not raw["is_mark_exact"] and not is_counted


def _role(thread: Thread, wait: Wait, loop: Loop) -> Role:
    importing = any(frame.file.startswith("<frozen importlib") for frame in thread.frames)
    # A module that polls while it is being imported is not importing.
    importing = importing and thread.blocked != "sleep"
    return Role(
        thread.lead,
        importing,
        loop,
        thread.blocked,
        thread.target,
        wait.kind == "child",
        thread.daemon and not thread.lead,
    )
