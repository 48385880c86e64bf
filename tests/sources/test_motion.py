"""One odd look at a thread does not undo what the looks before it showed."""

from initwatch._diagnosis.waits.resolve import wait_of
from initwatch._sources.meter import Meter
from initwatch._sources.motion import Motion
from tests.snapshots import locking


def paths(*threads):
    motion, meter = Motion(), Meter()
    shown = [motion.follow([each], meter, float(at))[0] for at, each in enumerate(threads)]
    return [wait_of(each).target for each in shown]


def test_a_locks_path_that_one_look_misses_is_kept_for_the_same_line_only():
    missed, elsewhere = locking(), locking(line=9)
    missed.facts = elsewhere.facts = {}
    assert paths(locking(), missed) == ["/cache/a.lock"] * 2
    assert paths(locking(), elsewhere) == ["/cache/a.lock", ""]
