"""Hosts on one machine: network namespaces with no way out, alone or joined by a veth pair."""

import contextlib
import os
import shutil
import subprocess
import uuid
from types import SimpleNamespace

import pytest


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Host:
    device = "eth0"

    def __init__(self, name, address):
        self.name, self.address = name, address
        self.prefix = ["ip", "netns", "exec", name]

    def link(self, state):
        """Takes its link "down" or "up"."""
        _ip("-n", self.name, "link", "set", self.device, state)


@contextlib.contextmanager
def loopback_only(address="127.0.0.1"):
    if os.geteuid() != 0 or shutil.which("ip") is None:
        pytest.skip("network namespaces need root and iproute2")
    host = Host(f"iw-{uuid.uuid4().hex[:8]}", address)
    try:
        _ip("netns", "add", host.name)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"no network namespace can be made here: {error.stderr.decode().strip()}")
    try:
        _ip("-n", host.name, "link", "set", "lo", "up")
        yield host
    finally:
        _ip("netns", "delete", host.name)


@contextlib.contextmanager
def two_hosts():
    with loopback_only("10.213.0.1") as a, loopback_only("10.213.0.2") as b:
        _ip("-n", a.name, "link", "add", a.device, "type", "veth", "peer", "name", b.device, "netns", b.name)
        for host in (a, b):
            _ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", host.device)
            host.link("up")
        yield SimpleNamespace(a=a, b=b)
