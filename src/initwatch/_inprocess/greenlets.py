"""Under gevent or eventlet, a thread whose greenlets all wait shows only the event loop's stack.

The stack that matters then is that of the greenlet which armed, or else the thread's main one.
"""

from __future__ import annotations

import sys
import weakref

from .._base import native
from . import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_HUBS = ("gevent/hub.py", "eventlet/hubs/hub.py")
_LIBRARIES = ("gevent.", "eventlet.")
_armed: dict[int, weakref.ref[Any]] = {}  # By thread. Each thread writes only its own entry.


def note_current() -> None:
    """Remembers the calling greenlet as the one that armed."""
    current = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    if current is not None:
        _armed[native.get_ident()] = weakref.ref(current())


def stack_that_matters(ident: int, stack: list[FrameType]) -> list[FrameType]:
    """The frames to show of a thread, the innermost first. That is `stack`, unless it is the event loop's."""
    root = stack[-1]
    if root.f_code.co_name != "run" or not root.f_code.co_filename.replace("\\", "/").endswith(_HUBS):
        return stack
    hub = frames.locals_of(root).get("self")
    # gevent's hub is a greenlet, and eventlet's has one. Its parent is the thread's main greenlet.
    main = getattr(getattr(hub, "greenlet", hub), "parent", None)
    armed = _armed[ident]() if ident in _armed else None
    tops = (frames.without_collection(getattr, greenlet, "gr_frame", None) for greenlet in (armed, main))
    stack = frames.outward(next(filter(None, tops), stack[0]))
    # Skip the library's own frames. Its sleep() and recv() replace native calls, which have no frames either.
    while stack[1:] and str(stack[0].f_globals.get("__name__")).startswith(_LIBRARIES):
        del stack[0]
    return stack
