"""Sorts the interleaved lines of a log into each process's latest dump.

Many processes write to one log at once. A line's prefixes (its origin) say which process wrote it, and for each
origin a `_Writer` remembers the thread that is being printed. A header line starts a thread, frame lines extend
it, and a landmark, such as py-spy's "Process 123:", says whose dump comes next.

A logger puts its prefix only on the first line of a record. So a writer also takes the lines whose origin is a
shorter form of its own, until another writer claims them.

Most of a log is of no interest. Outside dumps, only lines that pass a quick test for keywords are parsed.
"""

from __future__ import annotations

import json
import re
from typing import IO

from msgspec import Struct

from .._model.evidence import Frame
from . import formats, records
from .formats import FAULTHANDLER, PY_SPY, TRACEBACK
from .lines import batches
from .prefixes import LineOrigin, in_unknown_prefix, named_in, plain, split_prefixes
from .processes import FRAME_BYTES, THREAD_BYTES, LoggedProcess, LoggedProcesses, Trace
from .records import Record
from .splicing import Splicer

_MOST_CACHED = 1 << 21  # Roughly in bytes, for the cache of parsed frames.
_ANY, _OWN = "any", "initwatch"  # Styles that a landmark can announce, besides PY_SPY.
# Kinds of prefix that a launcher puts on every line, so that a line without one is another writer's.
_ON_EVERY_LINE = ("local", "task", "job", "pid", "logged pid")
_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload")


class _Writer(Struct, eq=False):
    """Where the lines with one origin currently go."""

    origin: LineOrigin
    process: LoggedProcess | None
    announced: str = ""  # A landmark has said that the next threads of this style are `process`'s.
    trace: Trace | None = None
    record: Record | None = None  # A record of initwatch's whose detail lines may follow.
    awaits_first_detail: bool = True

    def expects(self, style: str) -> bool:
        """Whether a new thread of this style belongs to this writer's process."""
        if self.announced in (style, _ANY):
            return True
        # One log record may hold a whole faulthandler dump, which continues without a prefix until the main
        # thread.
        last = self.trace
        return last is not None and last.style == style == FAULTHANDLER and not (last.fragile or last.is_main)


