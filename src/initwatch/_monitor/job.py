"""All the worlds under one command: which rank belongs to which, and which of them matters now.

Nobody announces a world, so each is made when its first rank arrives. A new rank joins the newest live world of
its launch that has the same rendezvous address. Failing that, it joins one that lacks its rank number, since it
may simply have a wrong port. If a rank number is then claimed twice with different addresses, they were two
worlds after all, and are split. A rank that belongs to no world, such as a launcher, is dismissed: its later
messages are ignored.

Whoever calls this holds the poller's lock, but for `expect_endings`.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from .._base.origin import Origin
from .._base.safe_log import SafeLog
from .._diagnosis.endings import has_gone_wrong
from .._model.evidence import Exit, Snapshot
from .._model.report import Report
from .._output.completion import completion
from .._output.folder.job_folder import JobFolder
from .._output.overview import apparent_state, has_culprit, severity
from . import scripts
from .attempt import Attempt, exited_cleanly
from .command_end import CommandEnd
from .outcome import ReadyBy
from .processes import Key, ProcessTable, ancestors_of
from .transport.messages import Processes
from .world import Listener

MOST_WORLDS = 512  # That are starting at one time.
_MOST_ENDED = 16
_MOST_DISMISSED = 50_000
_LATE_SEC = 10.0  # For this long after a world has ended, a rank that it lacks is not taken for a new world.


class _Placing(NamedTuple):
    session: str
    armed_at: float
    outside: bool


class Job:
    def __init__(
        self,
        world_size: int | None,
        period: float,
        log: SafeLog,
        *,
        report_dir: str | None = None,
        ready_by: ReadyBy = "ranks",
        clock: Callable[[], float] = monotonic,
        keep_watching: bool = False,
        listener: Listener | None = None,
        has_hook: bool = False,
    ) -> None:
        self.keep_watching, self.listener = keep_watching, listener
        self._size, self._period, self._log, self._clock = world_size, period, log, clock
        self._ready_by = ready_by
        self._folder = None if report_dir is None else JobFolder(report_dir, log)
        self._began = clock()
        self._numbers = itertools.count()
        self._worlds: list[Attempt] = []  # The oldest first.
        self._world_of: dict[str, Attempt] = {}  # By session.
        self._dismissed: OrderedDict[str, None] = OrderedDict()  # Sessions, the oldest first.
        # By host and pid, the processes that have started a rank: that child, and when it was first heard.
        self._ancestors: OrderedDict[tuple[str, int], tuple[Snapshot, float]] = OrderedDict()
        self._processes = ProcessTable()
        # By host and pid, how each rank's process was last placed.
        self._placed: OrderedDict[tuple[str, int], _Placing] = OrderedDict()
        self._command_end = CommandEnd(awaits_url=ready_by == "host", has_hook=has_hook)
        # World 0 gives the folder and `status` something to show until the first rank arrives.
        self._placeholder: Attempt | None = self._make(world_size, Origin(), self._began)

    def _make(self, size: int | None, origin: Origin, began: float) -> Attempt:
        number = next(self._numbers)
        return Attempt(
            number,
            origin,
            size,
            self._period,
            self._log,
            self._folder,
            began,
            self._ready_by,
            self,
        )

    def _beside(self, world: Attempt) -> list[Attempt]:
        return [other for other in self._worlds if other is not world and other.is_current]

    def other_processes(self, world: Attempt, now: float) -> list[Snapshot]:
        foreign = (rank for other in self._beside(world) for rank in other.roster.held())
        return self._processes.of_world(world.roster.held(), foreign, world.roster.began, now)

    def above_real_ranks(self, world: Attempt) -> set[Key]:
        ranks = ((other, rank) for other in self._beside(world) for rank in other.roster.held())
        return ancestors_of(rank for other, rank in ranks if rank.exit is None and other.is_real(rank))

    def has_worlds_beside(self, world: Attempt) -> bool:
        """A world that has become ready may run on unwatched, even after a later one has superseded it."""
        others = (other for other in self._worlds if other is not world)
        return any(other.is_current or other.report.state == "ready" for other in others)

    def expect_a_witness(self) -> None:
        """One will search the command's processes for ranks that cannot arm."""
        self._processes.expect_a_witness(self._began)

    def unsearched_sec(self, now: float) -> float:
        return self._processes.unsearched_sec(now)

    def duplicates_other_world(self, world: Attempt) -> bool:
        """Whether this world's verdict would only repeat another world's, or distract from it."""
        report, rest = world.report, [other for other in self._beside(world) if not other.has_no_rank]
        if world.has_no_rank and rest:
            return True
        state = apparent_state(report)
        if state not in ("stalled", "progressing") or not report.findings:
            return False
        first = report.findings[0]
        if (
            first.processes and not first.culprits
        ):  # Replicas share their server, and the oldest speaks of it.
            older = (other.report for other in rest if other.number < world.number and not other.over)
            return any(
                its.findings and (its.state, its.findings[0].processes) == (report.state, first.processes)
                for its in older
            )
        # A lone process that stalls beside a larger world, as a proxy does while its workers hang.
        is_a_proxy = report.world_size == 1 and any(other.report.world_size > 1 for other in rest)
        return is_a_proxy and state == "stalled" and not has_culprit(report)

    def take_processes(self, message: Processes, now: float) -> None:
        if not self._command_end.is_expected(now):
            if message.have_failed:
                self._processes.take_failed(message.snapshots, now)
            else:
                self._processes.take(message.session, message.snapshots, now, message.searched_sec)

    def first_process_to_raise(self, world: Attempt, now: float) -> Snapshot | None:
        return self._processes.first_to_raise(world.roster.began, now)

    @property
    def has_ranks(self) -> bool:
        return self._placeholder is None

    @property
    def is_watching(self) -> bool:
        return any(not world.over for world in self.all())

    @property
    def is_unsettled(self) -> bool:
        return any(world.is_starting or world.state == "ranks_gone" for world in self.all())

    def all(self) -> list[Attempt]:
        """The current worlds, the most severe first. One that has ended is current until another begins.

        This also updates what depends on that list: the worlds' labels, and which one the folder shows.
        """
        if self._placeholder is not None:
            current = [self._placeholder]
        else:
            current = [world for world in self._worlds if world.is_current]
            current.sort(key=lambda world: (not world.is_shown, severity(world.report)))
        are_several = sum(not world.has_no_rank for world in current) > 1
        for world in current:
            world.is_one_of_several = are_several
            if world.over and world.ended_at is None:
                world.ended_at = self._clock()
        if self._folder is not None and current:
            self._folder.set_leader(current[0].number)
        return current

    def reports(self) -> list[Report]:
        now = self._clock()
        reports = [world.ask(now) for world in self.all() if world.is_shown]
        reports = [report for report in reports if self.has_ranks or report.processes]
        return sorted(reports, key=severity)

    def host_says_ready(self) -> None:
        """A server with several worlds completes once, so one record stands for them all."""
        worlds = [world for world in self.all() if world.is_starting or world.state == "ranks_gone"]
        logged = {world.logged_state for world in worlds} - {""}
        for world in worlds:
            world.become_ready_silently(self._clock())
        if ready := [world.report for world in worlds if world.report.state == "ready"]:
            if record := completion(ready, has_logged=bool(logged), was_stalled="stalled" in logged):
                self._log.say(record, {"state": "ready", "culprits": []})

    def expect_endings(self, by_the_command: bool = False) -> None:
        self._command_end.told_to_stop(self._clock(), by_itself=by_the_command)

    def tell_of_stop(self) -> None:
        if self._command_end.is_expected(now := self._clock()):
            for world in self.all():
                world.tell_of_stop(now)

    def note_status(self, end: Exit) -> None:
        """Gives the command's status to worlds whose failure is still open. A rank's SIGKILL shows as 9 or 137."""
        for world in self.all():
            world.judge.kill_unreported = end.signal != "SIGKILL" and end.status not in (9, 137)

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
        self.all()  # Closing may have changed which world the folder should show.
        if self._folder is not None:
            self._folder.flush(1.0)

    def find(self, snapshot: Snapshot, now: float) -> Attempt | None:
        """The world that should take this snapshot, if any."""
        if snapshot.session in self._dismissed:
            return None
        world = self._world_of.get(snapshot.session) or self._place(snapshot, now)
        if world is None:
            self._dismiss(snapshot.session)
        elif self._command_end.is_expected(now) and (has_gone_wrong(snapshot) or snapshot.exit is not None):
            if not (world.is_ending or world.over):
                world.move("ends")  # The job was told to stop, so keep the verdict from before.
        elif not world.over and not self._share_a_place(world, snapshot, now):
            world = self._resolve_second_claims(world, snapshot, now)
        elif snapshot.session in self._dismissed:
            return None
        return world

    def _share_a_place(self, world: Attempt, snapshot: Snapshot, now: float) -> bool:
        """Of the processes of one script, the likeliest holds the rank, and the others stand aside.

        That is the one that has joined a group, or else the latest, since a script starts its sidecars first.
        Returns whether it has dealt with this snapshot.
        """
        holder = world.holder(snapshot.rank)
        world.aside.pop(snapshot.session, None)
        if holder is not None and holder.session == snapshot.session:
            return snapshot.exit is not None and self._pass_the_place_on(world, snapshot, now)
        if holder is None or holder.pid == snapshot.pid or not scripts.share_a_script(holder, snapshot):
            return False
        is_real, holds_really = world.is_real(snapshot), world.is_real(holder)
        if is_real and holds_really:
            return False
        world.second_claims.pop(snapshot.rank, None)
        if not holds_really and (is_real or holder.exit is not None or snapshot.pid > holder.pid):
            world.forget(holder.rank)
            world.admit(holder, Origin.parse(holder.world))
            world.aside[holder.session] = holder
        elif snapshot.exit is None:
            world.aside[snapshot.session] = snapshot
        else:
            self._dismiss(snapshot.session)
        return True

    def _pass_the_place_on(self, world: Attempt, gone: Snapshot, now: float) -> bool:
        """A sidecar does not succeed a real rank, but the script's next program does."""
        waiting = [other for other in world.aside.values() if other.rank == gone.rank and other.exit is None]
        if waiting and world.is_real(gone):
            since = scripts.ended_at(gone) if exited_cleanly(gone) else float("inf")
            waiting = [other for other in waiting if other.armed_at > since]
        if not waiting:
            return False
        self._dismiss(gone.session)
        world.forget(gone.rank)
        world.take(world.aside.pop(max(waiting, key=lambda other: other.pid).session), now)
        return True

    def _dismiss(self, session: str) -> None:
        self._world_of.pop(session, None)
        self._dismissed[session] = None
        if len(self._dismissed) > _MOST_DISMISSED:
            self._dismissed.popitem(last=False)

    def _place(self, snapshot: Snapshot, now: float) -> Attempt | None:
        """Chooses the world for a rank's first snapshot."""
        origin = Origin.parse(snapshot.world)
        if not self._settle_outside_claims(snapshot, origin):
            return None
        if origin.parent:
            self._drop_ancestor(snapshot, origin, now)
        if self._is_launcher(snapshot, now):
            return None
        related = [
            world for world in self._worlds if world.origin.family == origin.family and not world.sealed
        ]
        if world := next(
            (world for world in reversed(related) if origin.rendezvous in world.rendezvous_addresses), None
        ):
            attempt = world.attempts.get(snapshot.host, origin.attempt)
            if attempt > origin.attempt and not world.over:
                return None  # A late rank of an attempt that has been replaced.
            if attempt < origin.attempt:
                world.give_up(now)
            elif not (world.over or world.is_ending):
                return self._join(world, snapshot, origin, now)
            elif world.holder(snapshot.rank) is None and now - (world.ended_at or now) < _LATE_SEC:
                return None if world.over else self._admit(world, snapshot, origin)
        # Seen from outside, a rank has only the variables that it began with, so its launch may seem another.
        related += (
            each for each in self._worlds if (snapshot.outside or each.has_outside) and not each.sealed
        )
        world = next((world for world in related if world.has_room_for(snapshot, origin)), None)
        return self._admit(world, snapshot, origin) if world else self._new_world([snapshot], now)

    def _settle_outside_claims(self, snapshot: Snapshot, origin: Origin) -> bool:
        """A rank that is watched from outside gives way when it arms, or when a descendant turns out to be the rank.

        False if this one must give way, to a process that has armed before.
        """
        for pid in (snapshot.pid, *snapshot.ancestors):
            if (placed := self._placed.get((snapshot.host, pid))) is None:
                continue
            if placed.outside and pid != snapshot.pid:
                origin.parent = origin.parent or pid
            elif placed.outside and (world := self._world_of.get(placed.session)) and not world.over:
                self._dismiss(placed.session)
                if (held := world.member((snapshot.host, pid))) is not None:
                    world.forget(held.rank)
            elif snapshot.outside and not placed.outside:
                if (
                    pid != snapshot.pid or placed.armed_at >= snapshot.armed_at
                ):  # Or else the pid is used again.
                    return False
        self._placed[snapshot.host, snapshot.pid] = _Placing(
            snapshot.session, snapshot.armed_at, snapshot.outside
        )
        if len(self._placed) > _MOST_DISMISSED:
            self._placed.popitem(last=False)
        return True

    def _is_launcher(self, snapshot: Snapshot, now: float) -> bool:
        """Whether a rank that was heard earlier has named this process as its ancestor."""
        child, since = self._ancestors.get((snapshot.host, snapshot.pid), (None, now))
        return child is not None and now - snapshot.elapsed_sec < since and not _are_siblings(snapshot, child)

    def _admit(self, world: Attempt, snapshot: Snapshot, origin: Origin) -> Attempt:
        world.admit(snapshot, origin)
        self._world_of[snapshot.session] = world
        return world

    def _join(self, world: Attempt, snapshot: Snapshot, origin: Origin, now: float) -> Attempt | None:
        """Adds a rank to a live world with its rendezvous address, where another process may hold its number."""
        holder = world.holder(snapshot.rank)
        if holder is None:
            return self._admit(world, snapshot, origin)
        if (theirs := Origin.parse(holder.world).rendezvous) != origin.rendezvous:
            # They are two worlds after all. The ranks with the world's first address stay, and the others leave.
            leaving = theirs if origin.rendezvous == world.origin.rendezvous else origin.rendezvous
            members = world.evict(leaving)
            if leaving == origin.rendezvous:
                return self._new_world([snapshot, *members], now)
            self._new_world(members, now)
        elif (holder.host, holder.pid) == (snapshot.host, snapshot.pid):
            if now - world.roster.began - snapshot.elapsed_sec < holder.armed_sec - 0.05:
                return None  # A late message from an earlier arm() of the same process.
            self._dismiss(holder.session)
        elif holder.exit is not None:  # The launcher's task has gone on to its next program.
            self._dismiss(holder.session)
            world.forget(snapshot.rank)
        else:
            world.second_claims.setdefault(snapshot.rank, snapshot)
        return self._admit(world, snapshot, origin)

    def _resolve_second_claims(self, world: Attempt, snapshot: Snapshot, now: float) -> Attempt | None:
        """Two processes with one rank are reported as a fault, with two exceptions.

        If the first exits cleanly, the second takes its place. If every rank is claimed twice, the second
        claims become a world of their own.
        """
        second_claim, holder = world.second_claims.get(snapshot.rank), world.holder(snapshot.rank)
        if holder is None:
            return world
        if holder.session == snapshot.session:
            if second_claim is not None and exited_cleanly(snapshot):
                world.take(snapshot, now)
                self._dismiss(snapshot.session)
                world.forget(snapshot.rank)
                world.take(world.second_claims.pop(snapshot.rank), now)
                return None
        elif (holder.host, holder.pid) != (snapshot.host, snapshot.pid):
            if snapshot.exit is not None:
                self._dismiss(snapshot.session)
                world.second_claims.pop(snapshot.rank, None)
                return world
            world.second_claims[snapshot.rank] = snapshot
            if len(world.second_claims) >= world.roster.size:
                return self._new_world(world.evict_second_claims(), now)
        return world

    def _drop_ancestor(self, child: Snapshot, origin: Origin, now: float) -> None:
        """Removes `child`'s ancestor from its world: it had a rank's variables, but only launches ranks."""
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
                self._dismiss(parent.session)
                world.forget(parent.rank)
            else:  # Its whole world consists of launchers, as when srun starts torchrun.
                world.move("ends")
                world.move("is_replaced")
                world.ended_at = now

    def _new_world(self, members: list[Snapshot], now: float) -> Attempt | None:
        if sum(not world.over for world in self._worlds) >= MOST_WORLDS:
            self._log.fault(f"more than {MOST_WORLDS} worlds are starting at once; the rest are not watched")
            for snapshot in members:
                self._dismiss(snapshot.session)
            return None
        first = members[0]
        armed_at = min(now - snapshot.elapsed_sec for snapshot in members)
        for world in self._worlds:
            # A new world replaces those that had ended when it began, and not those that it ran beside.
            have_steps_ended = world.has_no_rank and all(
                rank.exit is not None for rank in world.roster.held()
            )
            if have_steps_ended or (world.over and (world.ended_at or now) - 1.0 < armed_at):
                world.supersede(now)
        # --world-size does not apply to a lone process beside the job, such as a proxy that spawns it.
        size = None if first.world_size == 1 else self._size
        began = armed_at if self.has_ranks else self._began
        world = self._make(size, Origin.parse(first.world), began)
        self._worlds.append(world)
        if self._placeholder is not None:
            self._placeholder.move("is_replaced")
            self._placeholder = None
        for snapshot in members:
            self._admit(world, snapshot, Origin.parse(snapshot.world))
            world.take(snapshot, now)
        self._drop_old_worlds()
        return world

    def _drop_old_worlds(self) -> None:
        ended = [world for world in self._worlds if world.over]
        ended.sort(key=lambda world: world.is_current)
        for world in ended[:-_MOST_ENDED]:
            self._worlds.remove(world)
        for world in (
            world for world in ended if world.state != "down"
        ):  # It still hears whether its ranks linger.
            keep_report = world.state != "replaced" and world in self._worlds
            for session in world.release(keep_report):
                if self._world_of.get(session) is world:
                    self._dismiss(session)


def _are_alike(one: Snapshot, other: Snapshot) -> bool:
    same_launch = Origin.parse(one.world).family == Origin.parse(other.world).family
    return same_launch and one.world_size == other.world_size


def _are_siblings(parent: Snapshot, child: Snapshot) -> bool:
    """Whether both are ranks of one world, as when rank 0 starts the others itself."""
    return _are_alike(parent, child) and parent.rank != child.rank
