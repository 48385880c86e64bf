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


def _is_subinterpreter():
    # type: () -> bool
    """Only the main interpreter may set a signal's handler. There this call fails too, and so changes nothing."""
    import _signal  # type: ignore[import-not-found]

    try:
        _signal.signal(getattr(_signal, "SIGKILL", 9), _signal.SIG_DFL)
    except (OSError, ValueError) as error:
        return "main" in str(error)
    return False


def _tell_run(line):
    # type: (str) -> None
    """As `_base.notices.send`. The line must not go to stderr, which this process's parent may be parsing."""
    try:
        import _socket

        key = os.environ["INITWATCH_NOTICES"]
        sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            sock.setblocking(False)
            sock.sendto((key + line).encode("ascii", "backslashreplace"), "\0initwatch-notices-" + key[:16])
        finally:
            sock.close()
    except Exception:
        pass


def _start_initwatch():
    # type: () -> None
    try:
        if sys.hexversion < 0x030A0000:
            raise ImportError("it needs Python 3.10 or later")
        if _is_subinterpreter():  # The main interpreter has the hooks.
            return
        sys._initwatch_is_booting = True  # type: ignore[attr-defined]  # Read by initwatch/__init__.py.
        try:
            from initwatch._inprocess.hooks.start import start
        finally:
            del sys._initwatch_is_booting  # type: ignore[attr-defined]
    except Exception as error:
        is_disabled = os.environ.get("INITWATCH_DISABLE", "").strip().lower() in ("1", "true", "yes", "on")
        if not is_disabled and "INITWATCH_CLAIM" not in os.environ:  # A rank's helpers are never armed.
            why = "can be watched only from outside, because initwatch is not installed in it"
            _tell_run(" ".join(["initwatch:", sys.executable, why, "(" + " ".join(str(error).split()) + ")"]))
    else:
        start()


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()
    finally:
        _start_initwatch()
