"""Faults that a test or its jobs can bring on themselves without root."""

import ctypes
import fcntl
import os


def failing_flock(folder, code, *, when=lambda operation: True):
    """A stand-in for fcntl.flock that fails for files under `folder`."""
    real = fcntl.flock

    def flock(descriptor, operation):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(f"{folder}/") and when(operation):
            raise OSError(code, os.strerror(code))
        return real(descriptor, operation)

    return flock


def failing(real, error, times=float("inf")):
    """A stand-in for `real` that raises at first. `.calls` counts."""

    def stand_in(*arguments, **options):
        stand_in.calls += 1
        if stand_in.calls <= times:
            raise error
        return real(*arguments, **options)

    stand_in.calls = 0
    return stand_in


def keep_the_gil():
    """For ever: no other Python thread of this process runs again."""
    ctypes.PyDLL(None).pause()


def obey_permissions():
    """Drops this thread's capabilities, so that modes bind root too."""
    header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, no_capabilities) == 0
