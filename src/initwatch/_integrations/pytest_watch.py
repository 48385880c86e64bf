"""The pytest plugin once it is asked for: one session for each process that runs tests, and a timer for each test.

pytest-timeout has no hook for the moment that it fires, and its thread method leaves by os._exit. So the
timer here runs a little ahead of it, and writes past pytest's capture.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any

import pytest
from msgspec import structs

from .._base.formatting import clean, seconds
from .._base.settings import Settings
from .._base.threads import Event, OwnThread, wait_for_end
from .._model.evidence import Thread
from .._model.report import Report
from .._render import text
from . import auto
from .session import Session

_LOOK_SEC = 2.2  # The ranks are looked at for this long before the report.
_LEAST_MARGIN_SEC, _MOST_MARGIN_SEC = 0.5, 3.0
_OLDER = "these ranks were started before this test"
_NO_RANK = (
    "initwatch: no rank was seen. A rank has a launcher's rank variable or calls init_process_group, "
    "and must inherit os.environ from this process"
)


class _Countdown:
    def __init__(self, timeout: float, look: Callable[[], object], speak: Callable[[], None]) -> None:
        margin = min(max(timeout / 30, _LEAST_MARGIN_SEC), _MOST_MARGIN_SEC, timeout / 4)
        self._due, self._look, self._speak = monotonic() + timeout - margin, look, speak
        self._cancelled = Event()
        self._thread = OwnThread("countdown", self._run)
        self._thread.start()

    def _wait(self, until: float) -> bool:
        return not self._cancelled.wait(until - monotonic())

    def _run(self) -> None:
        if self._wait(self._due - _LOOK_SEC):
            # Apart, so that a look that takes long cannot make the report late.
            OwnThread("look", self._look).start()
            self._wait(self._due)
            if monotonic() >= self._due:
                self._speak()

    def cancel(self) -> None:
        self._cancelled.set()
        wait_for_end(self._thread, 2.0)


def _sessions(*reports: Report) -> set[str]:
    return {seen.session for report in reports for seen in report.snapshots if seen.session}


def _without_pytest(thread: Thread) -> Thread:
    """A forked rank has some forty of pytest's frames around its own."""
    last = max((at for at, frame in enumerate(thread.frames[:-1]) if "/_pytest/" in frame.file), default=-1)
    return structs.replace(thread, frames=thread.frames[last + 1 :])


def _as_text(report: Report) -> str:
    snapshots = [
        structs.replace(seen, threads=tuple(map(_without_pytest, seen.threads))) for seen in report.snapshots
    ]
    return text.render(structs.replace(report, snapshots=snapshots), every_stack=True)


class Watch:
    def __init__(self) -> None:
        self._session: Session | None = None
        self._undo = contextlib.ExitStack()
        self._terminal: int | None = None
        self._countdown: _Countdown | None = None
        # Armings from before this test: all, those whose startup had ended, and those that a failed test left.
        self._earlier: set[str] = set()
        self._ended: set[str] = set()
        self._abandoned: set[str] = set()
        self._has_failed = False
        self._logged: deque[str] = deque(maxlen=3)  # By the monitor, during this test.
        self._last_words = ""

    def pytest_report_header(self, config: pytest.Config) -> str:
        if hasattr(config.hook, "pytest_timeout_set_timer"):
            return "initwatch: ranks are watched, and reported just before a test's timeout"
        return (
            "initwatch: ranks are watched; without pytest-timeout, a stall is reported only after its period"
        )

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        if config.pluginmanager.has_plugin("dsession"):
            return  # xdist's controller runs no test, and each worker has a session of its own.
        # Capture is suspended now. An xdist worker's stdout leads nowhere.
        self._terminal = os.dup(2 if hasattr(config, "workerinput") else 1)
        try:
            if Settings().disabled():
                return
            self._session = self._undo.enter_context(Session(logger=self))
        except ValueError as error:
            raise pytest.UsageError(f"initwatch: {error}") from None
        except Exception as error:
            self._write(clean(f"initwatch: no monitor could start, so the tests run unwatched ({error})"))
            return
        patch = self._undo.enter_context(pytest.MonkeyPatch.context())
        for name, value in self._session.env(os.environ).items():
            patch.setenv(name, value)
        auto.install()  # Forked ranks start no interpreter, and a test may be a rank itself.

    def pytest_unconfigure(self) -> None:
        self.pytest_timeout_cancel_timer()
        self._undo.close()
        terminal, self._terminal, self._session = self._terminal, None, None
        if terminal is not None:
            os.close(terminal)

    def warning(self, record: str) -> None:
        """The monitor's log. Not through `logging`, where it would turn up in a test's caplog."""
        self._logged.append(record)
        # Tests end their ranks as they please, so deaths can wait.
        if "STALLED" in record.partition("\n")[0]:
            self._write(record)

    def _write(self, words: str) -> None:
        if self._terminal is not None:
            with contextlib.suppress(OSError), open(self._terminal, "wb", closefd=False) as terminal:
                terminal.write(f"\n{words}\n".encode(errors="backslashreplace"))

    def pytest_runtest_logstart(self) -> None:
        self._logged.clear()
        self._last_words = ""
        if self._session is not None:
            # A test that times out leaves its ranks running, and the next one starts the same numbers again.
            self._session.seal(incomplete_too=self._has_failed)
            reports = self._session.ask(fresh=False)
            present = _sessions(*reports)
            self._abandoned = (self._abandoned & present) | (
                present - self._earlier if self._has_failed else set()
            )
            self._earlier = present
            self._ended = _sessions(*(each for each in reports if each.state in ("ready", "failed")))
        self._has_failed = False

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        """Returns None, so that pytest-timeout goes on to set its own."""
        self.pytest_timeout_cancel_timer()
        if (session := self._session) is not None:
            timeout = settings.timeout
            with contextlib.suppress(RuntimeError):  # No thread could start.
                self._countdown = _Countdown(
                    timeout, session.ask, lambda: self._speak(session, item, timeout)
                )

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        countdown, self._countdown = self._countdown, None
        if countdown is not None:
            countdown.cancel()

    def pytest_enter_pdb(self) -> None:
        self.pytest_timeout_cancel_timer()

    def _of_this_test(self, reports: list[Report]) -> list[Report]:
        """Its own worlds, and then the older ones that it may be waiting for, such as a fixture's."""
        own = [each for each in reports if _sessions(each) - self._earlier]
        candidates = self._earlier - self._ended - (self._abandoned if own else set())
        older = [each for each in reports if _sessions(each) and _sessions(each) <= candidates]
        return own + [structs.replace(each, notes=[*each.notes, _OLDER]) for each in older]

    def _speak(self, session: Session, item: pytest.Item, timeout: float) -> None:
        reports = self._of_this_test(session.ask(fresh=False))
        self._last_words = "\n".join(map(_as_text, reports)) or _NO_RANK
        title = f" {clean(item.nodeid)} is about to time out ({seconds(timeout)}) "
        self._write(f"{title:~^80}\n{self._last_words}")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        self._has_failed |= report.failed
        if report.failed and (words := self._last_words or "\n".join(self._logged)):
            report.sections.append(("initwatch", words))
            self._last_words = ""
            self._logged.clear()
