"""The text encoding of a file that may have been through an editor or PowerShell."""

import json


def encoding_of(head: bytes) -> str:
    """The codec for a file that starts with `head`: UTF-16 or UTF-32, with or without a BOM, else UTF-8."""
    name = json.detect_encoding(head)
    # No UTF-16 or UTF-32 text starts with four NULs in a row, but a UTF-8 log does after logrotate's copytruncate.
    return "utf-8-sig" if name == "utf-8" or bytes(4) in head[:8] else name
