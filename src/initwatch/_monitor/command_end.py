"""What the end of the command means for the worlds that it has started.

If it was told to stop, each keeps its verdict. If it exited cleanly and no URL was awaited, those whose ranks
have all finished become ready. Otherwise those that were not ready have failed, and after a bad end so have those
that were watched on.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._diagnosis.endings import REQUESTS_TO_END, ended
from .._model.evidence import Exit
from .attempt import Attempt

_EXPECTED_SEC = 60.0  # For this long after a signal to the job, the death of a rank is no failure.


class CommandEnd:
    def __init__(self, *, awaits_url: bool) -> None:
        self._awaits_url = awaits_url
        self._signalled_at: float | None = None
        self._signalled_itself = False

    def told_to_stop(self, now: float, *, by_itself: bool) -> None:
        # A script that gives up may clean up with `kill 0`. If its server never answered, that is a failure.
        if by_itself and self._awaits_url:
            self._signalled_itself = True
        else:
            self._signalled_at = now

    def is_expected(self, now: float) -> bool:
        return self._signalled_at is not None and now < self._signalled_at + _EXPECTED_SEC

    def _was_stopped(self, end: Exit, now: float) -> bool:
        """Whether a signal explains the end. Long after one, it explains any end but a successful one."""
        if self.is_expected(now) or (end.signal in REQUESTS_TO_END and not self._signalled_itself):
            return True
        return self._signalled_at is not None and (self._awaits_url or not end.is_clean)

    def decide(
        self, worlds: Sequence[Attempt], end: Exit, now: float, url: str, url_is_anothers: bool
    ) -> None:
        """`url_is_anothers` means that what answered at `url` was another server, not this command."""
        current = [world for world in worlds if not world.superseded]
        for world in current:
            world.close(now)
        if self._was_stopped(end, now):
            for world in current:
                if world.report.state not in ("ready", "failed"):
                    world.end_with_note(f"The command was told to stop, and {ended(end)}.", now)
        elif end.is_clean and not url:
            for world in worlds:
                if world.is_undecided or (not world.over and world.roster.all_done):
                    world.host_says_ready(now)
                elif not world.over and world.number:
                    world.end_with_note(
                        f"The command {ended(end)}, but not every rank was heard to end.", now
                    )
        else:
            _fail(current, end, now, url, url_is_anothers)


def _fail(worlds: Sequence[Attempt], end: Exit, now: float, url: str, url_is_anothers: bool) -> None:
    before = f" before {url} answered" if url else ""
    if url_is_anothers:
        before = f", and what answers at {url} is another server"
    # Log one failure at most. With neither a rank nor a URL log none, since the exit status says it all.
    silently = any(world.report.state == "failed" or not (url or world.number) for world in worlds)
    for world in worlds:
        if world.report.state == "ready" and not url_is_anothers and (end.is_clean or not world.is_serving):
            if not end.is_clean:
                world.end_with_note(f"Later the command {ended(end)}.", now)
        elif world.report.state == "failed":
            world.end_with_note(f"The command {ended(end)}{'' if world.is_serving else before}.", now)
        else:
            world.command_failed(
                end, "" if world.is_serving and not url_is_anothers else before, now, silently=silently
            )
            silently = True
