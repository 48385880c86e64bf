"""The witness's running account of its rank, from the board, the rank's messages and the latest look."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from typing import Any

from msgspec import structs

from .._base.formatting import clean
from .._base.masking import mask
from .._base.settings import look_interval
from .._diagnosis.endings import REQUESTS_TO_END
from .._model.evidence import Exit, Failure, Frame, Snapshot, Span, Stage
from .._probes import procfs
from .._probes.limit import Limiter
from .._rank.shared_state import (
    ENDED_AT,
    ENDED_BY,
    ENDED_WITHIN_SEC,
    EXIT_AT,
    FAILED_AT,
    PAUSES,
    READY_AT,
    STAMP,
    SharedState,
)
from .sampler_thread import Look

_HANDLER_SEC = 1.0  # Any error this soon after a signal may be its handler's.
_LEFT = "it is no longer watched: it called exec(), or closed every descriptor"


def _described(pid: int) -> str:
    """By its title, such as VLLM::EngineCore, or its program."""
    try:
        with contextlib.closing(Limiter(0.1)) as limit:
            program = os.path.basename(limit("command", lambda: procfs.command(pid))[0]).strip()
    except OSError:
        program = ""
    return f'pid {pid} "{clean(mask(program), 60)}"' if program else f"pid {pid}"


class SnapshotBuilder:
    def __init__(self, board: SharedState, brief: dict[str, Any], inside: bool) -> None:
        self._board, self._brief = board, brief
        self._armed_at: float = brief["armed_at"]
        self._serial = 0
        self._passed: deque[str] = deque(maxlen=32)
        self._failed_in: tuple[str, ...] = ()
        self._fingerprint = ""
        self._sender = (0, "")  # The last ancestor to signal it, and its description.
        if inside:
            try:
                self._fingerprint = procfs.fingerprint(brief["pid"])
            except OSError:
                pass
        self.failure: Failure | None = None
        self.status: tuple[str, ...] = ()
        self.exit: Exit | None = None
        self.died_at = 0.0
        self.left_at = 0.0  # When it went on without its watcher.

    @property
    def stage(self) -> Stage:
        cells = self._board.cells
        return "failed" if cells[FAILED_AT] else "ready" if cells[READY_AT] else "starting"

    @property
    def exit_began(self) -> float:
        return float(self._board.cells[EXIT_AT])

    @property
    def _was_killed(self) -> bool:
        return (
            self.exit is not None and self.exit.signal in (*REQUESTS_TO_END, "SIGKILL") and not self.exit.oom
        )

    def note_failure(self, failure: dict[str, Any]) -> None:
        frames = tuple(
            Frame(clean(file, 400), line, clean(name, 200)) for file, line, name in failure["frames"]
        )
        causes = tuple(clean(mask(cause)) for cause in failure["causes"])
        self.failure = Failure(clean(mask(failure["message"])), frames, causes)
        self._failed_in = tuple(map(clean, failure.get("phase", ())))

    def _ended_by(self) -> str:
        """From the note that `_integrations.kill_notes` leaves."""
        cells = self._board.cells
        told_at, sender = cells[ENDED_AT], int(cells[ENDED_BY])
        if sender in (0, self._brief["pid"]):  # A child that the rank has just forked has the board open too.
            return ""
        if self._sender[0] != sender:
            self._sender = sender, _described(sender)
        return self._sender[1] if self._follows_from(told_at) else ""

    def _follows_from(self, told_at: float) -> bool:
        """Whether the rank's ending is one that a signal at that time would bring. It may have outlived it."""
        if failed_at := self._board.cells[FAILED_AT]:
            raised = self.failure.message if self.failure else ""
            is_interrupt = raised.startswith(("KeyboardInterrupt", "SystemExit"))
            return bool(0 <= failed_at - told_at < (ENDED_WITHIN_SEC if is_interrupt else _HANDLER_SEC))
        if self._was_killed:  # Also if it had begun to exit by itself, and its teardown was cut short.
            return 0 <= self.died_at - told_at < ENDED_WITHIN_SEC
        has_crashed = self.exit is not None and bool(self.exit.signal) and not self.exit_began
        return not has_crashed and 0 <= (self.exit_began or self.died_at) - told_at < ENDED_WITHIN_SEC

    def finished_phases(self) -> list[Span]:
        """Those that have finished since the last call."""
        self._serial, finished = self._board.finished_after(self._serial)
        spans = [
            Span(clean(name), start - self._armed_at, end - self._armed_at) for name, start, end in finished
        ]
        self._passed.extend(span.name for span in spans if span.name not in self._passed)
        return spans

    def snapshot(self, now: float, look: Look | None) -> Snapshot:
        brief, cells, stage = self._brief, self._board.cells, self.stage
        phases, period = self._board.open_phases(), self._board.period(brief["period"])
        stamp = cells[STAMP]
        seen = Snapshot(rank=0)
        if look is not None and look.stamp == stamp:
            # The quiet before the first look counts only as far as that look was on time.
            watched = look.time - max(look.first - look_interval(period) / 2, stamp)
            seen = structs.replace(look.evidence, looked_sec=watched if look.number > 1 else 0.0)
        # A rank that a hook armed may simply have finished. If it is then killed in its teardown, as in
        # MPI_Finalize when another rank fails, it went at that later time.
        had_finished = stage == "ready" or (brief["automatic"] and self._was_killed)
        ended = cells[FAILED_AT] or (0.0 if had_finished else self.exit_began) or self.died_at
        last = cells[READY_AT] or ended
        names = tuple(clean(name) for name, *_ in phases)
        return structs.replace(
            seen,
            **{
                name: brief[name]
                for name in ("rank", "pid", "session", "armed_at", "world_size", "automatic")
            },
            host=clean(brief["host"]),
            world=clean(brief["world"]),
            stage=stage,
            liveness="dead" if self.exit is not None else "unreachable" if self.left_at else seen.liveness,
            period=period,
            paused=bool(cells[PAUSES]),
            phase=() if stage == "ready" else self._failed_in or names,
            passed=tuple(self._passed),
            spans=tuple(
                Span(name, start - self._armed_at, last - self._armed_at if last else None)
                for name, (_, start, *_) in zip(names, phases, strict=True)
            ),
            elapsed_sec=now - self._armed_at,
            quiet_sec=max(now - stamp, 0.0),
            ready_sec=cells[READY_AT] - self._armed_at if cells[READY_AT] else None,
            ending_sec=max(now - ended, 0.0) if ended else None,
            status=self.status,
            missing=(_LEFT,) if self.left_at else seen.missing,
            silent_sec=now - self.left_at if self.left_at else 0.0,
            failure=self.failure,
            ended_by=self._ended_by(),
            # How a ready rank fares in its own teardown is no business of the startup's.
            exit=Exit(status=0) if self.exit and stage == "ready" and self.exit_began else self.exit,
            process=self._fingerprint,
        )
