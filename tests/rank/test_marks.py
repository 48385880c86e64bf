import asyncio
import threading

import pytest

from initwatch import checkpoint, pause, phase
from initwatch._inprocess import marks
from initwatch._inprocess.shared_state import RING, SLOTS, STAMP, SharedState


@pytest.fixture
def state():
    state = SharedState()
    marks.point_at(state)
    yield state
    marks.point_at(None)


def names(state):
    return [name for name, *_ in state.open_phases()]


def test_phases_nest_and_the_innermost_own_period_counts(state):
    with phase("warmup", stall_warn_sec=5), phase("jit"):
        assert (names(state), state.period(600)) == (["warmup", "jit"], 5)
        with phase("quiet", stall_warn_sec=0):
            assert state.period(600) == 0
        assert state.period(0) == 0
    assert (names(state), state.period(600)) == ([], 600)
    assert [name for name, *_ in state.finished_after(0)[1]] == ["quiet", "jit", "warmup"]


def test_every_mark_is_a_checkpoint(state):
    step, rest = phase("load"), pause()
    rest.__enter__()
    for mark in (checkpoint, step.__enter__, lambda: step.__exit__(None, None, None), rest.__exit__):
        state.cells[STAMP] = 0
        mark()
        assert state.cells[STAMP] > 0


def test_pauses_nest(state):
    with pause():
        with pause():
            pass
        checkpoint()
        assert state.period(1) == 0
    assert state.period(1) == 1


def test_a_decorated_function_is_a_phase_while_it_runs(state):
    @phase("plain")
    def plain(depth):
        return plain(depth - 1) if depth else names(state)

    @phase("generator")
    def generator():
        yield names(state)

    @phase("coroutine")
    async def coroutine():
        return names(state)

    assert (plain(1), list(generator()), asyncio.run(coroutine())) == (
        ["plain"] * 2,
        [["generator"]],
        ["coroutine"],
    )
    assert (plain.__name__, names(state)) == ("plain", [])


def test_phases_of_two_threads_may_end_in_any_order(state):
    first = phase("first")
    other = threading.Thread(target=first.__enter__)
    other.start()
    other.join()
    with phase("second"):
        first.__exit__(None, None, None)
        assert names(state) == ["second"]


def test_more_phases_than_fit_lose_only_their_names(state):
    deep = [phase(f"{number}" + "\u00e9" * 300) for number in range(SLOTS + 10)]
    for each in deep:
        each.__enter__()
    assert len(names(state)) == SLOTS
    for each in reversed(deep):
        each.__exit__(None, None, None)
    for _ in range(RING + 5):
        with phase("step"):
            pass
    serial, finished = state.finished_after(0)
    assert (names(state), serial, finished[-1][0]) == ([], SLOTS + RING + 5, "step")


def test_a_phase_entered_before_arming_leaves_the_shared_state_alone():
    state = SharedState()
    with phase("early"), pause():
        marks.point_at(state)
    marks.point_at(None)
    assert (state.period(1), state.finished_after(0)[1], len(state.free)) == (1, [], SLOTS)
