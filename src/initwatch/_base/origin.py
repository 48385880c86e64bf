"""Where a rank comes from, which tells apart the worlds under one command. It travels as text in Snapshot.world.

Standard library only: this module loads in the rank.
"""

from __future__ import annotations

_INHERITED = "|inherited"


class Origin:
    __slots__ = ("attempt", "family", "is_inherited", "parent", "rendezvous")

    def __init__(self, family: str = "", rendezvous: str = "", attempt: int = 0, parent: int = 0) -> None:
        self.family = family  # Identifies the launch. Ranks of two families are never one world.
        # The rendezvous address. Ranks that differ here may still be one world, in which one has a wrong port.
        self.rendezvous = rendezvous
        self.attempt = attempt  # How often its launcher has restarted it.
        self.parent = parent  # The pid of an ancestor that was armed as a rank, but may only be a launcher.
        self.is_inherited = (
            False  # Its parent has the same rank variables, as a script that a launcher started has.
        )

    def __str__(self) -> str:
        family = self.family.replace("|", " ")[:100]
        return (
            f"{self.attempt}|{self.parent}|{family}|{self.rendezvous[-200:]}{_INHERITED * self.is_inherited}"
        )

    @staticmethod
    def parse(text: str) -> Origin:
        try:
            attempt, parent, family, rendezvous = text.removesuffix(_INHERITED).split("|", 3)
            origin = Origin(family, rendezvous, int(attempt), int(parent))
        except ValueError:
            return Origin(text)  # A rank that called arm() itself sends no origin.
        origin.is_inherited = text.endswith(_INHERITED)
        return origin
