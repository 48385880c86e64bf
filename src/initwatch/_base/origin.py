"""Where a rank comes from, which tells apart the worlds under one command. It travels as text in Snapshot.world.

Standard library only: this module loads in the rank.
"""

from __future__ import annotations


class Origin:
    __slots__ = ("attempt", "family", "meeting", "parent")

    def __init__(self, family: str = "", meeting: str = "", attempt: int = 0, parent: int = 0) -> None:
        self.family = family  # Identifies the launch. Ranks of two families are never one world.
        # The rendezvous address. Ranks that differ here may still be one world, in which one has a wrong port.
        self.meeting = meeting
        self.attempt = attempt  # How often its launcher has restarted it.
        self.parent = parent  # The pid of an ancestor that was armed as a rank, but may only be a launcher.

    def __str__(self) -> str:
        return f"{self.attempt}|{self.parent}|{self.family.replace('|', ' ')[:100]}|{self.meeting[-200:]}"

    @staticmethod
    def parse(text: str) -> Origin:
        try:
            attempt, parent, family, meeting = text.split("|", 3)
            return Origin(family, meeting, int(attempt), int(parent))
        except ValueError:
            return Origin(text)  # A rank that called arm() itself sends no origin.
