"""The first entry of PYTHONPATH under `initwatch run`. Any Python may load it, so its syntax must suit even 2.7."""

import os
import sys


def _run_hidden_sitecustomize():
    # type: () -> None
    """Runs the sitecustomize that this one hides, if there is one."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _write_stderr(line):
    # type: (str) -> None
    """Writes only if stderr has room now. It bypasses sys.stderr, where a line left in the buffer would fail at
    exit.
    """
    disable = os.environ.get("INITWATCH_DISABLE", "").strip().lower()
    try:
        import select

        if disable not in ("1", "true", "yes", "on") and sys.stderr and select.select([], [2], [], 0)[1]:
            os.write(2, line.encode("ascii", "backslashreplace")[:500] + b"\n")
    except Exception:
        pass


def _start_initwatch():
    # type: () -> None
    try:
        if sys.hexversion < 0x030A0000:
            raise ImportError("it needs Python 3.10 or later")
        sys._initwatch_is_booting = True  # type: ignore[attr-defined]  # Read by initwatch/__init__.py.
        try:
            from initwatch._integrations.start import start
        finally:
            del sys._initwatch_is_booting  # type: ignore[attr-defined]
    except Exception as error:
        # Say it once for each interpreter, and not in a rank's helpers, which are never armed.
        if os.environ.get("INITWATCH_LACKING") != sys.executable and "INITWATCH_CLAIM" not in os.environ:
            os.environ["INITWATCH_LACKING"] = sys.executable
            words = [
                "initwatch:",
                sys.executable,
                "can be watched only from outside, because initwatch is not installed in it",
            ]
            _write_stderr(" ".join(words) + " (" + " ".join(str(error).split()) + ")")
    else:
        start()


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()
    finally:
        _start_initwatch()
