"""The rows of an engine's tables. Plain classes, since every rank imports them."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._model.claims import Kind


class Role:
    """A process has this role if it runs `function` of `file`. Both are patterns.

    A forked process still has its parent's frames, so the innermost match counts. `is_rank` is False for a
    process that coordinates ranks or helps one. One that `takes_tasks` works for its parent, which awaits the result.
    """

    def __init__(
        self, name: str, file: str, function: str, *, is_rank: bool = False, takes_tasks: bool = False
    ) -> None:
        self.name, self.file, self.function = name, file, function
        self.is_rank, self.takes_tasks = is_rank, takes_tasks


class EngineWait:
    """A thread is in this kind of wait if `function` of `file` is calling `callee`. All three are patterns.

    `function` must be among the `depth` innermost frames. An empty `callee` stands for native code.
    """

    def __init__(self, kind: Kind, file: str, function: str, callee: str, depth: int = 8) -> None:
        self.kind, self.file, self.function, self.callee, self.depth = kind, file, function, callee, depth


class Engine:
    def __init__(self, *, roles: tuple[Role, ...] = (), waits: tuple[EngineWait, ...] = ()) -> None:
        self.roles, self.waits = roles, waits
