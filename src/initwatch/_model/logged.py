"""Evidence that only a log has: the waits that ranks have told of, and the lines that tell of them."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from .claims import Wait

NETWORK_SETTING = "NCCL's network"  # Among a snapshot's settings.

# How a log shows that a rank is not in the wait of the others:
#   named     another rank's error names it;
#   counted   its own count of collectives says so;
#   silent    it has logged no wait, and the log would have shown one;
#   unended   it has begun a step of its own work, and not ended it as others have;
#   behind    it has not logged the step that others have come to.
Absence = Literal["", "named", "counted", "silent", "unended", "behind"]
# How a logged wait ended. Empty: the log has only its beginning.
Outcome = Literal["", "timed_out", "lost_peer"]


class LogLine(Struct, frozen=True, gc=False):
    file: str
    number: int  # From 1. 0 for a file that has no lines.
    text: str  # The part that matters.

    def is_before(self, other: LogLine) -> bool:
        """Lines of two files have no order."""
        return self.file == other.file and self.number < other.number


class LoggedRank(Struct):
    """What a log says of one rank, besides its snapshot."""

    lines: list[LogLine] = []  # Those that show the fields below, the most telling first.
    stack_lines: list[LogLine | None] = []  # For each of the snapshot's threads, its innermost frame's.
    setting_line: LogLine | None = None  # The one that gives `NETWORK_SETTING`.
    wait: Wait | None = None
    outcome: Outcome = ""
    awaits: tuple[int, ...] = ()  # The ranks that its error names as missing.
    store: str = ""  # The address of the store, if it could not connect to that.
    absence: Absence = ""


class LogEvidence(Struct):
    ranks: dict[int, LoggedRank] = {}
    unranked: list[LoggedRank] = []  # The waits of processes whose rank the log does not say.
    remarks: list[LogLine] = []  # Lines of no rank, such as a server's that it is still waiting.
    has_store: bool = False  # Some process has opened the store, or has reached it.
    first_failed: int | None = None  # The rank that torchrun calls the root cause.
    shows_no_hang: bool = False  # Every step that it tells of has ended, and nothing complains.
    lacks_nccl_start: bool = False  # It lacks the start of the communicator in which some rank was last.
    notes: list[str] = []  # For the reader of the report.
    has_several_files: bool = False
