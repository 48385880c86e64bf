"""How a hang is described: what the ranks do, what the proxy sets up, and the right verdict."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class HangRun:
    """One run of a hang, as the proxy and each rank see it."""

    folder: Path
    size: int
    culprit: int
    rank: int = -1  # Stays -1 in the proxy.
    shared: dict[str, str] = field(default_factory=dict)  # What `Hang.around` tells the ranks.

    @property
    def guilty(self) -> bool:
        return self.rank == self.culprit

    def barrier(self) -> None:
        """A barrier that needs no library."""
        (self.folder / f"arrived-{self.rank}").touch()
        while len(list(self.folder.glob("arrived-*"))) < self.size:
            time.sleep(0.05)


@dataclass(frozen=True)
class Hang:
    name: str
    about: str
    cause: str  # The right answer. It is for tests and the scoreboard: the diagnosis never sees it.
    play: Callable[[HangRun], object]  # In each armed rank, before the final barrier.
    around: Callable[[HangRun], AbstractContextManager[object]] = nullcontext  # Runs in the proxy.
    culprits: Callable[[HangRun], list[int]] = lambda job: [job.culprit]
    launched: Callable[[HangRun, int], bool] = lambda job, rank: True
