"""Reading an object's attributes from another process, on whichever Python runs the tests."""

import sys

import pytest

from initwatch._sources.system.attributes import read_attributes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

SOURCE = """
import pathlib
class Thing:
    def __init__(self):
        self.plain, self.latin, self.wide, self.astral = "/a/lock", "\\xe9", "\\u9501", "\\U0001f512"
        self.number, self.zero, self.yes, self.no = 140000000000123, 0, True, False
        self.path, self.nothing, self.items = pathlib.Path("/b", "lock"), None, []
        str(self.path)
fresh, opened, replaced = Thing(), Thing(), Thing()
vars(opened)
replaced.__dict__ = {1: 2, **vars(Thing())}
print(id(fresh), id(opened), id(replaced))
input()
"""
EXPECTED = {
    "plain": "/a/lock", "latin": "\xe9", "wide": "\u9501", "astral": "\U0001f512", "number": "140000000000123",
    "zero": "0", "yes": "1", "no": "0", "path": "/b/lock",
}  # fmt: skip


def test_attributes_are_read_wherever_python_keeps_them(jobs):
    job = jobs.python(SOURCE)
    for address in job.expect(r"(\d+) (\d+) (\d+)\n").groups():
        assert read_attributes(job.pid, int(address), (*EXPECTED, "nothing", "items", "absent")) == EXPECTED


def test_an_address_that_holds_no_object_gives_no_attributes(jobs):
    job = jobs.python(SOURCE)
    address = int(job.expect(r"(\d+) ")[1])
    for wrong in (0, 8, -1, 1 << 63, address + 3):
        assert read_attributes(job.pid, wrong, tuple(EXPECTED)) == {}
