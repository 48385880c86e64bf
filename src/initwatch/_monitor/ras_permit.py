"""The permission to ask NCCL's RAS, which a world renews or withdraws at each verdict. Pure."""

from __future__ import annotations

from .._diagnosis import ras
from .._diagnosis.ras import note_if_withheld
from .._model.report import Report

_LASTS_SEC = 2.0
_LOOK_SEC = 60.0  # The least time between looks that are ordered only to make RAS safe to ask.


class RasPermit:
    def __init__(self, now: float) -> None:
        self._rank: int | None = None
        self._until = self._next_look = now

    def rank(self, now: float) -> int | None:
        """The one whose witness may ask, as part of its next look."""
        return self._rank if now < self._until else None

    def renew(self, report: Report, now: float, *, may_have_other_ranks: bool) -> bool:
        """Returns whether all ranks are to be looked at now."""
        decision = ras.decide(report, may_have_other_ranks=may_have_other_ranks)
        note_if_withheld(report, decision)
        before, self._rank = self._rank, None
        if decision and decision.obstacle is None:
            self._rank, self._until = decision.rank, now + _LASTS_SEC
            return before is None
        if decision and decision.obstacle == "old_sample" and now >= self._next_look:
            self._next_look = now + _LOOK_SEC
            return True
        return False
