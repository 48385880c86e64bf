"""Locks and caches for ranks that share a folder. A wait for a lock is logged, and no reader sees half a file.

filelock provides the kernel's lock. This package adds a lock for where that one fails (`claims.py`), who holds
a lock, and atomic results. It works with or without arm().
"""

from .building import build_once
from .locking import file_lock
from .publishing import publish, read_published

__all__ = ["build_once", "file_lock", "publish", "read_published"]
