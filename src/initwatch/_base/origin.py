"""Where a rank comes from, which tells apart the worlds under one command. It travels as text in Snapshot.world.

Standard library only: this module loads in the rank.
"""

from __future__ import annotations

FOREGROUND, BACKGROUND = "foreground", "background"


class Origin:
    __slots__ = ("attempt", "family", "in_script", "parent", "rendezvous")

    def __init__(
        self, family: str = "", rendezvous: str = "", attempt: int = 0, parent: int = 0, in_script: str = ""
    ) -> None:
        self.family = family  # Identifies the launch. Ranks of two families are never one world.
        # Ranks that differ in this address may still be one world, in which one has a wrong port.
        self.rendezvous = rendezvous
        self.attempt = attempt  # How often its launcher has restarted it.
        self.parent = parent  # The pid of an ancestor that was armed as a rank, but may only be a launcher.
        # How it runs in the script from which it has inherited its rank. Empty if a launcher started it directly.
        self.in_script = in_script

    def __str__(self) -> str:
        text = f"{self.attempt}|{self.parent}|{self.family.replace('|', ' ')[:100]}|{self.rendezvous[-200:]}"
        return f"{text}|{self.in_script}" if self.in_script else text

    @staticmethod
    def parse(text: str) -> Origin:
        rest, _, in_script = text.rpartition("|")
        if in_script not in (FOREGROUND, BACKGROUND):
            rest, in_script = text, ""
        try:
            attempt, parent, family, rendezvous = rest.split("|", 3)
            return Origin(family, rendezvous, int(attempt), int(parent), in_script)
        except ValueError:
            return Origin(text)  # A rank that called arm() itself sends no origin.
