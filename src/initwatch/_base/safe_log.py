"""Logs without ever blocking the caller, or leaving the job a lock that it cannot get.

Records are logged on a background thread. That alone is not enough: a thread that logs to a full pipe
blocks while it holds the handler's lock and the stream's. The job's next log call would wait for those
locks, and the interpreter would abort on them at shutdown. So a handler is skipped while its pipe is full.
It is also skipped once the job has closed its stream, whose number may now be one of the job's files.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence

from . import native, notices
from .background import BackgroundQueue
from .formatting import clean
from .streams import is_standard, room, write_stderr

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DRAIN_SEC = 0.5  # How long a full pipe is given to drain.
# The handlers that each SafeLog may be inside now. Each entry is written by that SafeLog's thread.
_handlers_in_use: dict[SafeLog, list[logging.Handler]] = {}


@atexit.register  # After `logging` has registered its own, so this runs first.
def _abandon_hung_handlers() -> None:
    """Gives new locks to handlers that hang on our thread. logging.shutdown() would wait for the old ones."""
    for log in list(_handlers_in_use):
        log.flush(0.2)
        for handler in _handlers_in_use.get(log, ()):
            handler.createLock()


def check_logger(logger: object) -> None:
    if logger is not None and not callable(getattr(logger, "warning", None)):
        raise TypeError(f"logger= takes a logging.Logger or an object with warning(str), not {logger!r:.80}")


def log_descriptors() -> list[int]:
    """Those of the files that the process's logging handlers write to. It runs none of the job's code."""
    found = []
    for reference in list(getattr(logging, "_handlerList", ())):
        stream = getattr(reference(), "__dict__", {}).get("stream")
        with contextlib.suppress(OSError, ValueError):  # It is closed or detached.
            if type(stream) is io.TextIOWrapper and type(stream.buffer) in (io.BufferedWriter, io.FileIO):
                found.append(stream.fileno())
    return found


def _would_block(handler: logging.Handler, length: int) -> bool:
    try:
        return room(handler.stream.fileno(), length) < length  # type: ignore[attr-defined]
    except (AttributeError, OSError, TypeError, ValueError):
        return False


def _has_lost_its_stream(handler: logging.Handler) -> bool:
    """Whether it writes to stdout or stderr, and the job has closed that descriptor or reused it for a file."""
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
    """Whether the handler only writes a line to a descriptor, so that `_write_unbuffered` can do it instead."""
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


def _write_unbuffered(handler: Any, record: logging.LogRecord) -> None:
    """Bypasses the stream's buffer.

    Bytes that a full disk or a broken pipe refuses would stay in the buffer. Python's flush at exit would
    fail on them again, and change the job's exit status to 120.
    """
    with handler.lock:
        stream = handler.stream
        data = (handler.format(record) + handler.terminator).encode(stream.encoding, "backslashreplace")
        stream.flush()
        while data:
            data = data[os.write(stream.fileno(), data) :]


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
    if (passed := _filtered(logger, record)) is None:
        return
    failure = None
    for handler in _handlers(logger):
        if handler in full or record.levelno < handler.level or _has_lost_its_stream(handler):
            continue
        try:
            if not _is_plain(handler):
                handler.handle(passed)
            elif (kept := _filtered(handler, passed)) is not None:
                _write_unbuffered(handler, kept)
        except Exception as error:  # The remaining handlers still get the record.
            failure = error
    if failure is not None:
        raise failure


class SafeLog:
    """`logger` is a `logging.Logger`, or any object with `warning(str)`. `is_hooked`: the job has not asked for us."""

    def __init__(self, logger: Any = None, *, is_hooked: bool = False) -> None:
        self._is_hooked = is_hooked
        self.logger = logging.getLogger("initwatch") if logger is None else logger
        self._queue = BackgroundQueue("log", self._broken)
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

        self._queue.add(task)

    def notice(self, line: str, fields: dict[str, Any] | None = None) -> None:
        """Logs a line about initwatch itself. That of a hooked process goes through `initwatch run`, if it can."""
        if not (self._is_hooked and notices.send(line)):
            self.say(line, fields)

    def fault(self, what: str, error: object = None) -> None:
        """Logs a fault inside initwatch. The same `what` is logged only once."""
        if what not in self._faults:
            self._faults.add(what)
            detail = f" ({error})" if isinstance(error, str) else f" ({error!r})"
            self.notice(clean(f"initwatch: {what}{detail if error else ''}"))

    def flush(self, timeout: float) -> None:
        self._queue.flush(timeout)

    def _broken(self, error: BaseException) -> None:
        self.losses += 1
        if "log" not in self._faults:
            self._faults.add("log")
            write_stderr(clean(f"initwatch: a report could not be logged ({error!r})"))

    def _emit(self, text: str, fields: dict[str, Any], level: int) -> bool:
        """Returns whether the record reached every handler."""
        logger = self.logger
        is_stock = getattr(logger.warning, "__func__", None) is logging.Logger.warning
        has_handlers = is_stock or isinstance(getattr(logger, "handlers", None), list)
        handlers = _handlers(logger) if has_handlers else []
        _handlers_in_use[self] = handlers
        try:
            if is_stock:
                return self._handle(logger, handlers, text, fields, level)
            (getattr(logger, "error", logger.warning) if level >= logging.ERROR else logger.warning)(text)
            return True
        finally:
            del _handlers_in_use[self]

    @staticmethod
    def _handle(
        logger: logging.Logger, handlers: list[logging.Handler], text: str, fields: dict[str, Any], level: int
    ) -> bool:
        # With no handler, or with our logger disabled, write to stderr. By default dictConfig() disables
        # every logger that already exists, which the job hardly meant for initwatch's.
        unconfigured = not handlers and sys.stderr is sys.__stderr__ and logger.isEnabledFor(level)
        if unconfigured or (logger.disabled and logger.name == "initwatch"):
            return sys.stderr is None or write_stderr(text, fields=fields, on_a_new_line=True)
        if not logger.isEnabledFor(level):
            return True
        give_up, length = time.monotonic() + _DRAIN_SEC, len(text.encode(errors="replace")) + 256
        while full := [handler for handler in handlers if _would_block(handler, length)]:
            if time.monotonic() >= give_up:
                break
            native.sleep(0.02)
        record = logger.makeRecord(logger.name, level, __file__, 0, text, (), None)
        for name, value in fields.items():
            record.__dict__.setdefault(name, value)  # The host's record factory may have a `rank` too.
        if not full and not any(map(_is_plain, handlers)) and not has_lost_a_stream(logger):
            logger.handle(record)
        else:
            handle_past(logger, record, full)
        return not full
