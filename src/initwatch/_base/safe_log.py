"""Logs without ever blocking the caller, or leaving the job a lock that it cannot get.

Whoever logs to a full pipe blocks while holding the handler's lock and the stream's. The job's next
log call would wait for those, and interpreter shutdown would abort on them.
"""

from __future__ import annotations

import atexit
import io
import logging
import os
import sys
import time

from . import native
from .background import BackgroundQueue
from .formatting import clean
from .streams import is_standard, room, write_stderr

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

_DRAIN_SEC = 0.5
_in_a_handler: dict[SafeLog, list[logging.Handler]] = {}  # Each entry is written by that voice's thread.


@atexit.register  # After `logging` has registered its own, so this runs first.
def _abandon_hung_handlers() -> None:
    """logging.shutdown() would wait for ever for the lock of a handler that hangs on our thread."""
    for voice in list(_in_a_handler):
        voice.flush(0.2)
        for handler in _in_a_handler.get(voice, ()):
            handler.createLock()


def check_logger(logger: object) -> None:
    if logger is not None and not callable(getattr(logger, "warning", None)):
        raise TypeError(f"logger= takes a logging.Logger or an object with warning(str), not {logger!r:.80}")


def _would_block(handler: logging.Handler, length: int) -> bool:
    try:
        return room(handler.stream.fileno(), length) < length  # type: ignore[attr-defined]
    except (AttributeError, OSError, TypeError, ValueError):
        return False


def _has_lost_its_stream(handler: logging.Handler) -> bool:
    """It writes to stdout or stderr, whose descriptor the job has closed, and may have opened as a file."""
    try:
        stream = handler.stream  # type: ignore[attr-defined]
        descriptor, buffer = stream.fileno(), getattr(stream, "buffer", None)
        opened_it_itself = getattr(getattr(buffer, "raw", buffer), "closefd", False)
        return descriptor in (1, 2) and not opened_it_itself and not is_standard(descriptor)
    except (AttributeError, OSError, TypeError, ValueError):
        return False


def has_lost_a_stream(logger: logging.Logger) -> bool:
    return any(map(_has_lost_its_stream, _handlers(logger) or filter(None, [logging.lastResort])))


def _is_plain(handler: logging.Handler) -> bool:
    """It does no more than write a line to a descriptor."""
    stream = getattr(handler, "stream", None)
    return (
        os.name == "posix"
        and type(handler).handle is logging.Handler.handle
        and getattr(handler.emit, "__func__", None) in (logging.StreamHandler.emit, logging.FileHandler.emit)
        and type(stream) is io.TextIOWrapper
        and type(getattr(stream.buffer, "raw", stream.buffer)) is io.FileIO
        and "\n".encode(stream.encoding) == b"\n"
    )


def _filtered(filterer: logging.Filterer, record: logging.LogRecord) -> logging.LogRecord | None:
    result: object = filterer.filter(record)
    return result if isinstance(result, logging.LogRecord) else record if result else None


def _write_past_the_buffer(handler: Any, record: logging.LogRecord) -> None:
    """What a full disk or a broken pipe refuses would stay in it, fail again at exit, and make the status 120."""
    with handler.lock:
        stream = handler.stream
        data = (handler.format(record) + handler.terminator).encode(stream.encoding, "backslashreplace")
        stream.flush()
        while data:
            data = data[os.write(stream.fileno(), data) :]


def _dispatch(handlers: list[logging.Handler], record: logging.LogRecord) -> None:
    failure = None
    for handler in handlers:
        try:
            if not _is_plain(handler):
                handler.handle(record)
            elif (kept := _filtered(handler, record)) is not None:
                _write_past_the_buffer(handler, kept)
        except Exception as error:
            failure = error
    if failure is not None:
        raise failure


def _handlers(logger: logging.Logger | None) -> list[logging.Handler]:
    found: list[logging.Handler] = []
    while logger is not None:
        found += logger.handlers
        logger = logger.parent if logger.propagate else None
    return found


def handle_past(
    logger: logging.Logger, record: logging.LogRecord, full: Sequence[logging.Handler] = ()
) -> None:
    """As `logger.handle`, but leaves out the handlers that are `full` or have lost their stream."""
    if (kept := _filtered(logger, record)) is not None:
        usable = (each for each in _handlers(logger) if each not in full and not _has_lost_its_stream(each))
        _dispatch([each for each in usable if record.levelno >= each.level], kept)


class SafeLog:
    def __init__(self, logger: Any = None) -> None:
        self.logger = logging.getLogger("initwatch") if logger is None else logger
        self._errands = BackgroundQueue("log", self._broken)
        self._faults: set[str] = set()
        self.losses = 0  # Records that did not reach every handler. Written by the logging thread.

    def say(
        self,
        text: str | Callable[[], str | None],
        fields: dict[str, Any] | None = None,
        level: int = logging.WARNING,
    ) -> None:
        """Logs one record soon. A callable is called on the logging thread, and may return None."""

        def task() -> None:
            record = text() if callable(text) else text
            if record is not None and not self._emit(record, fields or {}, level):
                self.losses += 1

        self._errands.add(task)

    def fault(self, what: str, error: object = None) -> None:
        """A fault inside initwatch costs one line, however often it comes."""
        if what not in self._faults:
            self._faults.add(what)
            detail = f" ({error})" if isinstance(error, str) else f" ({error!r})"
            self.say(clean(f"initwatch: {what}{detail if error else ''}"))

    def flush(self, timeout: float) -> None:
        self._errands.flush(timeout)

    def _broken(self, error: BaseException) -> None:
        self.losses += 1
        if "log" not in self._faults:
            self._faults.add("log")
            write_stderr(clean(f"initwatch: a report could not be logged ({error!r})"))

    def _emit(self, text: str, fields: dict[str, Any], level: int) -> bool:
        logger = self.logger
        is_stock = getattr(logger.warning, "__func__", None) is logging.Logger.warning
        handlers = (
            _handlers(logger) if is_stock or isinstance(getattr(logger, "handlers", None), list) else []
        )
        _in_a_handler[self] = handlers
        try:
            if is_stock or level != logging.WARNING:
                return self._handle(logger, handlers, text, fields, level)
            logger.warning(text)
            return True
        finally:
            del _in_a_handler[self]

    @staticmethod
    def _handle(
        logger: logging.Logger, handlers: list[logging.Handler], text: str, fields: dict[str, Any], level: int
    ) -> bool:
        # dictConfig() disables every logger that exists by then, unless told otherwise.
        unconfigured = not handlers and sys.stderr is sys.__stderr__ and logger.isEnabledFor(level)
        if unconfigured or (logger.disabled and logger.name == "initwatch"):
            return sys.stderr is None or write_stderr(text)
        if not logger.isEnabledFor(level):
            return True
        give_up, length = time.monotonic() + _DRAIN_SEC, len(text.encode(errors="replace")) + 256
        while (
            full := [each for each in handlers if _would_block(each, length)]
        ) and time.monotonic() < give_up:
            native.sleep(0.02)
        record = logger.makeRecord(logger.name, level, __file__, 0, text, (), None)
        for name, value in fields.items():
            record.__dict__.setdefault(name, value)  # The host's record factory may have a `rank` too.
        if not full and not any(map(_is_plain, handlers)) and not has_lost_a_stream(logger):
            logger.handle(record)
        else:
            handle_past(logger, record, full)
        return not full
