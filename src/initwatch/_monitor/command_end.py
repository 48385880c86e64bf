"""What the end of the command means for the worlds that it has started.

If it was told to stop, each keeps its verdict. If it exited cleanly and no URL was awaited, those whose ranks
have all finished become ready. Otherwise those that were not ready have failed, and after a bad end so have those
that were watched on. However it ends, it can no longer handle a failure.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._diagnosis.endings import REQUESTS_TO_END, ended
from .._model.evidence import Exit
from . import lifecycle
from .attempt import Attempt

_EXPECTED_SEC = 60.0  # For this long after a signal to the job, the death of a rank is no failure.


class CommandEnd:
    def __init__(self, *, awaits_url: bool, has_hook: bool) -> None:
        self._awaits_url, self._has_hook = awaits_url, has_hook
        self._state: lifecycle.CommandState = "running"
        self._signalled_at = 0.0

    def told_to_stop(self, now: float, *, by_itself: bool) -> None:
        # A script that gives up may clean up with `kill 0`. If its server never answered, that is a failure.
        event: lifecycle.CommandEvent = "signals_itself" if by_itself and self._awaits_url else "is_signalled"
        if event == "is_signalled":
            self._signalled_at = now
        self._state = lifecycle.after(lifecycle.COMMAND, self._state, event)

    def _state_at(self, now: float) -> lifecycle.CommandState:
        is_long_ago = now >= self._signalled_at + _EXPECTED_SEC
        return lifecycle.after(lifecycle.COMMAND, self._state, "outlives_it") if is_long_ago else self._state

    def is_expected(self, now: float) -> bool:
        return self._state_at(now) == "told_to_stop"

    def _was_stopped(self, end: Exit, now: float) -> bool:
        """Whether a signal explains the end. Long after one, it explains any end but a successful one."""
        state = self._state_at(now)
        if state == "told_to_stop" or (end.signal in REQUESTS_TO_END and state != "giving_up"):
            return True
        return state == "outlived_a_signal" and (self._awaits_url or not end.is_clean)

    def decide(
        self, worlds: Sequence[Attempt], end: Exit, now: float, url: str, url_is_anothers: bool
    ) -> None:
        """`url_is_anothers` means that what answered at `url` was another server, not this command."""
        current = [world for world in worlds if world.is_current]
        was_stopped, has_succeeded = self._was_stopped(end, now), end.is_clean and not url
        for world in current:
            if not (was_stopped or has_succeeded):
                world.recall_failure(now)
            world.close(now)
            world.confirm_failure(now)
        if was_stopped:
            for world in current:
                if world.report.state not in ("ready", "failed"):
                    world.end_with_note(f"The command was told to stop, and {ended(end)}.", now)
        elif has_succeeded:
            for world in worlds:
                world.command_succeeded(end, now)
        else:
            self._fail(sorted(current, key=lambda world: world.has_no_rank), end, now, url, url_is_anothers)

    def _fail(
        self, worlds: Sequence[Attempt], end: Exit, now: float, url: str, url_is_anothers: bool
    ) -> None:
        before = f" before {url} answered" if url else ""
        if url_is_anothers:
            before = f", and what answers at {url} is another server"
        is_told = any(world.report.state == "failed" for world in worlds)
        for world in worlds:
            if (
                world.report.state == "ready"
                and not url_is_anothers
                and (end.is_clean or not world.is_serving)
            ):
                if not end.is_clean:
                    world.end_with_note(f"Later the command {ended(end)}.", now)
            elif world.report.state == "failed":
                world.end_with_note(f"The command {ended(end)}{'' if world.is_serving else before}.", now)
            else:
                # With neither a rank, a URL nor a hook, the exit status says it all.
                silently = not (url or world.number or self._has_hook)
                when = "" if world.is_serving and not url_is_anothers else before
                world.command_failed(end, when, now, is_repeat=is_told, silently=silently)
                is_told = True
