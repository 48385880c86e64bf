"""First on PYTHONPATH under `initwatch run`. Any Python loads this, so its syntax suits them all."""

import os
import sys


def _step_aside():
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


def _say(line):
    # type: (str) -> None
    """Only if stderr can take it at once, and past its buffer, where a refused line would fail again at exit."""
    disable = os.environ.get("INITWATCH_DISABLE", "").strip().lower()
    try:
        import select

        if disable not in ("1", "true", "yes", "on") and sys.stderr and select.select([], [2], [], 0)[1]:
            os.write(2, line.encode("ascii", "backslashreplace")[:500] + b"\n")
    except Exception:
        pass


def _watch():
    # type: () -> None
    try:
        if sys.hexversion < 0x030A0000:
            raise ImportError("it needs Python 3.10 or later")
        from initwatch._integrations.auto import start
    except Exception as error:
        # Its children would only say the same, and a rank's helpers are not watched anyway.
        if os.environ.get("INITWATCH_LACKING") != sys.executable and "INITWATCH_CLAIM" not in os.environ:
            os.environ["INITWATCH_LACKING"] = sys.executable
            words = ["initwatch:", sys.executable, "runs unwatched, because initwatch is not installed in it"]
            _say(" ".join(words) + " (" + " ".join(str(error).split()) + ")")
    else:
        start()


if __name__ == "sitecustomize":
    try:
        _step_aside()
    finally:
        _watch()
