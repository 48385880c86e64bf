import errno
import fcntl
import os
import re
import stat
from pathlib import Path

import filelock
import pytest

from initwatch import file_lock
from initwatch._locks import local, locking
from tests.locks.faults import failing_flock


@pytest.fixture
def bases(tmp_path, monkeypatch):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    monkeypatch.setattr(local, "_bases", lambda: map(str, folders))
    return folders


@pytest.fixture
def break_locks(cache, monkeypatch):
    def apply(code=errno.ENOLCK, folder=cache, **options):
        monkeypatch.setattr(fcntl, "flock", failing_flock(folder, code, **options))

    return apply


@pytest.mark.parametrize("name", ["ENOLCK", "ESTALE", "EOPNOTSUPP", "EROFS"])
def test_the_local_fallback_takes_a_private_lock_and_warns_once(cache, break_locks, caplog, name):
    break_locks(getattr(errno, name))
    (cache.parent / "link").symlink_to(cache)
    for _ in range(2):
        with file_lock(cache / "a.lock", fallback="local"):
            with pytest.raises(TimeoutError, match=f"pid {os.getpid()} on .*, since 2"):
                with file_lock(cache.parent / "link" / "a.lock", timeout=0, fallback="local"):
                    pass
    (message,) = caplog.messages
    assert str(cache / "a.lock") in message and os.strerror(getattr(errno, name)) in message
    folder = Path(re.search(r"local lock (\S+) instead, which excludes only this host", message)[1]).parent
    assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_uid) == (0o700, os.geteuid())


def test_raise_and_unlocked_do_as_they_say(cache, break_locks, caplog):
    break_locks()
    with pytest.raises(OSError, match=r"a\.lock") as caught, file_lock(cache / "a.lock", fallback="raise"):
        pytest.fail("the body ran")
    assert caught.value.errno == errno.ENOLCK and not caplog.messages
    with file_lock(cache / "a.lock", fallback="unlocked"), file_lock(cache / "a.lock", fallback="unlocked"):
        (message,) = caplog.messages
    assert "unlocked" in message


@pytest.mark.parametrize(("first", "second"), [("ENOLCK", None), (None, "ESTALE"), ("ENOLCK", "ENOLCK")])
def test_one_host_stays_exclusive_whomever_the_error_strikes(cache, peers, tmp_path, first, second):
    """The healthy one of the two asks for no fallback."""
    holder = peers.holder(cache / "a.lock", broken=first, RANK=1, **{"FALLBACK": "local"} if first else {})
    waiter = peers.contender(
        cache / "a.lock", broken=second, TMPDIR=tmp_path, **{"FALLBACK": "local"} if second else {}
    )
    waiter.expect(f"has waited .* held by pid {holder.pid} on .*, rank 1, since")
    assert "holding" not in waiter.output
    holder.tell()
    waiter.expect("^holding")


def test_a_forbidden_folder_falls_back(cache, peers):
    cache.chmod(0o555)
    job = peers.start(
        """
faults.obey_permissions()
with initwatch.file_lock(path):
    print("ran")
""",
        cache / "missing" / "a.lock",
    )
    assert re.search(r"EACCES.*only this host\nran\n", job.finish())


def test_a_lock_file_that_we_may_not_write_is_still_respected_while_it_is_held(cache, peers):
    with file_lock(cache / "a.lock"):
        (cache / "a.lock").chmod(0o444)
        job = peers.start(
            "faults.obey_permissions()\nwith initwatch.file_lock(path):\n    print('ran')",
            cache / "a.lock",
        )
        job.expect(f"held by pid {os.getpid()} on")
        assert "cannot lock" not in job.output
    assert job.finish().endswith("ran\n")


@pytest.mark.skipif(
    not hasattr(filelock, "lock_descriptor"), reason="this filelock may have no soft fallback"
)
@pytest.mark.parametrize(("first", "second"), [({"PLAIN": 1}, {}), ({}, {"PLAIN": 1})])
def test_without_flock_it_and_a_plain_filelocks_soft_lock_exclude_each_other(cache, peers, first, second):
    holder = peers.holder(cache / "a.lock", broken="ENOSYS", **first)
    tried = """
try:
    with (filelock.FileLock if "PLAIN" in os.environ else initwatch.file_lock)(path, timeout=0):
        print("beside the holder")
except TimeoutError:
    print("refused")
"""
    assert peers.start(tried, cache / "a.lock", broken="ENOSYS", **second).finish().endswith("refused\n")
    holder.tell()
    peers.holder(cache / "a.lock", broken="ENOSYS", **second)


