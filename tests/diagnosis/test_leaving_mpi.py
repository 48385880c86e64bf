"""mpiexec kills the other ranks when one exits without MPI_Finalize."""

import pytest
from msgspec import structs

from initwatch._model.evidence import Exit
from tests.snapshots import causes, died, rank


@pytest.mark.parametrize(
    ("ago", "fields", "culprit"),
    [
        (1.01, {}, 1),
        (0.99, {}, 1),
        (30.0, {}, 0),
        (1.01, {"left_abruptly": False}, 0),
        (1.01, {"passed": ()}, 0),
    ],
    ids=["seen first", "seen second", "long before", "in good order", "without MPI"],
)
def test_the_rank_that_left_is_named_in_place_of_the_one_that_was_killed(ago, fields, culprit):
    left = rank(1, liveness="dead", exit=Exit(status=0), stage="exited", automatic=True, ending_sec=ago)
    left = structs.replace(left, **{"left_abruptly": True, "passed": ("MPI_Init",), **fields})
    assert causes([died(0, 1.0), left]) == [("died", [culprit])]
