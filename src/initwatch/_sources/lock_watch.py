"""Finds out, look after look, who holds the file locks that a rank waits for, and what they do."""

from __future__ import annotations

import functools
import os
import socket
import time

from msgspec import structs

from .._base.formatting import clean, printable
from .._model.evidence import Holder, Lock
from .process import Process
from .system import locks, mounts, procfs
from .system.limit import Limiter

_MOST_HOLDERS = 8


class _Ages:
    """A file is at least as old as it has been seen unchanged, whatever the clocks say."""

    def __init__(self) -> None:
        self.seen: dict[str, tuple[float, float]] = {}  # Its time of change, and since when that has stood.

    def of(self, path: str) -> float:
        """Can hang."""
        changed, now = os.stat(path).st_mtime, time.monotonic()
        before, since = self.seen.get(path, (None, now))
        self.seen[path] = changed, (since := since if before == changed else now)
        return max(time.time() - changed, now - since)


def _inspect(
    path: str, marker: bool, claimant: str | None, waiter: int, ages: _Ages
) -> tuple[Lock, list[int]]:
    """Can hang. If `file_lock` waits for a claim, `claimant` is its holder's pid, or "" for one out of sight."""
    filesystem = mounts.filesystem_of(path)
    lock = Lock(clean(path), clean(filesystem), mounts.is_local(filesystem), marker)
    try:
        if claimant is not None:  # The kernel's lock then only passes among the waiters.
            return lock, [int(claimant)] if claimant.isdecimal() else []
        lock.age = ages.of(path)
        if not marker:
            pids = locks.kernel_holders(path)
            return lock, [pid for pid in pids if pid != waiter] or pids
        pid, host = locks.marker_record(path)
        if pid and host == socket.gethostname() and procfs.is_alive(pid):
            return lock, [pid]
        pids, lock.searched = locks.marker_holders(path)
    except FileNotFoundError:
        return lock, []
    if pid:
        lock.claimed_by, lock.claimed_host, lock.claimed_pid = (
            clean(f"pid {pid} on {host}"),
            printable(host),
            pid,
        )
    return lock, pids


class LockWatch:
    def __init__(self, waiter: Process, limit: Limiter) -> None:
        self._waiter, self._limit = waiter, limit
        self._holders: dict[int, Process] = {}
        self._ages = _Ages()
        self._known: dict[str, tuple[Lock, list[int]]] = {}
        self._owner: dict[str, tuple[object, float | None]] = {}  # Who had it last, and since when.

    def held_elsewhere(self) -> str:
        """One of the waiter's open files on which another process has a lock, for a retry loop of the job's own."""

        def search() -> str:
            paths = [path for path in self._waiter.files.values() if procfs.is_file(path)][:64]
            return next((path for path in paths if set(locks.kernel_holders(path)) - {self._waiter.pid}), "")

        return self._waiter.attempt("locks", lambda: self._limit("held elsewhere", search), "")

    def look(self, wanted: dict[str, tuple[bool, dict[str, str]]]) -> tuple[Lock, ...]:
        """`wanted`: for each path, whether it is a marker, and the waiting thread's facts."""
        known = {path: self._find(path, marker, facts) for path, (marker, facts) in wanted.items()}
        self._known = known
        self._ages.seen = {path: age for path in known if (age := self._ages.seen.get(path))}
        self._owner = {path: owner for path, owner in self._owner.items() if path in known}
        pids = {pid for _, holders in known.values() for pid in holders[:_MOST_HOLDERS]}
        self._holders = {pid: self._holders.get(pid) or Process(pid, self._limit) for pid in pids}
        holders = {pid: holder for pid in pids if (holder := self._follow(pid)) is not None}
        return tuple(self._describe(path, wanted[path][1], holders) for path in known)

    def _find(self, path: str, marker: bool, facts: dict[str, str]) -> tuple[Lock, list[int]]:
        pid, claimant = self._waiter.pid, facts.get("claimant_here")
        last = self._known.get(path) or (Lock(clean(path), marker=marker, searched=False), [])
        what = f"the holder of {clean(path)}"
        inspect = functools.partial(_inspect, path, marker, claimant, pid, self._ages)
        return self._waiter.attempt(what, lambda: self._limit(("lock", path), inspect), last)

    def _follow(self, pid: int) -> Holder | None:
        if pid == self._waiter.pid:
            return Holder(pid)
        process = self._holders[pid]
        try:
            process.read()
            process.measure({}, set())
        except OSError:
            return None
        self._waiter.missing += [f"of the holder, pid {pid}, {what}" for what in process.missing]
        return process.as_holder()

    def _describe(self, path: str, facts: dict[str, str], holders: dict[int, Holder]) -> Lock:
        lock, pids = self._known[path]
        lock = structs.replace(lock, holders=tuple(holders[pid] for pid in pids if pid in holders))
        if "holder" in facts:
            lock.claimed_by, lock.claimed_host = facts["holder"], facts.get("holder_host", "")
            lock.claimed_pid = int(facts["holder_pid"]) if facts.get("holder_pid", "").isdecimal() else 0
        owner = pids[:1] or ([lock.claimed_pid] if lock.claimed_pid else None)
        before, since = self._owner.get(path, (None, None))
        if owner:
            since = time.monotonic() if before not in (None, owner) else since
            self._owner[path] = owner, since
        lock.changed_hands = None if since is None else time.monotonic() - since
        return lock
