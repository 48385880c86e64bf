import array
import builtins
import errno
import json
import os
import stat
import sys
from pathlib import Path

import pytest

from initwatch import publish, read_published
from initwatch._locks import retrying
from tests.locks import stress
from tests.locks.faults import failing


def sharing_violation():
    error = PermissionError(errno.EACCES, "The file is being used by another process")
    error.winerror = 32
    return error


PASSING = pytest.mark.parametrize("error", [OSError(errno.ESTALE, "Stale"), sharing_violation()], ids=repr)


@pytest.fixture
def entry(cache):
    (cache / "entry").write_bytes(b"old")
    yield cache / "entry"
    assert os.listdir(cache) == ["entry"]


@pytest.mark.parametrize(
    "data", [b"", b"a\r\n\x1a\0", bytearray(b"b"), memoryview(b"abcd")[::2], array.array("i", [1])]
)
def test_any_bytes_come_back(entry, data):
    with open(entry, "rb") as early_reader:
        publish(entry, data)
        assert early_reader.read() == b"old"
    assert read_published(entry) == bytes(data)


@PASSING
def test_a_passing_error_is_retried_on_both_sides(entry, monkeypatch, error):
    monkeypatch.setattr(os, "replace", failing(os.replace, error, times=3))
    publish(entry, b"newer")
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", failing(open, error, times=3))
        assert read_published(entry) == b"newer"


@PASSING
def test_a_lasting_error_is_raised_with_its_cause(entry, monkeypatch, error):
    monkeypatch.setattr(retrying, "RETRY_SEC", 0.05)
    for module, name, action in (
        (os, "replace", lambda: publish(entry, b"new")),
        (builtins, "open", lambda: read_published(entry)),
    ):
        with pytest.raises(type(error), match=r"still .* after") as caught, monkeypatch.context() as patch:
            patch.setattr(module, name, failing(None, error))
            action()
        assert (caught.value.errno, caught.value.filename) == (error.errno, str(entry))
        assert caught.value.__cause__ is error
    assert entry.read_bytes() == b"old"


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()], ids=repr)
def test_other_errors_are_not_retried(entry, monkeypatch, error):
    monkeypatch.setattr(os, "replace", failing(None, error))
    with pytest.raises(type(error)):
        publish(entry, b"old")
    assert os.replace.calls == 1


def test_a_file_in_use_that_holds_the_same_bytes_is_success_at_once(entry, monkeypatch):
    monkeypatch.setattr(os, "replace", failing(None, sharing_violation()))
    publish(entry, b"old")
    assert os.replace.calls == 1


def test_a_rename_whose_answer_was_lost_is_done_again(entry, monkeypatch):
    def replace(source, target):
        monkeypatch.undo()
        os.replace(source, target)
        raise OSError(errno.ESTALE, "Stale")

    monkeypatch.setattr(os, "replace", replace)
    publish(entry, b"new")
    assert entry.read_bytes() == b"new"


def test_a_write_that_is_cut_short_leaves_the_old_content(entry, peers):
    job = peers.start(
        """
import resource
publish = initwatch.publish
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
publish(path, bytes(5000))
""",
        entry,
    )
    assert f"(nothing was published): '{entry}'" in job.finish(1)
    assert entry.read_bytes() == b"old"


def test_permissions_follow_the_umask_or_the_file_replaced(cache, umask):
    publish(cache / "a", b"1")
    assert stat.S_IMODE((cache / "a").stat().st_mode) == 0o664
    for mode in (0o755, 0o600, 0o444):
        (cache / "a").chmod(mode)
        publish(cache / "a", b"2")
        assert stat.S_IMODE((cache / "a").stat().st_mode) == mode


def test_paths_as_people_give_them(cache, monkeypatch):
    monkeypatch.chdir(cache)
    monkeypatch.setenv("HOME", str(cache))
    (cache / "link").symlink_to("behind")
    for given in ("a", b"b", Path("new/folder/c"), "~/d", "e/", "link", "x" * 255):
        for data in (b"first", b"second"):
            publish(given, data)
            assert read_published(given) == data
    assert (cache / "behind").read_bytes() == (cache / "d").read_bytes() == b"second"


def test_bad_input_is_named_and_nothing_is_lost(entry, tmp_path):
    for data in ("text", 5, None):
        with pytest.raises(TypeError, match="data must be bytes"):
            publish(entry, data)
    with pytest.raises(IsADirectoryError, match="folder"):
        publish(entry.parent, b"new")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe or socket"):
        publish(tmp_path / "pipe", b"new")
    with pytest.raises(FileNotFoundError, match="missing"):
        read_published(tmp_path / "missing")
    assert entry.read_bytes() == b"old" and (tmp_path / "pipe").is_fifo()


def test_sixteen_processes_publish_and_read(jobs, cache):
    totals = json.loads(
        jobs.start(sys.executable, stress.__file__, "publish", cache / "stress", 200).finish()
    )
    assert totals.pop("publishes") == 200 and totals.pop("reads") >= 200
    assert totals == {"torn": 0, "failed_publishes": 0, "failed_reads": 0}


@pytest.mark.parametrize("code", [errno.EACCES, errno.EBUSY], ids=errno.errorcode.get)
def test_a_refusal_that_no_mode_explains_gets_the_patience_of_a_sharing_violation(entry, monkeypatch, code):
    error = OSError(code, os.strerror(code))
    monkeypatch.setattr(retrying, "SHORT_RETRY_SEC", 0)
    monkeypatch.setattr(os, "replace", failing(os.replace, error, times=3))
    publish(entry, b"newer")
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", failing(open, error, times=3))
        assert read_published(entry) == b"newer"


@pytest.mark.parametrize(
    ("mode", "call"),
    [
        (0o555, "publish(path, b'new')"),
        (0o555, "publish(path.parent / 'a/b', b'')"),
        (0, "read_published(path)"),
    ],
)
def test_a_refusal_that_the_modes_explain_is_not_waited_out(entry, peers, mode, call):
    source = f"""
from initwatch._locks import retrying
retrying.RETRY_SEC = float("inf")
faults.obey_permissions()
path.parent.chmod({mode})
initwatch.{call}
"""
    output = peers.start(source, entry).finish(1)
    entry.parent.chmod(0o755)
    assert "PermissionError" in output and entry.read_bytes() == b"old"
