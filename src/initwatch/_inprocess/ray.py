"""The hook for Ray's worker processes."""

from __future__ import annotations

import os

from .._base.settings import Settings
from . import api
from .hooks import auto, start


def _has_a_rank_of_its_own() -> bool:
    """Whether RANK comes from the actor's runtime environment, and is not inherited from the node.

    This compares with the parent's environment, because asking Ray this early crashes the worker.
    """
    try:
        with open(f"/proc/{os.getppid()}/environ", "rb") as file:
            return "RANK" in os.environ and b"\0RANK=" not in b"\0" + file.read()
    except OSError:
        return False


def ray_setup_hook() -> None:
    """For `ray.init(runtime_env={"worker_process_setup_hook": initwatch.ray_setup_hook})`.

    A worker is a rank if its actor was given RANK, or from when it calls `init_process_group`.
    Other workers start no thread or process.
    """
    settings = Settings()
    if not settings.disabled():
        # Read the settings, so that a wrong one raises now and not when the group forms.
        settings.period(), settings.monitor(), settings.witness(), settings.is_log_brief()
        start.install()
        if _has_a_rank_of_its_own() and api.current() is None:
            auto.arm_from_variables()
