"""initwatch names the rank that holds up a many-rank startup, and why. It never kills anything.

The names that a rank needs are imported now, and need only the standard library. The rest load on first use.
`initwatch run` imports this package into interpreters that may never use it. There even a rank's names wait
for the job's own `import initwatch`, which runs this file again; see `_inprocess.hooks.imports`.
"""

import sys as _sys

TYPE_CHECKING = False
if TYPE_CHECKING or not hasattr(_sys, "_initwatch_is_booting"):
    from ._inprocess.api import add_status_provider, arm, disarm, fail
    from ._inprocess.hang_detector import HangDetector
    from ._inprocess.marks import checkpoint, pause, phase
if TYPE_CHECKING:
    from ._inprocess.ray import ray_setup_hook
    from ._locks import build_once, file_lock, publish, read_published
    from ._monitor.monitor import Monitor, StartupFailed
del TYPE_CHECKING

__all__ = [
    "HangDetector",
    "Monitor",
    "StartupFailed",
    "add_status_provider",
    "arm",
    "build_once",
    "checkpoint",
    "disarm",
    "fail",
    "file_lock",
    "pause",
    "phase",
    "publish",
    "ray_setup_hook",
    "read_published",
]

_ON_FIRST_USE = {
    **dict.fromkeys(("add_status_provider", "arm", "disarm", "fail"), "_inprocess.api"),
    **dict.fromkeys(("checkpoint", "pause", "phase"), "_inprocess.marks"),
    "HangDetector": "_inprocess.hang_detector",
    "Monitor": "_monitor.monitor",
    "StartupFailed": "_monitor.monitor",
    "build_once": "_locks",
    "file_lock": "_locks",
    "publish": "_locks",
    "ray_setup_hook": "_inprocess.ray",
    "read_published": "_locks",
}


def __getattr__(name: str) -> object:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'initwatch' has no attribute {name!r}")
    from importlib import import_module

    value = globals()[name] = getattr(import_module(f".{_ON_FIRST_USE[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