class Reader:
    def __init__(self) -> None:
        self.processes = LoggedProcesses()
        self.monitor: Record | None = None  # The monitor's latest record.
        # That record's stacks: by their ranks, as in "0-1,3", or by the pid of a process that is not a rank.
        self.merged: dict[str | int, list[Trace]] = {}
        self.monitor_order = 0
        # Learned from lines with both a local and a global rank.
        self.global_ranks: dict[LineOrigin, str] = {}
        self.tracebacks = 0
        self.folded = False  # Ray has left lines out.
        self._writers: dict[LineOrigin, _Writer] = {}
        self._file: LineOrigin = ()
        self._lines_to_parse = 0  # This many more lines skip the quick test.
        self._frames: dict[str, tuple[str, Frame, str]] = {}
        self._with_code: dict[tuple[Frame, str], Frame] = {}
        self._cached = 0
        self._splicer = Splicer()

    def read(self, stream: IO[bytes], name: str) -> None:
        self._file, self._writers, self._splicer = (("file", name),), {}, Splicer()
        for lines in batches(stream):
            for line in lines:
                # The quick test uses `in`, which is ten times faster than a pattern.
                if self._lines_to_parse:
                    self._lines_to_parse -= 1
                elif not (
                    "File " in line or "hread " in line or "Process " in line or "initwatch:" in line
                    or "Stack" in line or "Traceback " in line or "Timeout" in line or "Fatal Python" in line
                    or "Hang detected" in line or "Pyspy dump" in line or "]:[rank" in line or "\xa0" in line
                    or (")" in line[-12:] and ".py:" in line) or "<==" in line
                    or (len(line) < 80 and ("ank" in line or "ANK" in line))
                ):  # fmt: skip
                    continue
                self._raw_line(line)
            if self.processes.audit() or len(self._writers) > 1 << 17:
                kept = self.processes.by_origin
                self._writers = {
                    origin: writer
                    for origin, writer in self._writers.items()
                    if writer.process is not None and writer.process.origin in kept
                }
        if (last := self._writers.get(())) is not None and last.trace is not None:
            last.trace.fragile = True

    def _raw_line(self, line: str) -> None:
        if line.startswith("{"):
            for part in _unwrapped(line):
                self._line(part)
        elif line.startswith("["):
            self._line(self._splicer.mend(line))
            if self._splicer.unfinished:
                self._stay_in_dump(0)
        else:
            self._line(line)

    def _line(self, line: str) -> None:
        origin, text = split_prefixes(plain(line[: 2 * formats.LONGEST_TEXT]))
        text = text[: formats.LONGEST_TEXT].rstrip()
        if (known := self._frames.get(text)) is not None:
            self._frame(origin, *known)
            return
        if "across cluster]" in text:
            text, self.folded = formats.FOLDED.sub("", text), True
        if not text:
            return
        writer = self._writers.get(origin)
        if writer is not None and writer.record is not None and (match := records.DETAIL.fullmatch(text)):
            if writer.awaits_first_detail and writer.record is self.monitor:
                self.merged = {}
            writer.record.add(match["label"], match["text"], writer.awaits_first_detail)
            writer.awaits_first_detail = False
            self._stay_in_dump(len(text) + 160)
        elif "initwatch: " in text and self._record(origin, text):
            pass
        elif ("hread " in text or "Stack " in text) and (header := formats.header(text)):
            self._header(origin, header)
        elif found := formats.frame(text):
            self._charge_cache(len(text))
            self._frames[text] = found
            self._frame(origin, *found)
        elif not self._landmark(origin, text) and writer is not None and writer.trace is not None:
            self._other_line(origin, writer, writer.trace, text)

    def _stay_in_dump(self, spent: int) -> None:
        """Counts `spent` bytes against the budget, and has the next lines parsed, since the dump may go on."""
        self.processes.spent += spent
        self._lines_to_parse = 100 + 4 * len(self._writers)

    def _charge_cache(self, length: int) -> None:
        """Counts a frame of `length` characters that is about to be cached, and empties a full cache."""
        self.processes.spent += FRAME_BYTES + length
        self._cached += FRAME_BYTES + length
        if self._cached > _MOST_CACHED:
            self._frames, self._with_code, self._cached = {}, {}, 0

    def _activate(self, writer: _Writer) -> _Writer:
        """Sends the lines with the writer's origin to it, and also those that lack its inner prefixes."""
        origin = writer.origin
        self._writers[origin] = writer
        for length in range(len(origin) - 1, -1, -1):
            other = self._writers.get(origin[:length])
            if origin[length][0] in _ON_EVERY_LINE and other is not None and len(other.origin) == length:
                break
            self._writers[origin[:length]] = writer
        self._stay_in_dump(THREAD_BYTES)
        return writer

    def _writer_of(self, origin: LineOrigin, style: str) -> _Writer:
        """The writer for a new thread: that of the process that was announced, or else one for the origin
        itself.
        """
        writer = self._writers.get(origin)
        if writer is None or writer.process is None or not writer.expects(style):
            writer = _Writer(origin, self.processes.get(self._file + origin))
        writer.record = None
        if writer.origin == origin:
            return self._activate(writer)
        self._stay_in_dump(THREAD_BYTES)
        return writer

    def _header(self, origin: LineOrigin, header: formats.Header) -> None:
        trace = Trace(header.style, header.ident, header.name, header_prefix_words=len(header.before.split()))
        if trace.header_prefix_words:
            origin += in_unknown_prefix(header.before)
        if whose := header.ranks[:400] or header.pid:
            if len(self.merged) < 64 and len(self.merged.get(whose, ())) < 16:
                self.merged.setdefault(whose, []).append(trace)
            self._activate(_Writer(origin, None)).trace = trace
            return
        is_own = header.style == TRACEBACK and not header.ident  # Only initwatch's headers have no thread id.
        writer = self._writer_of(origin, _OWN if is_own else header.style)
        assert writer.process is not None
        writer.trace = trace
        writer.process.add(trace)

    def _frame(self, origin: LineOrigin, style: str, frame: Frame, before: str) -> None:
        words = before.split()
        if words:
            origin += in_unknown_prefix(before)
        writer = self._writers.get(origin)
        trace = writer.trace if writer is not None else None
        if trace is not None and words and trace.style != style:
            return
        if trace is not None and style == PY_SPY and len(words) not in (0, trace.header_prefix_words):
            return  # An ordinary message that happens to end like a frame.
        if (
            trace is None
            or trace.style != style
            or (style == TRACEBACK and trace.frames[:1] == [frame] and trace.is_main)
        ):
            if words or (style == PY_SPY and (not frame.line or trace or (writer and writer.record))):
                return
            # A stack with no header: a dump whose start is cut off, or else, beside a proper dump, a traceback.
            writer = self._writer_of(origin, style)
            trace = writer.trace = Trace(style, headed=False)
            if writer.process is not None and not any(thread.headed for thread in writer.process.threads):
                writer.process.dump_is_complete = True
                writer.process.add(trace)
            else:
                trace.raised = True
        if trace.raised:
            trace.frames.clear()  # Of a traceback, only the exception is used.
        trace.add(frame)
        trace.frame_prefix_words, trace.fragile = len(words), bool(origin)
        trace.indent = len(before) - len(before.rstrip()) if style == TRACEBACK else -1
        self._stay_in_dump(9)

    def _other_line(self, origin: LineOrigin, writer: _Writer, trace: Trace, text: str) -> None:
        """A line within a thread that is no frame: a native frame, an exception, or a frame's source line."""
        if trace.frame_prefix_words and (
            prefix := re.match(rf"\s*\S+(?:\s+\S+){{{trace.frame_prefix_words - 1}}}(?= )", text)
        ):
            whose = self._writers.get(origin + in_unknown_prefix(prefix[0]))
            if whose is None or whose.trace is None:
                return
            writer, trace, text = whose, whose.trace, text[prefix.end() :]
        if trace.style == PY_SPY:
            trace.call = formats.native_mpi_call(text) or trace.call
            return
        if (trace.raised or not trace.headed) and trace.frames and formats.EXCEPTION.match(text):
            trace.raised, trace.exception, writer.trace = True, text.strip()[:300], None
            if writer.process is not None:
                writer.process.traceback = trace
            return
        if trace.indent < 0:
            return
        code = text.lstrip()
        indented = len(text) - len(code) > trace.indent
        if indented or (trace.indent <= 1 and formats.LOOKS_LIKE_CODE.match(code)):
            key = trace.frames[-1], code[:200]
            if key not in self._with_code:
                self._charge_cache(len(key[0].file) + len(key[1]))
                self._with_code[key] = Frame(key[0].file, key[0].line, key[0].function, key[1])
            trace.frames[-1], trace.indent = self._with_code[key], -1

    def _landmark(self, origin: LineOrigin, text: str) -> bool:
        """Handles a line that begins or ends a dump, or says whose the next one is. False for any other line."""
        if 1 < len(origin) < 5 and origin[-1][0] == "rank" and origin[-2][0] == "local":
            if len(self.global_ranks) < records.MOST_RANKS:
                self.global_ranks[self._file + origin[:-1]] = origin[-1][1]
        if "Process " in text and (match := formats.PROCESS.search(text)):
            origin += in_unknown_prefix(text[: match.start()])
            whose, above = self._file + origin, self._writers.get(origin)
            if above and above.process and above.announced == _ANY and not above.trace:
                whose = above.process.origin  # A caption just above has already said more about it.
            self._announce(origin, (*whose, ("pid", match["pid"]), *named_in(match["command"][:400])), PY_SPY)
        elif "most recent call last" in text and formats.RAISED.search(text):
            self.tracebacks += 1
            writer = _Writer(origin, self.processes.get(self._file + origin, dumping=False))
            self._activate(writer).trace = Trace(TRACEBACK, raised=True)
        elif match := formats.BOUNDARY.search(text):
            origin += in_unknown_prefix(text[: match.start()])
            if origin:
                self._announce(origin, self._file + origin, _ANY)
            elif (above := self._writers.get(origin)) is not None:
                above.trace = None  # The next dump may be another process's: its thread ids will show.
        elif not origin and len(text) < 200 and (match := formats.CAPTION.fullmatch(text)):
            whose = (("file", match["file"]),) if match["file"] else self._file + named_in(text)
            self._announce(origin, whose, _ANY)
        else:
            return False
        return True

    def _announce(self, origin: LineOrigin, whose: LineOrigin, style: str) -> _Writer:
        process = self.processes.get(whose)
        process.dump_is_complete = True
        return self._activate(_Writer(origin, process, style))

    def _record(self, origin: LineOrigin, text: str) -> bool:
        """Handles the first line of one of initwatch's own records. False if the line is none."""
        origin += in_unknown_prefix(text.partition("initwatch: ")[0])
        if match := records.MONITOR.search(text):
            record = self._activate(_Writer(origin, None)).record = Record.of(match, self.monitor)
            # Keep a stall or a failure over the later report that somebody ended the job.
            was_bad = self.monitor is not None and self.monitor.state in ("stalled", "failed")
            if not (was_bad and records.ASKED_TO_END.search(record.summary)):
                self.monitor, self.monitor_order = record, self.processes.order
            return True
        if match := records.IDLE.search(text):
            self.monitor, self.monitor_order = Record.idle(match["summary"]), self.processes.order
            return True
        if records.CLEARED in text and self.monitor is not None and self.monitor.state == "stalled":
            self.monitor, self.monitor_order = self.monitor.cleared(), self.processes.order
            return True
        match = records.RANK.search(text) or records.RESUMED.search(text) or records.DEATH.search(text)
        if match is None:
            return False
        whose = ("place", match["host"][:200]), ("pid", match["pid"]), ("rank", match["rank"])
        writer = self._announce(origin, whose, _OWN)
        self.processes.spent += len(text)
        process = writer.process
        assert process is not None
        if match.re is records.RANK:
            process.record = writer.record = Record.of(match, process.record)
        elif match.re is records.DEATH:
            # A rank that was told to end after it had stalled keeps its stall record, which has the cause.
            if process.record is None or not records.ASKED_TO_END.search(match["summary"]):
                process.record = Record("failed", float(match["elapsed"]), summary=match["summary"])
                process.record.add("next", "read the last lines of this rank's own output", first=True)
        else:
            process.record = process.record or Record()
            process.record.resumed = True
        return True


def _unwrapped(line: str) -> list[str]:
    """The text in one record of a JSON log, such as Docker keeps."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return [line]
    message = next((record[key] for key in _MESSAGE_KEYS if isinstance(record.get(key), str)), "")
    return message.splitlines()
