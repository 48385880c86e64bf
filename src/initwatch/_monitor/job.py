"""All the worlds under one command: which rank belongs to which, and which of them matters now.

Nobody announces a world, so each is made when its first rank arrives. Ranks that name different meeting
places share a world for as long as no rank is claimed twice, since one of them may just have a wrong
port. Whoever calls this holds the poller's lock.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from time import monotonic

from .._base.safe_log import SafeLog
from .._diagnosis.endings import has_gone_wrong
from .._diagnosis.verdict import state_of
from .._model.evidence import Exit, Snapshot
from .._model.report import Report, State
from .._store.job_folder import JobFolder
from .attempt import Attempt, exited_cleanly
from .command_end import CommandEnd
from .origin import Origin
from .outcome import ReadyBy

MOST_WORLDS = 512  # At one time.
_MOST_ENDED = 16
_MOST_DISMISSED = 50_000
_LATE_SEC = 10.0  # For this long a world that has ended still takes its missing ranks.
_GRAVITY = ("failed", "stalled", "progressing", "starting", "ready")
_NO_RANK = (
    "No Python rank has been seen under this command: no process had a launcher's rank variable or called "
    "init_process_group. Python's -E, -I and -S, and a replaced PYTHONPATH, keep initwatch out."
)


class Job:
    def __init__(
        self,
        world_size: int | None,
        period: float,
        voice: SafeLog,
        *,
        report_dir: str | None = None,
        ready_by: ReadyBy = "ranks",
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._size, self._period, self._voice, self._clock = world_size, period, voice, clock
        self._ready_by = ready_by
        self._folder = None if report_dir is None else JobFolder(report_dir, voice)
        self._began = clock()
        self._made = 0
        self._worlds: list[Attempt] = []  # The oldest first.
        self._homes: dict[str, Attempt] = {}  # By session.
        self._dismissed: OrderedDict[str, None] = OrderedDict()
        self._ancestors: OrderedDict[tuple[str, int], tuple[Snapshot, float]] = OrderedDict()  # With a child.
        self._command_end = CommandEnd(awaits_url=ready_by == "host")
        # It stands in until the first rank arrives.
        self._vacant: Attempt | None = self._make(world_size, Origin(), self._began, vacant=True)

    def _make(self, size: int | None, origin: Origin, began: float, vacant: bool = False) -> Attempt:
        self._made += not vacant
        return Attempt(
            self._made,
            origin,
            size,
            self._period,
            self._voice,
            self._folder,
            began,
            ready_by=self._ready_by,
            notes=(_NO_RANK,) if vacant and size is None else (),
        )

    @property
    def has_ranks(self) -> bool:
        return self._vacant is None

    @property
    def is_starting(self) -> bool:
        return any(not world.over for world in self.all())

    @property
    def is_unsettled(self) -> bool:
        return any(not world.over or world.is_undecided for world in self.all())

    def all(self) -> list[Attempt]:
        """The current worlds, the gravest first. One that has ended is current until another begins."""
        if self._vacant is not None:
            current = [self._vacant]
        else:
            current = [world for world in self._worlds if not world.superseded]
            current.sort(key=lambda world: gravity(world.report))
        for world in current:
            world.has_company = len(current) > 1
            if world.over and world.ended_at is None:
                world.ended_at = self._clock()
        if self._folder is not None and current:
            self._folder.lead(current[0].number)
        return current

    def reports(self) -> list[Report]:
        now = self._clock()
        reports = [world.ask(now) for world in self.all() if self.has_ranks]
        return sorted(reports, key=gravity)

    def host_says_ready(self) -> None:
        for world in self.all():
            world.host_says_ready(self._clock())

    def expect_endings(self, by_the_command: bool = False) -> None:
        self._command_end.told_to_stop(self._clock(), by_itself=by_the_command)

    def note_status(self, end: Exit) -> None:
        """At once, while the worlds still wait for news. Launchers pass a rank's SIGKILL on as 9 or 137."""
        for world in self.all():
            world.kill_unreported = end.signal != "SIGKILL" and end.status not in (9, 137)

    def command_ended(self, end: Exit, *, url: str = "", url_is_anothers: bool = False) -> None:
        """Decides the worlds that are neither ready nor failed. `url` is the one that was awaited."""
        self._command_end.decide(self._worlds or self.all(), end, self._clock(), url, url_is_anothers)

    def seal(self, *, incomplete_too: bool) -> None:
        """Ranks that arrive from now on belong to none of the worlds so far, whoever starts them."""
        for world in self._worlds:
            world.sealed |= incomplete_too or len(world.roster.entries) >= world.roster.size

    def close(self) -> None:
        for world in self.all():
            world.close(self._clock())
        self.all()
        if self._folder is not None:
            self._folder.flush(1.0)

    def find(self, seen: Snapshot, now: float) -> Attempt | None:
        if seen.session in self._dismissed:
            return None
        world = self._homes.get(seen.session) or self._place(seen, now)
        if world is None:
            self._dismiss(seen)
        elif self._command_end.is_expected(now) and (has_gone_wrong(seen) or seen.exit is not None):
            world.over |= not world.is_ending
        elif not world.over:
            world = self._mind_twins(world, seen, now)
        return world

    def _dismiss(self, seen: Snapshot) -> None:
        self._homes.pop(seen.session, None)
        self._dismissed[seen.session] = None
        if len(self._dismissed) > _MOST_DISMISSED:
            self._dismissed.popitem(last=False)

    def _place(self, seen: Snapshot, now: float) -> Attempt | None:
        """For a rank's first sighting."""
        origin = Origin.parse(seen.world)
        if origin.parent:
            self._unseat_ancestor(seen, origin, now)
        child, since = self._ancestors.get((seen.host, seen.pid), (None, now))
        if child is not None and now - seen.elapsed_sec < since and not _are_siblings(seen, child):
            return None
        kin = [each for each in self._worlds[::-1] if each.origin.family == origin.family and not each.sealed]
        for world in kin:
            if origin.meeting not in world.meetings:
                continue
            attempt = world.attempts.get(seen.host, origin.attempt)
            if attempt > origin.attempt and not world.over:
                return None
            if attempt < origin.attempt:
                world.give_up(now)
            elif not (world.over or world.is_ending):
                return self._seat(world, seen, origin, now)
            elif world.holder(seen.rank) is None and now - (world.ended_at or now) < _LATE_SEC:
                return None if world.over else self._admit(world, seen, origin)
            break
        for world in reversed(kin):
            if world.has_room_for(seen, origin):
                return self._admit(world, seen, origin)
        return self._found([seen], now)

    def _admit(self, world: Attempt, seen: Snapshot, origin: Origin) -> Attempt:
        world.admit(seen, origin)
        self._homes[seen.session] = world
        return world

    def _seat(self, world: Attempt, seen: Snapshot, origin: Origin, now: float) -> Attempt | None:
        """In a live world that knows the rank's meeting place."""
        holder = world.holder(seen.rank)
        if holder is None:
            return self._admit(world, seen, origin)
        if (theirs := Origin.parse(holder.world).meeting) != origin.meeting:
            # Two worlds after all. The one that came first stays.
            leaving = theirs if origin.meeting == world.origin.meeting else origin.meeting
            party = world.evict(leaving)
            if leaving == origin.meeting:
                return self._found([seen, *party], now)
            self._found(party, now)
        elif (holder.host, holder.pid) == (seen.host, seen.pid):
            if now - world.roster.began - seen.elapsed_sec < holder.armed_sec - 0.05:
                return None  # Late news of an arming that has since been replaced.
            self._dismiss(holder)
        elif holder.exit is not None:  # The same task runs another program.
            self._dismiss(holder)
            world.forget(seen.rank)
        else:
            world.twins.setdefault(seen.rank, seen)
        return self._admit(world, seen, origin)

    def _mind_twins(self, world: Attempt, seen: Snapshot, now: float) -> Attempt | None:
        """Second claims are a fault, unless the first claim ends or they make a whole world of their own."""
        twin, holder = world.twins.get(seen.rank), world.holder(seen.rank)
        if holder is None:
            return world
        if holder.session == seen.session:
            if twin is not None and exited_cleanly(seen):
                world.take(seen, now)
                self._dismiss(seen)
                world.forget(seen.rank)
                world.take(world.twins.pop(seen.rank), now)
                return None
        elif (holder.host, holder.pid) != (seen.host, seen.pid):
            if seen.exit is not None:
                self._dismiss(seen)
                world.twins.pop(seen.rank, None)
                return world
            world.twins[seen.rank] = seen
            if len(world.twins) >= world.roster.size:
                return self._found(world.evict_twins(), now)
        return world

    def _unseat_ancestor(self, child: Snapshot, origin: Origin, now: float) -> None:
        process = child.host, origin.parent
        if (known := self._ancestors.get(process)) is None or child.rank <= known[0].rank:
            self._ancestors[process] = child, now
            if len(self._ancestors) > _MOST_DISMISSED // 10:
                self._ancestors.popitem(last=False)
        for world in self._worlds:
            parent = None if world.over else world.member(process)
            if parent is None or _are_siblings(parent, child):
                continue
            if _are_alike(parent, child):
                self._dismiss(parent)
                world.forget(parent.rank)
            else:  # A world of launchers.
                world.over = world.superseded = True
                world.ended_at = now

    def _found(self, party: list[Snapshot], now: float) -> Attempt | None:
        if sum(not world.over for world in self._worlds) >= MOST_WORLDS:
            self._voice.fault(
                f"more than {MOST_WORLDS} worlds are starting at once; the rest are not watched"
            )
            for seen in party:
                self._dismiss(seen)
            return None
        first = party[0]
        armed_at = min(now - seen.elapsed_sec for seen in party)
        for world in self._worlds:
            # What began before a world had ended ran beside it, and does not replace it.
            if world.over and (world.ended_at or now) - 1.0 < armed_at:
                world.supersede(now)
        # A lone process beside the job, such as a proxy that spawns it, is not what the given size is about.
        size = None if first.world_size == 1 else self._size
        began = armed_at if self.has_ranks else self._began
        world = self._make(size, Origin.parse(first.world), began)
        self._worlds.append(world)
        self._vacant = None
        for seen in party:
            self._admit(world, seen, Origin.parse(seen.world))
            world.take(seen, now)
        self._drop_old_worlds()
        return world

    def _drop_old_worlds(self) -> None:
        ended = [world for world in self._worlds if world.over]
        ended.sort(key=lambda world: not world.superseded)
        for world in ended[:-_MOST_ENDED]:
            self._worlds.remove(world)
        for world in ended:
            for session in world.release(
                keep_report=(world.is_undecided or not world.superseded) and world in self._worlds
            ):
                if self._homes.get(session) is world:
                    self._dismiss(Snapshot(0, session=session))


def apparent_state(report: Report) -> State:
    """A provisional stall counts as one."""
    return state_of(report.findings) if report.findings else report.state


def gravity(report: Report) -> tuple[int, bool]:
    """Sorts the gravest first. A stall or failure with a culprit comes before one without."""
    state = apparent_state(report)
    blameless = state in ("stalled", "failed") and not any(each.culprits for each in report.findings)
    return _GRAVITY.index(state), blameless


def _are_alike(one: Snapshot, other: Snapshot) -> bool:
    return (
        one.world_size == other.world_size
        and Origin.parse(one.world).family == Origin.parse(other.world).family
    )


def _are_siblings(parent: Snapshot, child: Snapshot) -> bool:
    """A rank may start the other ranks itself."""
    return _are_alike(parent, child) and parent.rank != child.rank
