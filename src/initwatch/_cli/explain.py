"""`initwatch explain`: a report folder, or stack dumps in logs, after the fact."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from .._base.errors import UsageError
from .._base.formatting import clean, seconds
from .._diagnosis.stacks_alone import conclude
from .._diagnosis.verdict import state_of
from .._logs.merging import merge
from .._logs.reader import Reader
from .._model.report import Report
from .._render import page, text, timeline, trace
from .._store import layout
from .._store import reader as saved

_STDIN = "-"
_MOST_FILES = 100_000
_MOST_ATTEMPTS = 16
# How each of a folder's files begins, so that one is known under any name.
_BEGINNINGS = {
    layout.DETAILS: rb'\{\s*"format":\s*\d+,\s*"report"',
    layout.REPORT: rb'\{\s*"(format"\s*:\s*\d+,\s*"state|elapsed_sec"\s*:\s*[\d.]+,\s*"findings)"',
    layout.EVENTS: rb'\{"event":\s*"start",\s*"format"',
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="DIR | LOG",
        help="a report folder; or logs with stack dumps, or folders of them; - or nothing reads standard input",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--stacks", action="store_true", help="print every distinct stack in full")
    parser.add_argument(
        "--html", metavar="FILE", help="write one self-contained page: verdict, timeline, stacks"
    )
    parser.add_argument(
        "--trace", metavar="FILE", help="write the timeline in Chrome's trace format, for Perfetto"
    )


def _files_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    found: list[Path] = []
    for parent, _, names in os.walk(folder, onerror=refuse):
        found += filter(Path.is_file, (Path(parent, name) for name in names))
        if len(found) > _MOST_FILES:
            raise UsageError(f"{folder} holds more than {_MOST_FILES} files: name the logs themselves")
    return sorted(found)


def _report_files(path: Path) -> dict[str, Path]:
    """Empty where `path` is a log, or a folder of logs."""
    if path.is_dir():
        if not saved.holds_report(path):  # `initwatch run` keeps one folder for each attempt.
            inside = [each for each in _files_under(path) if each.name in layout.FILES]
            if not inside:
                return {}
            path = max(inside, key=lambda each: each.stat().st_mtime_ns).parent
            print(f"initwatch explain: reading the latest report folder, {clean(str(path))}", file=sys.stderr)
    elif path.name in layout.FILES and path.is_file():
        path = path.parent
    elif path.is_file():
        with path.open("rb") as file:
            head = re.sub(rb"[\0\xef\xbb\xbf\xff\xfe]", b"", file.read(400)).lstrip()
        head = re.sub(rb"^```\w*\s*", b"", head)
        return {name: path for name, beginning in _BEGINNINGS.items() if re.match(beginning, head)}
    else:
        return {}
    return {name: path / name for name in (layout.REPORT, layout.DETAILS, layout.EVENTS)}


def _from_logs(inputs: list[str]) -> Report:
    reader = Reader()
    for name in inputs:
        if name == _STDIN:
            reader.read(sys.stdin.buffer, "standard input")
            continue
        for path in _files_under(Path(name)) if os.path.isdir(name) else [Path(name)]:
            try:
                with path.open("rb") as file:
                    reader.read(file, str(path))
            except OSError as error:
                raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    found = merge(reader)
    size = len(found.snapshots)
    if found.monitor is not None:
        record = found.monitor
        notes = [*record.said("note"), *found.notes]
        return Report(record.state, record.elapsed, size, record.findings(), found.snapshots, notes)
    if not found.snapshots:
        where = ", ".join("standard input" if name == _STDIN else name for name in inputs[:3])
        where += f" and {len(inputs) - 3} more" * (len(inputs) > 3)
        raised = ", only tracebacks of exceptions" * bool(reader.tracebacks)
        if any(map(os.path.isdir, inputs)):
            raised += ", and no report.json"
        raise UsageError(
            f"found no stack dump in {where}{raised}{''.join(f' ({note})' for note in found.notes)}. "
            "Use `initwatch attach PID` on a job that hangs now, or `py-spy dump --nonblocking --pid PID` on each rank"
        )
    findings = conclude(found.snapshots, found.witnessed)
    elapsed = max(seen.elapsed_sec for seen in found.snapshots)
    return Report(state_of(findings), elapsed, size, findings, found.snapshots, found.notes)


def _load_briefly(folder: Path) -> Report | None:
    """From report.json alone if that is whole, since the other files may be large."""
    with contextlib.suppress(saved.Unusable):
        return saved.load({layout.REPORT: folder / layout.REPORT})
    try:
        return (
            saved.load({name: folder / name for name in layout.FILES}) if saved.holds_report(folder) else None
        )
    except saved.Unusable as error:
        print(clean(f"initwatch explain: {error}"), file=sys.stderr)
        return None


def _earlier_attempts(folder: Path, shown: Report) -> dict[Path, Report]:
    """The newest first: this run's other worlds that failed or stalled, and then earlier runs."""
    found, ranks = {}, shown.to_dict()["ranks"]
    with contextlib.suppress(OSError):
        for each in layout.numbered(folder / layout.FOLDER)[-_MOST_ATTEMPTS:]:
            if (report := _load_briefly(each)) is not None:
                found[each] = report
        for each in layout.numbered(folder / layout.WORLDS)[-_MOST_ATTEMPTS:]:
            report = _load_briefly(each)
            if report and report.state in ("failed", "stalled") and report.to_dict()["ranks"] != ranks:
                found[each] = report
    return dict(reversed(found.items()))


