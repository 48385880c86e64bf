"""Lets a publisher go ahead of readers on Windows.

There an open file cannot be replaced, so busy readers would starve a publisher however often it retried. A
publisher that has been refused therefore raises a flag, and this host's readers wait for it before they open
the file. The flag is a named kernel object, which disappears with its process. It is not a lock: readers wait
only briefly, and the file stays whole if the flag fails.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

from .paths import digest, without_slash

_LONGEST_WAIT = 0.5

if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _SYNCHRONIZE, _ACCESS_DENIED = 0x00100000, 5
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateEventW.argtypes = wintypes.LPVOID, wintypes.BOOL, wintypes.BOOL, wintypes.LPCWSTR
    _kernel.OpenEventW.argtypes = wintypes.DWORD, wintypes.BOOL, wintypes.LPCWSTR
    _kernel.CreateEventW.restype = _kernel.OpenEventW.restype = wintypes.HANDLE
    _kernel.CloseHandle.argtypes = (wintypes.HANDLE,)

    def _flag_for(path: str) -> str:
        # Only the file's name is used: resolving the path on each read costs more than an occasional needless
        # wait.
        return f"Global\\initwatch-publish-{digest(os.path.basename(without_slash(path)).lower())}"

    def _is_raised(flag: str) -> bool:
        if handle := _kernel.OpenEventW(_SYNCHRONIZE, False, flag):
            _kernel.CloseHandle(handle)
            return True
        return ctypes.get_last_error() == _ACCESS_DENIED  # It exists, but is another user's.

    def hold_back_readers(path: str) -> Callable[[], object]:
        """Raises the flag. Returns the function that lowers it."""
        handle = _kernel.CreateEventW(None, True, False, _flag_for(path))
        return lambda: handle and _kernel.CloseHandle(handle)

    def wait_for_publisher(path: str) -> None:
        flag, give_up = _flag_for(path), time.monotonic() + _LONGEST_WAIT
        while _is_raised(flag) and time.monotonic() < give_up:
            time.sleep(0.005)

else:

    def hold_back_readers(path: str) -> Callable[[], object]:
        return lambda: None

    def wait_for_publisher(path: str) -> None:
        """Here readers are never in a publisher's way."""