def test_a_passing_error_does_not_put_us_beside_a_holder_that_we_have_seen(cache, break_locks, monkeypatch):
    tries = []
    monkeypatch.setattr(locking, "kernel_holders", lambda _: [])  # As if the holder were on another host.

    def after_the_first_tries(operation):
        tries.append(operation)
        return len(tries) > 3

    with filelock.FileLock(cache / "a.lock"), monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", failing_flock(cache, errno.ESTALE, when=after_the_first_tries))
        patch.setattr(locking, "GRACE", 1000)
        with pytest.raises(TimeoutError), file_lock(cache / "a.lock", timeout=0.5):
            pytest.fail("the body ran beside the holder")
        tries.clear()
        patch.setattr(locking, "GRACE", 0.05)
        with file_lock(cache / "a.lock", timeout=30):
            assert len(tries) > 4


def test_an_error_that_is_not_about_locking_is_raised(cache, break_locks):
    break_locks(errno.EIO)
    with pytest.raises(OSError) as caught, file_lock(cache / "a.lock"):
        pytest.fail("the body ran")
    assert caught.value.errno == errno.EIO


def test_an_error_on_release_only_warns_and_the_lock_is_free(cache, break_locks, caplog):
    break_locks(errno.ESTALE, when=lambda operation: operation == fcntl.LOCK_UN)
    descriptors = len(os.listdir("/proc/self/fd"))
    with file_lock(cache / "a.lock"):
        pass
    with pytest.raises(KeyError), file_lock(cache / "a.lock", timeout=0):
        raise KeyError
    assert ["could not release" in message for message in caplog.messages] == [True, True]
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_planted_local_folder_is_passed_over_and_a_loose_one_closed(cache, break_locks, bases):
    break_locks()
    planted, loose = (base / f"initwatch-locks-{os.geteuid()}" for base in bases)
    planted.symlink_to(cache)
    loose.mkdir(0o755)
    with file_lock(cache / "a.lock", fallback="local"):
        assert list(loose.glob("*.lock"))
    assert stat.S_IMODE(loose.stat().st_mode) == 0o700


def test_no_local_storage_matters_only_to_the_local_fallback(cache, break_locks, bases):
    for base in bases:
        base.rmdir()
    with file_lock(cache / "a.lock"), pytest.raises(filelock.Timeout):
        filelock.FileLock(cache / "a.lock").acquire(timeout=0)
    break_locks()
    with file_lock(cache / "a.lock"), pytest.raises(TimeoutError), file_lock(cache / "a.lock", timeout=0):
        pytest.fail("the body ran beside the holder")
    with pytest.raises(OSError, match="a local lock failed too") as caught:
        with file_lock(cache / "a.lock", fallback="local"):
            pytest.fail("the body ran")
    assert caught.value.errno == errno.ENOLCK


def test_a_struck_process_waits_for_a_plain_filelock_on_its_host(cache, peers, break_locks, monkeypatch):
    holder = peers.holder(cache / "a.lock", PLAIN=1)
    break_locks()
    monkeypatch.setattr(locking, "GRACE", 1000)
    with pytest.raises(TimeoutError, match=f"it is held by pid {holder.pid} on"):
        with file_lock(cache / "a.lock", timeout=0.1):
            pytest.fail("the body ran beside the holder")
    # It goes on as soon as the holder has gone, with no grace for an error that was there from the start.
    hold = locking.Acquisition(str(cache / "a.lock"), timeout=30)
    assert hold.acquire(unless=holder.popen.kill)
    hold.release()


def test_a_stale_lock_file_behind_a_link_falls_back(cache, break_locks, monkeypatch, caplog):
    link, real_stat = cache / "link", os.stat

    def stale(path, **options):
        if path == str(link):
            raise OSError(errno.ESTALE, "Stale")
        return real_stat(path, **options)

    link.symlink_to("a.lock")
    break_locks(errno.ESTALE)
    monkeypatch.setattr(os, "stat", stale)
    with file_lock(link):
        assert "Using a claim" in caplog.text
