"""Waits that initwatch's own code declares, such as `file_lock`'s, with facts that frames alone do not show."""

from __future__ import annotations

import os

# Thread id -> facts about its wait. Each thread writes only its own entry; the watcher reads.
# For a file lock: {"path": ..., "holder": text, "holder_host": ..., "holder_pid": ...}.
waits: dict[int, dict[str, str]] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=waits.clear)
