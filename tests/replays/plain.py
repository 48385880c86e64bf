"""Turns readings into JSON that describes itself, and back.

What JSON lacks is an object with a `$` key. A struct keeps its fields by name, so it may gain and lose fields
and still be read.
"""

import builtins
import functools
import sys

from msgspec import Struct

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def name_of(thing):
    """Of a probe or a class, such as `procfs.stat`. It stays the same when the module moves."""
    return f"{thing.__module__.rpartition('.')[2]}.{thing.__name__}"


def fields_of(kind):
    return kind.__struct_fields__ if issubclass(kind, Struct) else getattr(kind, "_fields", None)


def encode(value):
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [encode(item) for item in value]
    if kind is dict:
        if all(type(key) is str and key != "$" for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$": "dict", "items": [[encode(key), encode(item)] for key, item in value.items()]}
    if kind is bytes:
        return {"$": "bytes", "text": value.decode("latin-1")}
    if kind in _COLLECTIONS.values():
        return {"$": kind.__name__, "items": [encode(item) for item in value]}
    if isinstance(value, OSError):
        arguments = [*value.args, value.filename] if value.filename else list(value.args)
        return {"$": "error", "class": name_of(kind), "arguments": encode(arguments)}
    return {"$": name_of(kind), **{name: encode(getattr(value, name)) for name in fields_of(kind)}}


@functools.cache
def class_named(name):
    tail, _, attribute = name.partition(".")
    if tail == "builtins":
        return getattr(builtins, attribute)
    for path, module in list(sys.modules.items()):
        if path.startswith("initwatch.") and path.endswith(f".{tail}") and hasattr(module, attribute):
            return getattr(module, attribute)
    raise LookupError(f"the recordings hold a {name}, which the package no longer has")


def decode(value):
    """Makes new objects each time, since a source may change what it has read."""
    if type(value) is list:
        return [decode(item) for item in value]
    if type(value) is not dict:
        return value
    if (tag := value.get("$")) is None:
        return {key: decode(item) for key, item in value.items()}
    if tag == "dict":
        return {decode(key): decode(item) for key, item in value["items"]}
    if tag == "bytes":
        return value["text"].encode("latin-1")
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(decode, value["items"]))
    if tag == "error":
        return class_named(value["class"])(*decode(value["arguments"]))
    kind = class_named(tag)
    return kind(**known_fields(kind, value))


def known_fields(kind, fields):
    """Decodes those of `fields` that this class still has."""
    return {name: decode(fields[name]) for name in fields_of(kind) if name in fields}
