"""The monitor's thread: takes sightings from the network, hands them to worlds, and answers questions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import monotonic
from typing import NamedTuple, Protocol

from msgspec import structs

from .._base import native
from .._base.masking import conceal
from .._base.safe_log import SafeLog
from .._base.threads import OwnThread, wait_for_end, wait_until
from .._channel import messages
from .._channel.messages import Answer, Goodbye, Question, Receipt, Sighting
from .._model.evidence import Snapshot
from .._relay.handle import Relay, Reply, Unavailable
from . import registry
from .world import World

_TICK_SEC, _RESTING_TICK_SEC = 0.04, 0.15
_OWN_PAUSE_SEC = 0.5
_LONG_PAUSE_SEC = 2.0  # Queues may have filled, and a witness that left meanwhile took its last words along.
_GOODBYES_SEC = 1.0
_FORGET_SEC = 60.0
LOOK_SEC = 1.7  # How long the ranks are watched before a question is answered.
_MOST_QUESTIONS = 32
_NO_DESCRIPTORS = "the monitor ran out of file descriptors, so it may not hear every rank: raise `ulimit -Hn`"


class _Witness(NamedTuple):
    peer: bytes
    heard: float
    says_goodbye: bool


class Worlds(Protocol):
    def find(self, seen: Snapshot, now: float) -> World | None:
        """The world that a rank belongs to."""

    def all(self) -> Iterable[World]: ...


class OneWorld:
    def __init__(self, world: World) -> None:
        self._world = world

    def find(self, seen: Snapshot, now: float) -> World:
        return self._world

    def all(self) -> Iterable[World]:
        return (self._world,)


class Poller:
    def __init__(
        self, worlds: Worlds, relay: Relay, token: str, voice: SafeLog, report_dir: str | None
    ) -> None:
        """It closes `relay`."""
        self.lock = native.RLock()  # Held whenever a world is touched.
        self._worlds, self._voice = worlds, voice
        conceal(token)
        self._relay = relay
        self.address = self._relay.port.address
        self._questions: dict[bytes, float] = {}
        self._replies: list[Reply] = []  # Sent after each turn.
        self._stopping = False
        self._closing = self._said_closing = False
        self._staying: dict[str, _Witness] = {}  # By session, the least lately heard first.
        self._turned_at = monotonic()
        self.deaf_at = -float("inf")  # When news could last have been lost.
        self._thread = OwnThread("monitor", self._run)
        try:
            self._thread.start()
        except RuntimeError:
            self._relay.close()
            raise Unavailable("no thread can start") from None
        self._entry = registry.enter(self._relay.port.local_address, token, report_dir)

    def wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        """`condition` is asked under the lock."""

        def holds() -> object:
            with self.lock:
                return condition()

        return wait_until(holds, timeout)

    def close(self) -> None:
        """Stays a moment for the witnesses, which would otherwise look for the monitor in vain and say so.

        ZeroMQ drops what a peer has not read when its connection goes, and a startup can be over before
        its witnesses have even connected.
        """

        def all_know() -> bool:
            ready = (world for world in self._worlds.all() if world.report.state == "ready")
            owed = any(witness.says_goodbye for witness in self._staying.values())
            return not owed and all(len(world.heard_from) >= world.roster.size for world in ready)

        self._closing = True
        self.wait_until(all_know, _GOODBYES_SEC)
        self._stopping = True
        wait_for_end(self._thread, 5.0)
        registry.leave(self._entry)

    def _run(self) -> None:
        relay, resting = self._relay, False
        try:
            while not self._stopping:
                try:
                    received = relay.receive(_RESTING_TICK_SEC if resting else _TICK_SEC)
                    with self.lock:
                        self._turn(received)
                        worlds = list(self._worlds.all())
                        resting = not self._closing and all(world.is_at_rest for world in worlds)
                        ranks = sum(world.roster.size for world in worlds)
                    replies, self._replies = self._replies, []
                    relay.send(replies, ranks)
                except Exception as error:
                    self._voice.fault("the monitor met a fault, and carries on", error)
                    native.sleep(_TICK_SEC)
        finally:
            relay.close()

    def _turn(self, received: list[tuple[bytes, bytes]]) -> None:
        now = monotonic()
        gap, self._turned_at = now - self._turned_at, now
        worlds = self._worlds
        if self._relay.is_late or gap > _LONG_PAUSE_SEC:
            self.deaf_at = now
        # This process was stopped, starved or kept from the GIL; or the relay is not at work.
        if gap > _OWN_PAUSE_SEC or self._relay.is_late:
            for each in worlds.all():
                each.roster.excuse(gap)
        for peer, data in received:
            self._take(peer, data, now)
        for world in worlds.all():
            self._mind_the_relay(world)
            world.tick(now)
            if world.has_news:
                world.has_news = False
                self._tell(world, structs.replace(world.receipt(0, now), look=not world.over))
        if self._closing and not self._said_closing:
            self._said_closing = True
            self._reply([witness.peer for witness in self._staying.values()], Receipt(closing=True))
        while self._staying and now - self._staying[oldest := next(iter(self._staying))].heard > _FORGET_SEC:
            del self._staying[oldest]
        if due := [peer for peer, when in self._questions.items() if when <= now]:
            self._questions = {peer: when for peer, when in self._questions.items() if when > now}
            self._reply(due, Answer([each.ask(now) for each in worlds.all()]))

    def _mind_the_relay(self, world: World) -> None:
        if self._relay.lost_for_good and not world.is_blind:
            world.go_blind(f"no rank can be heard any more ({self._relay.lost_for_good})")
        elif self._relay.is_full and not world.over and world.roster.lacks_ranks:
            self._voice.fault(_NO_DESCRIPTORS)
            world.roster.missing = (_NO_DESCRIPTORS,)

    def _reply(self, peers: list[bytes], message: Receipt | Answer) -> None:
        self._replies.append((peers, messages.encode(message)))

    def _take(self, peer: bytes, data: bytes, now: float) -> None:
        try:
            message = messages.decode_upward(data)
        except messages.Malformed as error:
            what = "the monitor drops messages that are malformed or past its limits"
            self._voice.fault(what, str(error)[:200])
            return
        if isinstance(message, Sighting):
            self._take_sighting(peer, message, now)
        elif isinstance(message, Goodbye):
            self._staying.pop(message.session, None)
        else:
            self._take_question(peer, message, now)

    def _take_sighting(self, peer: bytes, sighting: Sighting, now: float) -> None:
        seen = sighting.snapshot
        self._staying.pop(seen.session, None)
        if seen.exit is None:
            # A thread whose rank is ready goes with its process, and says nothing.
            self._staying[seen.session] = _Witness(
                peer, now, says_goodbye=not seen.process or seen.stage == "starting"
            )
        receipt = Receipt(sighting.serial, over=True)
        if (world := self._worlds.find(seen, now)) is not None:
            world.take(seen, now)
            receipt = world.receipt(sighting.serial, now)
            receipt.over |= world.roster.has_no_room_for(seen)  # Or each would keep a descriptor.
        receipt.closing = self._closing
        self._reply([peer], receipt)

    def order_looks(self) -> bool:
        """Has the ranks looked at now, where that could tell more. True if so. Call it under the lock."""
        unsettled = [
            each
            for each in self._worlds.all()
            if each.roster.entries and not each.over and each.report.state != "stalled"
        ]
        for world in unsettled:
            world.has_news = True
        return bool(unsettled)

    def _take_question(self, peer: bytes, question: Question, now: float) -> None:
        self._reply([peer], Receipt())
        if len(self._questions) < _MOST_QUESTIONS:
            self._questions.setdefault(peer, now + (LOOK_SEC if question.fresh and self.order_looks() else 0))

    def _tell(self, world: World, receipt: Receipt) -> None:
        witnesses = (self._staying.get(entry.seen.session) for entry in world.roster.entries.values())
        self._reply([witness.peer for witness in witnesses if witness is not None], receipt)
