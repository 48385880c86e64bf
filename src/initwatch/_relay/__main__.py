"""The relay process. `_relay.process` runs this file with the socket pair as descriptor 3."""

import os
import resource
import sys
from contextlib import suppress

_MOST_DESCRIPTORS = 1 << 21


def main() -> None:
    os.closerange(5, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
    os.chdir("/")  # So as not to keep the job's file system busy.
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("initwatch")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):  # Each rank's connection costs one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (_MOST_DESCRIPTORS if hard < 0 else hard, hard))
    here = os.path.dirname(os.path.abspath(__file__))
    standard = [folder for folder in sys.path if folder != here]
    libraries = os.environ["INITWATCH_LIBRARIES"].split(os.pathsep)
    sys.path[:] = [*standard, os.path.dirname(os.path.dirname(here)), *libraries]

    import socket

    from initwatch._base.message_socket import MessageSocket

    line = MessageSocket(socket.socket(fileno=3))
    try:
        from initwatch._relay import server
    except ImportError as error:
        line.send("cannot_import", str(error))
    else:
        server.run_task(line)


if __name__ == "__main__":
    try:
        # The first process leaves at once, so that the job has no child to wait for that it did not start.
        if os.fork() == 0:
            main()
    finally:
        os._exit(0)
