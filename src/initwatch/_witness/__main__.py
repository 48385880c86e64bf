"""The witness process. The rank runs this file with descriptors 3 to 5 set up; see `_base.child`."""

import marshal
import os
import sys

_PR_SET_PDEATHSIG, _SIGCONT = 1, 18


def _read(count: int) -> bytes:
    data = b""
    while len(data) < count:
        data += os.read(3, count - len(data)) or sys.exit()
    return data


def _resume_when_the_rank_ends() -> None:
    """Left stopped, it would hold the job's stderr open for ever, and the launcher would wait for that."""
    try:
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGCONT))
    except (OSError, ImportError, AttributeError):
        pass


def _is_refused(pid: int) -> bool:
    """Whether it may not read the rank's memory; see `_rank.yama`."""
    try:
        if os.readlink("/proc/self") == str(os.getpid()):  # Otherwise /proc is another namespace's.
            os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def main() -> None:
    _resume_when_the_rank_ends()
    os.closerange(6, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
    os.chdir("/")  # So as not to keep the job's file system busy.
    try:
        with open("/proc/self/comm", "w") as name:
            name.write("initwatch")
    except OSError:
        pass
    _, brief = marshal.loads(_read(int.from_bytes(_read(4), "big")))
    if brief["try_reading"]:
        answer = marshal.dumps(("refused", _is_refused(brief["pid"])))
        os.write(3, len(answer).to_bytes(4, "big") + answer)
    sys.setswitchinterval(0.0005)  # A look in progress must not delay the news of a death.
    here = os.path.dirname(os.path.abspath(__file__))
    standard = [folder for folder in sys.path if folder != here]
    sys.path[:] = [*standard, os.path.dirname(os.path.dirname(here)), *brief["path"]]

    import socket

    from initwatch._probes.exits import Parent
    from initwatch._rank.shared_state import SharedState
    from initwatch._witness.witness import Witness

    Witness(socket.socket(fileno=3), SharedState(4), brief, Parent(brief["pid"], 5)).run()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        os.write(2, f"initwatch: the witness met a fault ({error!r})\n".encode(errors="replace"))
    os._exit(0)  # This is the witness itself. A probe may be hung, and must not hold up its exit.
