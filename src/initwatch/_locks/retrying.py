"""Which file errors pass by themselves, and how long to give them."""

from __future__ import annotations

import errno
import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from .._base.formatting import seconds
from .paths import explained

PATIENCE = 10.0
# Off Windows, a refusal that the modes explain is final, as is EPERM. Others are sharing violations on SMB.
BRIEF_PATIENCE = 0.5
_LONGEST_NAP = 0.02
_IN_USE_ON_WINDOWS = (5, 32, 33)  # Access denied, sharing violation, lock violation.

_Result = TypeVar("_Result")


def in_use(error: OSError) -> bool:
    """Whether it may come from another process that has the file open."""
    return (
        isinstance(error, PermissionError)
        or error.errno in (errno.EBUSY, errno.ETXTBSY)
        or getattr(error, "winerror", None) in _IN_USE_ON_WINDOWS
    )


def _modes_forbid(path: str, writing: bool) -> bool:
    if not writing and os.path.exists(path):
        return not os.access(path, os.R_OK, effective_ids=True)
    folder = os.path.dirname(os.path.realpath(path))
    while not os.path.exists(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return not os.access(folder, os.X_OK | (os.W_OK if writing else 0), effective_ids=True)


def _patience(error: OSError, path: str, writing: bool) -> float:
    if error.errno == errno.ESTALE:
        return PATIENCE
    if not in_use(error):
        return 0.0
    if sys.platform == "win32" or getattr(error, "winerror", None):
        return PATIENCE
    return BRIEF_PATIENCE if error.errno == errno.EPERM or _modes_forbid(path, writing) else PATIENCE


def retried(action: Callable[[], _Result], path: str, *, writing: bool = False) -> _Result:
    """Calls `action` until it stops raising errors that pass, or they have lasted too long."""
    began, nap = None, 0.001
    while True:
        try:
            return action()
        except OSError as error:
            patience = _patience(error, path, writing)
            if not patience:
                raise
            began = time.monotonic() if began is None else began
            if time.monotonic() - began >= patience:
                cause = "in use by another process, or forbidden" if in_use(error) else "stale"
                raise explained(error, path, f"still {cause} after {seconds(patience)}") from error
        # Jitter keeps ranks from colliding in step. It is not from `random`, whose seed is the job's.
        time.sleep(nap * (0.5 + os.urandom(1)[0] / 256))
        nap = min(nap * 1.5, _LONGEST_NAP)
