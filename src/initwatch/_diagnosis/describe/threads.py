"""Words for what a stuck process's other threads and its tasks show."""

from __future__ import annotations

from ..._model.claims import THREAD_KINDS
from ..._model.evidence import Raised, Stack
from ..model import Group, ProcessState
from ..waits.places import place, users_index

_MOST_SHOWN = 3


def _line(frames: Stack) -> str:
    frame = frames[users_index(frames)]
    return f"{frame.function} ({place(frame)})" + (f": {frame.code}" if frame.code else "")


def _raised(error: Raised, limit: int) -> str:
    return (
        f'its {"task" if error.is_task else "thread"} "{error.name}" raised {error.failure.message[:limit]}'
    )


def lost_feeder(state: ProcessState, waiters: Group) -> str:
    """For the summary, if the process waits for its own threads or tasks and one of those has raised.

    An error that the ranks which wait for it have had too did not stop those.
    """
    harmless = {error.failure.message for waiter in waiters[:16] for error in waiter.snapshot.raised}
    is_awaited = state.wait.kind in THREAD_KINDS or bool(state.snapshot.tasks)
    raised = [error for error in state.snapshot.raised if not error.is_task or state.snapshot.tasks]
    raised = [error for error in raised if error.failure.message not in harmless]
    return f", after {_raised(raised[-1], 120)}" if raised and is_awaited else ""


def _mutex(state: ProcessState) -> str:
    owner = state.thread.owner
    what = "the dynamic loader's lock" if state.wait.library == "loader" else "the mutex"
    thread = next((other for other in state.snapshot.threads if other.tid == owner and other.frames), None)
    if thread is not None:
        return f'{what} is held by thread "{thread.name}", which is in {_line(thread.frames)}'
    if "owner_has_gone" in state.thread.facts:
        return (
            f"{what} is held by thread {owner}, which is not in this process: it ended, or was lost in a fork"
        )
    return f"{what} is held by the native thread {owner}" if owner else ""


def evidence(state: ProcessState) -> list[str]:
    lines = [_mutex(state)] if state.wait.kind == "mutex" else []
    for error in state.snapshot.raised[: -_MOST_SHOWN - 1 : -1]:
        lines.append(
            _raised(error, 300) + (f", in {_line(error.failure.frames)}" if error.failure.frames else "")
        )
    for task in state.snapshot.tasks[:_MOST_SHOWN]:
        subject = f'task "{task.name}" ' + (
            f"and {task.count - 1} more await" if task.count > 1 else "awaits"
        )
        lines += [f"{subject} in {_line(task.frames)}"] if task.frames else []
    return lines
