import asyncio
import threading

import pytest

from initwatch import checkpoint, pause, phase
from initwatch._rank import marks
from initwatch._rank.shared_state import RING, SLOTS, STAMP, SharedState


@pytest.fixture
def board():
    board = SharedState()
    marks.point_at(board)
    yield board
    marks.point_at(None)


def names(board):
    return [name for name, *_ in board.open_phases()]


def test_phases_nest_and_the_innermost_own_period_counts(board):
    with phase("warmup", stall_warn_sec=5), phase("jit"):
        assert (names(board), board.period(600)) == (["warmup", "jit"], 5)
        with phase("quiet", stall_warn_sec=0):
            assert board.period(600) == 0
        assert board.period(0) == 0
    assert (names(board), board.period(600)) == ([], 600)
    assert [name for name, *_ in board.finished_after(0)[1]] == ["quiet", "jit", "warmup"]


def test_every_mark_is_a_checkpoint(board):
    step, rest = phase("load"), pause()
    rest.__enter__()
    for mark in (checkpoint, step.__enter__, lambda: step.__exit__(None, None, None), rest.__exit__):
        board.cells[STAMP] = 0
        mark()
        assert board.cells[STAMP] > 0


def test_pauses_nest(board):
    with pause():
        with pause():
            pass
        checkpoint()
        assert board.period(1) == 0
    assert board.period(1) == 1


def test_a_decorated_function_is_a_phase_while_it_runs(board):
    @phase("plain")
    def plain(depth):
        return plain(depth - 1) if depth else names(board)

    @phase("generator")
    def generator():
        yield names(board)

    @phase("coroutine")
    async def coroutine():
        return names(board)

    assert (plain(1), list(generator()), asyncio.run(coroutine())) == (
        ["plain"] * 2,
        [["generator"]],
        ["coroutine"],
    )
    assert (plain.__name__, names(board)) == ("plain", [])


def test_phases_of_two_threads_may_end_in_any_order(board):
    first = phase("first")
    other = threading.Thread(target=first.__enter__)
    other.start()
    other.join()
    with phase("second"):
        first.__exit__(None, None, None)
        assert names(board) == ["second"]


def test_more_phases_than_fit_lose_only_their_names(board):
    deep = [phase(f"{number}" + "\u00e9" * 300) for number in range(SLOTS + 10)]
    for each in deep:
        each.__enter__()
    assert len(names(board)) == SLOTS
    for each in reversed(deep):
        each.__exit__(None, None, None)
    for _ in range(RING + 5):
        with phase("step"):
            pass
    serial, finished = board.finished_after(0)
    assert (names(board), serial, finished[-1][0]) == ([], SLOTS + RING + 5, "step")


def test_a_phase_entered_before_arming_leaves_the_board_alone():
    board = SharedState()
    with phase("early"), pause():
        marks.point_at(board)
    marks.point_at(None)
    assert (board.period(1), board.finished_after(0)[1], len(board.free)) == (1, [], SLOTS)
