"""What is read from the source around a line."""

import textwrap

import pytest

from initwatch._sources.source_context import SourceContext, around


def at_mark(source):
    source = textwrap.dedent(source)
    return around(source, 1 + source[: source.index("# here")].count("\n"))


def test_the_statement_the_locks_and_the_loop_around_a_line():
    text = "def f():\r\n\twith a, self.b:\r\n\t\twhile go():\r\n"
    text += "\t\t\tcomm.recv(  # it's\r\n\t\t\t\tsource=1)\r\n\t\tsleep(1)"
    context = around(text, 4)
    assert (context.code, context.holds) == ("comm.recv(source=1)", ("a", "self.b"))
    assert (context.loop.header, context.loop.sleeps) == ("go()", False)
    assert around(text, 99) == SourceContext()


def test_comments_and_strings_are_no_code(recwarn):
    context = at_mark('''
        def f():
            while True:
                text = """\\d
        with lock: fcntl.flock(f); comm.Iprobe()
        """
        # if done: break
                step("#1")  # here, then flock(f)
    ''')
    assert (context.code, context.holds, context.loop.is_endless) == ('step("#1")', (), True)
    assert not (context.loop.takes_a_lock or context.loop.probes_ranks or recwarn.list)


def test_a_file_that_does_not_parse_still_gives_its_line():
    assert at_mark("def f(:\n    comm.Barrier()  # here") == SourceContext("comm.Barrier()")


@pytest.mark.parametrize(
    ("source", "communicator"),
    [
        ("half = MPI.COMM_WORLD\nhalf.Barrier()", "world"),
        ("c, rank = MPI.COMM_WORLD.Dup(), 0\nc.Barrier()", "world"),
        ("def run(c):\n  c.Barrier()  # here\nrun(MPI.COMM_WORLD)", "world"),
        ("def get():\n  return MPI.COMM_WORLD\nget().Barrier()", "world"),
        (
            "class A:\n def __init__(self):\n  self.c = MPI.COMM_WORLD\n def f(self):\n  self.c.Barrier()",
            "world",
        ),
        ("comm = MPI.COMM_WORLD.Split(0)\ncomm.Barrier()", "subset"),
        ("comm = MPI.COMM_WORLD\ncomm = comm.Split(0)\ncomm.Barrier()", "subset"),
        ("w = MPI.COMM_WORLD\ndef run(c):\n  c.Barrier()  # here\nrun(w); run(c=w.Split(0))", "subset"),
        ("comm = MPI.COMM_WORLD\ndef run(comm):\n  comm.Barrier()", "unknown"),
        ("comm = MPI.COMM_WORLD\nfor comm in comms:\n  comm.Barrier()", "unknown"),
        ("comm = MPI.COMM_WORLD\nengine.comm.Barrier()", "unknown"),
        ("comm = MPI.COMM_WORLD if plain else make()\ncomm.Barrier()", "unknown"),
        ("from setup import world\nworld.Barrier()", "unknown"),
        ("from setup import comm\ndef size():\n  comm = MPI.COMM_WORLD\ncomm.Barrier()", "unknown"),
        ("from setup import comm\nif plain:\n  comm = MPI.COMM_WORLD\ncomm.Barrier()", "unknown"),
        ("c = MPI.COMM_WORLD\ndef half():\n  c = w.Split(0)\ndef run():\n  c.Barrier()", "world"),
        ("c = MPI.COMM_WORLD\ndef half():\n  global c\n  c = c.Split(0)\nc.Barrier()", "subset"),
        ("def run():\n  c = MPI.COMM_WORLD\n  def step():\n    c.Barrier()", "world"),
        ("from mpi4py.MPI import COMM_WORLD as w\nw.Barrier()", "world"),
        ("import numpy as n\nn.add.reduce(x)", "none"),
        ("import functools as comm\ncomm.reduce(add, x)", "none"),
        ("import setup as np\nnp.comm.reduce(x)", "unknown"),
    ],
)
def test_a_communicator_is_known_by_where_it_comes_from_and_not_by_its_name(source, communicator):
    source = f"from mpi4py import MPI\n{source}  # here"
    assert at_mark(source).communicator == communicator
