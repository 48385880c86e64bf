"""Reads torch's flight recorder, which lists the rank's latest collectives. It never imports torch.

Only calls that keep the GIL are made. One that gave it up could abort the process, if the interpreter shut down
meanwhile. The dumps with stacks are never asked for: they take seconds, and import hundreds of modules.

gloo records no sends and receives. So `note_messages` wraps those two methods, and no collective, to note each
one's peer. A blocking one shows in its frame too, but a batch is waited for on a line of the job's own.
"""

from __future__ import annotations

import sys
from _weakref import ref
from collections import deque
from contextlib import suppress

from .._base.native import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .protocol import RawLedger

_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")

# The job's threads append: a weak reference to the work, the thread, the method, the group and the peer in it.
_messages: deque[tuple[Callable[[], Any], int, str, str, int]] = deque(maxlen=256)
_message_count = 0
_has_wrapped = False


def _names(module: str) -> dict[str, Any]:
    """Empty until torch's Python side has begun to load, since its native side is complete by then."""
    is_loaded = "torch.distributed.distributed_c10d" in sys.modules and sys.modules.get(module) is not None
    return vars(sys.modules[module]) if is_loaded else {}


def _dumps(with_entries: bool) -> list[bytes]:
    native = _names("torch._C._distributed_c10d")
    return [bytes(native[name](with_entries, False)) for name in _DUMPS if name in native]


def mark() -> int:
    """A number that changes when a collective is issued or ends, or a message is issued. It takes microseconds."""
    try:
        return hash((_message_count, *_dumps(False)))
    except Exception:
        return 0


def read() -> RawLedger | None:
    """Holds the GIL for about 30 ms for each thousand entries, so it is only for a rank that waits."""
    try:
        world = _names("torch.distributed.distributed_c10d")["_world"]
        ranks, size = dict(world.pg_group_ranks), len(world.pg_group_ranks[world.default_pg])
        members = {
            "".join(name): [] if len(ranks[group]) == size else list(map(int, ranks[group]))
            for group, name in dict(world.pg_names).items()
            if group in ranks
        }
        messages = [note[1:] for note in _messages.copy() if (work := note[0]()) and not work.is_completed()]
        return {
            "dumps": _dumps(True),
            "members": members,
            "made": int(world.group_count),
            "messages": messages,
        }
    except Exception:  # There is no group, or this is another version of torch.
        return None


def _hide_from_the_compiler(function: Any) -> None:
    """torch.compile would otherwise trace it, and warn. Raises in a torch that has no way to prevent that."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)
    function._torchdynamo_disable = True


def _noting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(self: Any, *arguments: Any, **keywords: Any) -> Any:
        global _message_count
        work = method(self, *arguments, **keywords)
        try:
            if arguments[0][0].is_cpu:  # NCCL records its own, and asking its work would call CUDA.
                _messages.append((ref(work), get_ident(), name, self.group_name, int(arguments[1])))
                _message_count += 1
        except Exception:
            pass
        return work

    # pybind11 tells a call of the base method from an override by the calling frame's name.
    noted.__code__ = noted.__code__.replace(co_name=name)
    noted.__name__, noted.__doc__ = name, method.__doc__
    _hide_from_the_compiler(noted)
    return noted


def note_messages() -> None:
    """Does nothing until torch has loaded, and nothing the second time."""
    global _has_wrapped
    if not _has_wrapped and (group := _names("torch._C._distributed_c10d").get("ProcessGroup")):
        _has_wrapped = True
        with suppress(Exception):
            for name in ("send", "recv"):
                setattr(group, name, _noting(name, getattr(group, name)))
