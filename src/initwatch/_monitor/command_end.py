"""What the end of the command means for its worlds, which depends on whether it was told to stop."""

from __future__ import annotations

from collections.abc import Sequence

from .._diagnosis.endings import REQUESTS_TO_END, ended
from .._model.evidence import Exit
from .attempt import Attempt

_EXPECTED_SEC = 60.0


class CommandEnd:
    def __init__(self, *, awaits_url: bool) -> None:
        self._awaits_url = awaits_url
        self._told_at: float | None = None
        self._has_ended_itself = False

    def told_to_stop(self, now: float, *, by_itself: bool) -> None:
        if by_itself and self._awaits_url:  # As a script does on its way out, with `kill 0`.
            self._has_ended_itself = True
        else:
            self._told_at = now

    def is_expected(self, now: float) -> bool:
        return self._told_at is not None and now < self._told_at + _EXPECTED_SEC

    def _was_stopped(self, end: Exit, now: float) -> bool:
        """A job may outlive a signal and go on to finish well. Any other ending is put down to the signal."""
        if self.is_expected(now) or (end.signal in REQUESTS_TO_END and not self._has_ended_itself):
            return True
        return self._told_at is not None and (self._awaits_url or not end.is_clean)

    def decide(
        self, worlds: Sequence[Attempt], end: Exit, now: float, url: str, url_is_anothers: bool
    ) -> None:
        """`url_is_anothers`: what answered at `url` was not this command."""
        current = [world for world in worlds if not world.superseded]
        for world in current:
            world.close(now)
        if self._was_stopped(end, now):
            for world in current:
                if world.report.state not in ("ready", "failed"):
                    world.keep_verdict(f"The command was told to stop, and {ended(end)}.", now)
        elif end.is_clean and not url:
            for world in worlds:
                if world.is_undecided or (not world.over and world.roster.all_done):
                    world.host_says_ready(now)
                elif not world.over and world.number:
                    world.keep_verdict(f"The command {ended(end)}, but not every rank was heard to end.", now)
        else:
            _fail(current, end, now, url, url_is_anothers)


def _fail(worlds: Sequence[Attempt], end: Exit, now: float, url: str, url_is_anothers: bool) -> None:
    before = f" before {url} answered" if url else ""
    if url_is_anothers:
        before = f", and what answers at {url} is another server"
    # One record is enough. With neither a rank nor a URL, the command's own status says all that there is.
    silently = any(world.report.state == "failed" or not (url or world.number) for world in worlds)
    for world in worlds:
        if world.report.state == "ready" and not url_is_anothers:
            if not end.is_clean:
                world.keep_verdict(f"Later the command {ended(end)}.", now)
        elif world.report.state == "failed":
            world.keep_verdict(f"The command {ended(end)}{before}.", now)
        else:
            world.command_failed(end, before, now, silently=silently)
            silently = True
