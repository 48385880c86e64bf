"""Logs in JSON: a record on each line, and the output of `py-spy dump --json`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping

from .prefixes import LineOrigin, named_in

_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload", "event", "text", "line", "body")
_TRACEBACK_KEYS = ("exc_info", "exception", "exc_text", "stack_info", "traceback")
# The fields that say who wrote a record, the outermost first.
_WRITER_KEYS = {
    "place": ("pod_name", "pod", "hostname", "host", "node", "node_rank", "_HOSTNAME"),
    "named": ("worker_id", "tp_rank"),
    "logged pid": ("pid", "process", "process_id", "_PID"),
    "local": ("local_rank", "LOCAL_RANK"),
    "rank": ("global_rank", "rank", "RANK", "world_rank"),
}
_TITLE_KEYS = ("processName", "process_name", "worker", "source")
_PY_SPY_FIELD = re.compile(
    r'"(pid|thread_id|thread_name|name|filename|line)": ?(\d{1,20}|null|"(?:[^"\\]|\\.){0,1000}")'
)


def _writer(fields: Mapping[str, object]) -> LineOrigin:
    origin: LineOrigin = ()
    for kind, keys in _WRITER_KEYS.items():
        values = (str(fields[key])[:200] for key in keys if isinstance(fields.get(key), str | int))
        usable = [value for value in values if kind == "place" or re.fullmatch("[0-9]{1,9}", value)]
        origin += tuple((kind, value) for value in usable[:1])
    for title in (fields[key] for key in _TITLE_KEYS if key in fields):
        if isinstance(title, str | int):
            origin += named_in(str(title)[:200]) or (("label", str(title)[:200]),)
    return origin


def unwrapped(line: str) -> tuple[LineOrigin, list[str], Mapping[str, object]] | None:
    """Who wrote a record, the lines of its message, and its fields. None if the line is no record."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    for nested in [value for value in fields.values() if isinstance(value, dict)]:
        fields = nested | fields
    message = next((fields[key] for key in _MESSAGE_KEYS if isinstance(fields.get(key), str)), None)
    if message is None:
        return None
    texts = [message, *(fields[key] for key in _TRACEBACK_KEYS if isinstance(fields.get(key), str))]
    return _writer(fields), [part for text in texts for part in text.splitlines()], fields


class PySpyJson:
    """Rewrites py-spy's JSON in its usual form. It goes field by field, so that a paste may be cut off or prefixed."""

    def __init__(self) -> None:
        self._fields: dict[str, str] = {}
        self._pid = ""  # Of the last thread.
        self._keys: tuple[str, ...] = ()  # The last three. In any other order they may be of two frames.

    def lines(self, text: str) -> Iterator[str]:
        fields = self._fields
        for key, value in _PY_SPY_FIELD.findall(text):
            fields[key] = "" if value == "null" else value.strip('"').replace("\\\\", "\\")
            self._keys = (*self._keys[-2:], key)
            if key == "thread_name" and "thread_id" in fields:
                if self._pid != fields.get("pid", ""):
                    self._pid = fields["pid"]
                    yield f"Process {self._pid}: python"
                yield f'Thread {fields["thread_id"]} (idle): "{fields[key]}"'
            elif self._keys == ("name", "filename", "line") and "thread_id" in fields:
                line = f":{value}" if value not in ("0", "null") else ""
                yield f"    {fields['name']} ({fields['filename']}{line})"
