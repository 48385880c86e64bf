"""Which file errors are transient, and for how long to retry them."""

from __future__ import annotations

import errno
import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from .._base.formatting import seconds
from .paths import explained

RETRY_SEC = 10.0
# Outside Windows, EPERM and a refusal that the file's permissions explain are almost surely final, and get this
# shorter time. Any other refusal may be a sharing violation on an SMB mount.
SHORT_RETRY_SEC = 0.5
_LONGEST_SLEEP = 0.02
_IN_USE_ON_WINDOWS = (5, 32, 33)  # Access denied, sharing violation, lock violation.

_Result = TypeVar("_Result")


def in_use(error: OSError) -> bool:
    """Whether the error may be caused by another process that has the file open."""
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


def _retry_time(error: OSError, path: str, writing: bool) -> float:
    if error.errno == errno.ESTALE:
        return RETRY_SEC
    if not in_use(error):
        return 0.0
    if sys.platform == "win32" or getattr(error, "winerror", None):
        return RETRY_SEC
    return SHORT_RETRY_SEC if error.errno == errno.EPERM or _modes_forbid(path, writing) else RETRY_SEC


def retried(action: Callable[[], _Result], path: str, *, writing: bool = False) -> _Result:
    """Calls `action` until it stops raising transient errors, or they have lasted too long."""
    began, sleep = None, 0.001
    while True:
        try:
            return action()
        except OSError as error:
            retry_time = _retry_time(error, path, writing)
            if not retry_time:
                raise
            began = time.monotonic() if began is None else began
            if time.monotonic() - began >= retry_time:
                cause = "in use by another process, or forbidden" if in_use(error) else "stale"
                raise explained(error, path, f"still {cause} after {seconds(retry_time)}") from error
        # Jitter keeps ranks from colliding again and again. It avoids `random`, which would disturb the job's
        # seeded sequence.
        time.sleep(sleep * (0.5 + os.urandom(1)[0] / 256))
        sleep = min(sleep * 1.5, _LONGEST_SLEEP)
