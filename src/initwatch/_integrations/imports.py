"""Shows long imports as phases, and calls hooks before and after each import.

It subclasses the private lock manager that importlib enters around each first import. Unlike a wrapper of
`__import__` or of a loader, that adds no frame to tracebacks and warnings, and costs nothing once a module is
loaded.
"""

from __future__ import annotations

import sys
import threading
from time import monotonic

from .._rank import marks
from .._rank.shared_state import FIRST_SLOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_LONG_SEC = 0.25
_MOST_NESTED = 3
_MOST_MISSING = 4096


class _ImportPhase(marks.phase):
    __slots__ = ("began", "package")

    def __init__(self, name: str, package: str) -> None:
        super().__init__(name)
        self.package, self.began = package, monotonic()

    def drop(self) -> None:
        """Ends the phase without recording it on the timeline."""
        entry = self._entered.pop() if self._entered else None
        if entry is not None:
            state, slot, _ = entry
            try:
                state.cells[FIRST_SLOT + slot] = 0.0
                state.free.append(slot)
            except ValueError:
                pass  # The rank has disarmed meanwhile.


class ImportHooks(threading.local):
    """`before(name)` may return a name for the import's phase. `after(name, module)` gets each new module."""

    def __init__(self, before: Callable[[str], str | None], after: Callable[[str, ModuleType], None]) -> None:
        self._before, self._after = before, after
        self._open: list[_ImportPhase] = []
        self._missing: set[str] = set()  # Failed imports. A loop that retries one is not progress.

    def install(self) -> None:
        machinery: Any = sys.modules["_frozen_importlib"]
        imports = self

        class ModuleLock(machinery._ModuleLockManager):  # type: ignore[misc]
            # The import must go on whatever fails here, as at the recursion limit or late in shutdown.
            is_first, phase = False, None

            def __enter__(self) -> None:
                try:
                    self.is_first = self._name not in sys.modules
                    self.phase = imports._begin(self._name) if self.is_first else None
                except Exception:
                    pass
                try:
                    super().__enter__()
                except BaseException as error:
                    imports._end(self._name, self.phase, (type(error), error, None))
                    raise

            def __exit__(self, *error: Any) -> None:
                try:
                    if self.is_first:
                        imports._end(self._name, self.phase, error)
                except Exception:
                    pass
                finally:
                    super().__exit__(*error)

        machinery._ModuleLockManager = ModuleLock

    def leave_phases(self) -> None:
        """Ends all open import phases, for a program that does all its work inside an import."""
        while self._open:
            self._open.pop().__exit__(None, None, None)

    def _begin(self, name: str) -> _ImportPhase | None:
        package, title = name.partition(".")[0], self._before(name)
        if title is None and (
            len(self._open) >= _MOST_NESTED
            or name in self._missing
            or any(outer.package == package for outer in self._open)
        ):
            return None
        phase = _ImportPhase(title or f"import {name}", "" if title else package)
        phase.__enter__()
        self._open.append(phase)
        return phase

    def _end(self, name: str, phase: _ImportPhase | None, error: tuple[Any, ...]) -> None:
        if phase in self._open and phase is not None:
            self._open.remove(phase)
            if phase.package and monotonic() - phase.began < _LONG_SEC:
                phase.drop()
            else:
                phase.__exit__(*error)
        if error[0] is None and (module := sys.modules.get(name)) is not None:
            marks.checkpoint()
            self._after(name, module)
        elif len(self._missing) < _MOST_MISSING:
            self._missing.add(name)
