"""Under gevent or eventlet, a thread whose greenlets all wait shows only the event loop's stack.

The stack that matters then is that of the greenlet which armed, or else the thread's main one.
"""

from __future__ import annotations

import sys
import weakref

from .._base import native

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


def frame_that_matters(ident: int, top: FrameType) -> FrameType:
    """The frame to show as a thread's innermost. That is `top`, its real one, unless it is in the event loop."""
    if "greenlet" not in sys.modules:
        return top
    root = top
    while root.f_back is not None:
        root = root.f_back
    if root.f_code.co_name != "run" or not root.f_code.co_filename.replace("\\", "/").endswith(_HUBS):
        return top
    hub = root.f_locals.get("self")
    # gevent's hub is a greenlet, and eventlet's has one. Its parent is the thread's main greenlet.
    main = getattr(getattr(hub, "greenlet", hub), "parent", None)
    armed = _armed[ident]() if ident in _armed else None
    frame: FrameType = getattr(armed, "gr_frame", None) or getattr(main, "gr_frame", None) or top
    # Skip the library's own frames. Its sleep() and recv() replace native calls, which have no frames either.
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
        frame = frame.f_back
    return frame