def _read(inputs: list[str]) -> tuple[Report, dict[Path, Report]]:
    try:
        folders = [files for name in inputs if name != _STDIN and (files := _report_files(Path(name)))]
        if not folders:
            return _from_logs(inputs), {}
        if len(folders) < len(inputs) or any(files != folders[0] for files in folders):
            raise UsageError("give one report folder, or only logs")
        report = saved.load(files := folders[0])
        is_a_folder = len(files) > 1  # And not one file under another name.
        return report, _earlier_attempts(files[layout.REPORT].parent, report) if is_a_folder else {}
    except saved.Unusable as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename or 'standard input'}: {error.strerror or error}"
        ) from None


def _told_of(folder: Path, report: Report) -> str:
    gist = f": {report.findings[0].summary}" if report.findings else ""
    command = shlex.join(["initwatch", "explain", str(folder)])
    return clean(f"{report.state.upper()} after {seconds(report.elapsed_sec)}{gist}. See `{command}`")


def _as_text(report: Report, every_stack: bool, earlier_attempts: list[str]) -> str:
    first, *rest = text.render(report, every_stack=every_stack).split("\n")
    if not report.elapsed_sec and report.findings:  # Stacks do not say for how long.
        first = re.sub(r"initialization has not completed after \S+ s\. ", "", first, count=1)
    if not report.findings:
        rest = timeline.summary_lines(timeline.of(report)) + rest
    # Above the stacks, which may run to hundreds of lines.
    at = next((at for at, line in enumerate(rest) if line.endswith("(most recent call last):")), len(rest))
    rest[at:at] = [f"  earlier  {each}" for each in earlier_attempts]
    return "\n".join([first, *rest]).replace("see `initwatch status --stacks`", "add --stacks to see them")


def _write(name: str, content: str) -> None:
    try:
        # Private, as the report folder is: it shows paths, hosts and source lines.
        with open(
            name, "w", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)
        ) as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}") from None


def _check_outputs(outputs: list[str], inputs: list[str]) -> None:
    """Before a long log is read, and before `--html *.log` costs the first log."""
    if len({os.path.realpath(name) for name in outputs}) < len(outputs):
        raise UsageError("--html and --trace name the same file")
    for name in outputs:
        path = Path(name)
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(
                f"cannot write {name}: {'it is a folder' if path.is_dir() else 'no such folder'}"
            )
        if path.is_file() and (
            path.name in layout.FILES
            or (path.suffix in (".log", ".out", ".err", ".txt") and path.stat().st_size)
            or any(os.path.exists(each) and path.samefile(each) for each in inputs)
        ):
            raise UsageError(f"will not overwrite {name}, which is a log or a report: name another file")


def main(arguments: argparse.Namespace) -> int:
    inputs = [os.path.expanduser(name) for name in dict.fromkeys(arguments.inputs)] or [_STDIN]
    if "" in inputs or "" in (arguments.html, arguments.trace):
        raise UsageError("a file's name is empty")
    if _STDIN in inputs and (sys.stdin is None or (not arguments.inputs and sys.stdin.isatty())):
        raise UsageError("name a report folder or logs, or pipe a log in; `-` lets you paste one")
    writers: list[tuple[str | None, Callable[[Report], str]]] = [
        (arguments.html, page.render),
        (arguments.trace, trace.render),
    ]
    outputs = [(os.path.expanduser(name), render) for name, render in writers if name]
    try:
        _check_outputs([name for name, _ in outputs], inputs)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    report, attempts = _read(inputs)
    told = [_told_of(path, each) for path, each in attempts.items()]
    for name, render in outputs:
        _write(
            name,
            render(
                structs.replace(
                    report, notes=[*report.notes, *(f"an earlier attempt was {each}" for each in told)]
                )
            ),
        )
    if arguments.trace and not timeline.of(report).lanes:
        print("initwatch explain: this input has no times, so the trace has no timeline", file=sys.stderr)
    if arguments.json:
        listed = [{"folder": str(path), **each.to_dict()} for path, each in attempts.items()]
        print(json.dumps({**report.to_dict(), **({"earlier_attempts": listed} if listed else {})}))
    else:
        print(_as_text(report, arguments.stacks, told))
    return 0
