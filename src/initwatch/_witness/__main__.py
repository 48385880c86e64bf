"""The witness process. `_base.child.WitnessProcess` runs this file, with descriptors 3 to 5 set up.

The first message holds the import path, and arm() may be waiting for the answer to it. So that message is
read and answered by hand, before anything of initwatch's is imported.
"""

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from initwatch._rank.protocol import Start, ToRank

_PR_SET_PDEATHSIG, _SIGCONT = 1, 18


def _read(count: int) -> bytes:
    data = b""
    while len(data) < count:
        data += os.read(3, count - len(data)) or sys.exit()
    return data


def _resume_when_the_rank_ends() -> None:
    """A witness that stayed stopped would hold the job's stderr open, and the launcher would wait for ever."""
    try:
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGCONT))
    except (OSError, ImportError, AttributeError):
        pass


def _is_refused(pid: int) -> bool:
    """Whether this process may not read the rank's memory; see `_rank.yama`."""
    try:
        if os.readlink("/proc/self") == str(os.getpid()):  # Otherwise /proc is another namespace's.
            os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def main() -> None:
    _resume_when_the_rank_ends()
    start: Start = marshal.loads(_read(int.from_bytes(_read(4), "big")))
    _, config, import_path, ask_about_yama = start
    if ask_about_yama:
        answer: ToRank = ("refused", _is_refused(config["pid"]))
        data = marshal.dumps(answer)
        os.write(3, len(data).to_bytes(4, "big") + data)
    sys.setswitchinterval(0.0005)  # So that the sampler's thread cannot delay the news of a death.
    sys.path[:] = [*sys.path[1:], *import_path]  # The first entry is this file's folder.

    from initwatch._base.child import finish_start

    finish_start(first_unused=6)

    import socket

    from initwatch._probes.exits import Parent
    from initwatch._rank.shared_state import SharedState
    from initwatch._witness.witness import Witness

    Witness(socket.socket(fileno=3), SharedState(4), config, Parent(config["pid"], 5)).run()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        os.write(2, f"initwatch: the witness met a fault ({error!r})\n".encode(errors="replace"))
    os._exit(0)  # A probe may be hung, and must not hold up the exit.
