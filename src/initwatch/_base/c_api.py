"""Calls C functions of this process without letting go of the GIL, and asks Python about its interpreters."""

from __future__ import annotations

import _thread
import functools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# What `function` raises where it cannot work: on Windows, or in a Python without ctypes or exported symbols.
UNAVAILABLE = (ImportError, OSError, AttributeError, RuntimeError)


@functools.cache
def _ctypes() -> Any:
    return __import__("_ctypes")  # `ctypes` takes several times as long to import.


@functools.cache
def c_type(code: str) -> Any:
    """`code` is as for `struct`: "P" for a pointer, "i" for an int."""
    return type("Value", (_ctypes()._SimpleCData,), {"_type_": code})


def address(name: str) -> int:
    return int(_ctypes().dlsym(_ctypes().dlopen(None), name))


@functools.cache
def function(name: str, returns: str) -> Any:
    """Make the first call on one of the job's threads: it loads a library, which can hang while holding the GIL."""
    raw = _ctypes()
    kind = {"_flags_": raw.FUNCFLAG_CDECL | raw.FUNCFLAG_PYTHONAPI, "_restype_": c_type(returns)}
    return type("Function", (raw.CFuncPtr,), kind)(address(name))


@functools.cache
def is_main_interpreter() -> bool:
    if hasattr(_thread, "_is_main_interpreter"):  # From Python 3.12, whose subinterpreters may lack ctypes.
        return bool(_thread._is_main_interpreter())
    try:
        return bool(function("PyInterpreterState_Get", "P")() == function("PyInterpreterState_Main", "P")())
    except UNAVAILABLE:
        return True
