"""Who is expected, who has been heard from, and what each said last. Pure."""

from __future__ import annotations

from collections import Counter

from msgspec import Struct, structs

from .._base.settings import MOST_RANKS
from .._model.evidence import Snapshot, Span, Stack
from .._store.backlog import Event

_LEAST_SILENCE_SEC = 1.25  # A shorter one is a busy machine.
_LONG_SILENCE_SEC = 90.0  # Shown as unreachable, whatever the period.
_MOST_EXTRA = 32
_SAME_CLOCK_SEC = 2.0
_SPANS_IN_ALL = 400_000
_BEGAN_LATE = (
    "the monitor began after other ranks had armed, so this one may have been ready, and gone quiet, before"
)


class Entry(Struct, gc=False):
    seen: Snapshot
    heard: float
    finished: tuple[Span, ...] = ()
    # The monitor's clock minus the rank's, by the message that arrived fastest.
    clock_lag: float = float("inf")


class Roster:
    def __init__(self, world_size: int | None, period: float, now: float) -> None:
        """With no `world_size` it is learned from the ranks."""
        self.given_size, self.period, self.began = world_size, period, now
        self.entries: dict[int, Entry] = {}
        self.ready: set[int] = set()
        self.exited: set[int] = set()
        self._clock_lags: dict[str, float] = {}  # By host.
        self._extra: dict[str, Entry] = {}  # Second claims to a rank, and ranks outside the world.
        self._claimed_sizes: Counter[int] = Counter()
        self._highest = 0
        self._last_arrival = now
        self.missing: tuple[str, ...] = ()  # Of the ranks that it has never heard from.
        self._stacks: dict[Stack, Stack] = {}  # Each distinct stack is kept once.
        self._settings: dict[str, str] = {}

    @property
    def size(self) -> int:
        claimed = self._claimed_sizes.most_common(1)
        return self.given_size or max(claimed[0][0] if claimed else 1, self._highest + 1)

    @property
    def lacks_ranks(self) -> bool:
        return len(self.entries) < self.size

    @property
    def all_ready(self) -> bool:
        return len(self.ready) == self.size

    @property
    def all_done(self) -> bool:
        return len(self.ready) + len(self.exited) == self.size

    def take(self, seen: Snapshot, now: float) -> list[Event]:
        if not 0 <= seen.rank < MOST_RANKS:
            return []
        self._share(seen)
        entry = self.entries.get(seen.rank)
        if entry is not None and entry.seen.session == seen.session:
            seen.armed_sec = entry.seen.armed_sec
            return self._update(entry, seen, now)
        seen.armed_sec = now - self.began - seen.elapsed_sec
        if seen.armed_sec < -_LEAST_SILENCE_SEC:  # As after a restart of the monitor.
            self.missing = (_BEGAN_LATE,)
        if seen.rank >= (self.given_size or MOST_RANKS) or (
            entry is not None and not self._gives_way(entry, seen, now)
        ):
            if seen.exit is not None:
                self._extra.pop(seen.session, None)
            elif seen.session in self._extra or len(self._extra) < _MOST_EXTRA:
                self._extra[seen.session] = Entry(seen, now)
            return []
        self._extra.pop(seen.session, None)
        if entry is None:
            self._last_arrival, self._highest = now, max(self._highest, seen.rank)
            if seen.world_size and 0 < seen.world_size <= MOST_RANKS:
                self._claimed_sizes[seen.world_size] += 1
        self.entries[seen.rank] = fresh = Entry(Snapshot(seen.rank), now, ())
        armed = {
            "event": "armed",
            "rank": seen.rank,
            "host": seen.host,
            "pid": seen.pid,
            "at": round(seen.armed_sec, 4),
        }
        return [armed, *self._update(fresh, seen, now)]

    def has_no_room_for(self, seen: Snapshot) -> bool:
        """For a rank outside the world, of which enough are known to say what is wrong."""
        outside = not 0 <= seen.rank < (self.given_size or MOST_RANKS)
        return outside and seen.session not in self._extra

    def _gives_way(self, entry: Entry, seen: Snapshot, now: float) -> bool:
        """To the same process arming again, or to a restart of one that has gone."""
        old = entry.seen
        if (old.host, old.pid) == (seen.host, seen.pid):
            return seen.armed_at >= old.armed_at
        return old.stage not in ("ready", "exited") and (old.exit is not None or self._is_silent(entry, now))

    def _share(self, seen: Snapshot) -> None:
        if len(self._stacks) > 1024 + 8 * len(self.entries):
            self._stacks = {
                t.frames: t.frames for entry in self.entries.values() for t in entry.seen.threads[:4]
            }
        for thread in seen.threads:
            thread.frames = self._stacks.setdefault(thread.frames, thread.frames)
        if seen.settings == self._settings:
            seen.settings = self._settings
        elif seen.settings:
            self._settings = seen.settings

    def _update(self, entry: Entry, seen: Snapshot, now: float) -> list[Event]:
        before, rank, events = entry.seen, seen.rank, []
        if before.exit is not None:
            return []
        if finished := [span for span in seen.spans if span.end is not None and span not in entry.finished]:
            for span in finished:
                times = {
                    "at": round(seen.armed_sec + span.start, 4),
                    "sec": round((span.end or 0.0) - span.start, 4),
                }
                events.append({"event": "phase", "rank": rank, "name": span.name, **times})
            kept = [*entry.finished, *finished]
            if len(kept) > (most := min(max(_SPANS_IN_ALL // self.size, 16), 512)):
                kept = sorted(kept, key=lambda span: span.start - (span.end or 0.0))[:most]  # The longest.
            entry.finished = tuple(kept)
        running = tuple(span for span in seen.spans if span.end is None)
        seen.spans = entry.finished + running if running else entry.finished
        entry.seen, entry.heard = seen, now
        entry.clock_lag = min(entry.clock_lag, now - seen.armed_at - seen.elapsed_sec)
        if len(self._clock_lags) <= len(self.entries) or seen.host in self._clock_lags:
            self._clock_lags[seen.host] = min(
                self._clock_lags.get(seen.host, entry.clock_lag), entry.clock_lag
            )
        (self.ready.add if seen.stage == "ready" else self.ready.discard)(rank)
        (self.exited.add if seen.stage == "exited" else self.exited.discard)(rank)
        at = round(now - self.began, 4)
        if seen.stage not in (before.stage, "exited"):
            events.append({"event": seen.stage, "rank": rank, "at": at})
        if seen.exit is not None:
            events.append({"event": "exited", "rank": rank, "at": at, **structs.asdict(seen.exit)})
        return events

    def declare_ready(self, now: float, *, exited_too: bool) -> list[Event]:
        """The startup as a whole has succeeded, so each rank's has."""
        events: list[Event] = []
        for rank, entry in self.entries.items():
            seen = entry.seen
            if (seen.stage == "starting" and seen.exit is None) or (seen.stage == "exited" and exited_too):
                took = (
                    seen.elapsed_sec - (seen.ending_sec or 0.0)
                    if seen.exit
                    else now - self.began - seen.armed_sec
                )
                spans = tuple(
                    span if span.end is not None else Span(span.name, span.start, took) for span in seen.spans
                )
                entry.seen = structs.replace(
                    seen, stage="ready", ready_sec=took, ending_sec=None, phase=(), spans=spans
                )
                events.append({"event": "ready", "rank": rank, "at": round(seen.armed_sec + took, 4)})
        return events

    def excuse(self, seconds: float) -> None:
        """The monitor itself did not run for this long, so that silence is no fault of the ranks'."""
        self._last_arrival += seconds
        for entry in self.entries.values():
            entry.heard += seconds

    @property
    def _patience(self) -> float:
        return max(self.period, _LEAST_SILENCE_SEC) if self.period else 0.0

    def _is_silent(self, entry: Entry, now: float) -> bool:
        return entry.seen.exit is None and now - entry.heard >= min(
            self._patience or float("inf"), _LONG_SILENCE_SEC
        )

    def _since_sent(self, entry: Entry, now: float) -> float:
        """By the rank's own clock, so that the order of endings does not depend on whose news came faster.

        Ranks on one host share a clock. Two machines may share a name, though, and then the lags differ.
        """
        shared = self._clock_lags.get(entry.seen.host, entry.clock_lag)
        lag = shared if entry.clock_lag - shared < _SAME_CLOCK_SEC else entry.clock_lag
        return now - lag - entry.seen.armed_at - entry.seen.elapsed_sec

    def snapshots(self, now: float) -> list[Snapshot]:
        """The whole roster in rank order, then the extra claims."""
        found = []
        for rank in range(self.size):
            entry = self.entries.get(rank)
            if entry is None:
                silence = now - self._last_arrival
                found.append(
                    Snapshot(
                        rank, liveness="unseen", period=self.period, silent_sec=silence, missing=self.missing
                    )
                )
                continue
            seen, age = entry.seen, now - entry.heard
            if seen.ending_sec is not None:
                seen = structs.replace(seen, ending_sec=seen.ending_sec + self._since_sent(entry, now))
            if self._is_silent(entry, now):
                seen = structs.replace(seen, liveness="unreachable", silent_sec=age, period=self._patience)
            found.append(seen)
        return found + [entry.seen for entry in self._extra.values() if not self._is_silent(entry, now)]
