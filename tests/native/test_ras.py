"""RAS's protocol, against a mock whose answer has the form in NCCL's manual."""

import os
import socket
import threading

import pytest

from initwatch._probes import ras, sockets

STATUS = """NCCL version 2.32.7 compiled with CUDA 12.9

Job summary
===========

Errors
======

Warnings
========

#0-0 (27a079b828ff1a75) MISMATCH
  Communicator ranks have different AllReduce operation counts
  3 ranks have launched up to operation 6650
  Rank 3 has launched up to operation 6649 -- GPU 3 managed by process 1234 on node 10.0.0.2
"""


@pytest.fixture
def server():
    heard = []

    def serve(listener):
        while (connection := listener.accept()[0]) and not heard.count("stop"):
            with connection, connection.makefile("rw") as stream:
                for line in stream:
                    heard.append(line.strip())
                    stream.write(STATUS if "STATUS" in line else "OK\n")
                    stream.flush()
                    if "STATUS" in line:
                        break
        connection.close()

    with socket.create_server(("127.0.0.1", 0), backlog=64) as listener:
        (thread := threading.Thread(target=serve, args=(listener,))).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", heard
        heard.append("stop")
        socket.create_connection(listener.getsockname()).close()
        thread.join()


def test_its_errors_and_warnings_are_passed_on(server):
    address, heard = server
    lines = ras.ask(os.getpid(), address, [os.getpid()])
    assert lines[0] == "#0-0 (27a079b828ff1a75) MISMATCH" and lines[-1].startswith("Rank 3 has launched")
    assert heard == ["CLIENT PROTOCOL 2", "TIMEOUT 3", "VERBOSE STATUS"]


def test_nothing_is_sent_to_another_job_that_shares_the_port(server, jobs):
    address, heard = server
    rank = jobs.start("sleep", "600")
    assert "no rank of this job" in ras.ask(rank.pid, address, [rank.pid])[0]
    assert not heard


def test_only_the_socket_on_its_port_is_taken_for_it():
    own = [sockets.Socket(f"127.0.0.1:{port}", "0.0.0.0:0", state=10) for port in (29500, 28028, 7000)]
    assert ras.address_among(own, "") == "127.0.0.1:28028"
    assert ras.address_among(own, "localhost:7000") == "127.0.0.1:7000"
    assert ras.address_among([own[0], sockets.Socket("127.0.0.1:28028", "127.0.0.1:5")], "") == ""
