"""The relay process. `RelayProcess` runs this file, with the socket pair as descriptor 3 and the port as 4."""

import os
import sys


def main() -> None:
    # The first entry is this file's folder.
    sys.path[:] = [*sys.path[1:], *os.environ["INITWATCH_LIBRARIES"].split(os.pathsep)]

    import socket

    from initwatch._base.child import finish_start
    from initwatch._base.message_socket import MessageSocket
    from initwatch._monitor.relay.protocol import FromRelay, ToRelay

    finish_start(first_unused=5)
    monitor: MessageSocket[FromRelay, ToRelay] = MessageSocket(socket.socket(fileno=3))
    try:
        from initwatch._monitor.relay import server
    except ImportError as error:
        monitor.send(("cannot_import", str(error)))
    else:
        server.run_task(monitor)


if __name__ == "__main__":
    try:
        # The first process exits at once, so that a job which waits for all its children is not held up.
        if os.fork() == 0:
            main()
    finally:
        os._exit(0)
