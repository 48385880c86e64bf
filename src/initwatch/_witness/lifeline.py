"""The witness's end of a rank's lifeline. `_base.witness_socket` says what travels on it."""

from __future__ import annotations

import os
from contextlib import suppress

from .._base.child import resume_on_input
from .._base.witness_socket import LEAVE


class Lifeline:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.set_blocking(descriptor, False)
        self._has_left = False
        resume_on_input(descriptor, os.getpid())

    def has_left(self) -> bool:
        """Whether the rank wants no more watching. It says so before it hangs up, which a dying rank does not."""
        with suppress(OSError):
            self._has_left |= LEAVE in os.read(self._descriptor, 4096)
        return self._has_left
