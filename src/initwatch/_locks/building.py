"""build_once(): one process builds in a scratch folder, and the result gets its final name in one step.

A killed builder leaves its scratch folder behind, and the next builder may remove that only if the first has
really ended. Pids and ages cannot show that across hosts. So a scratch folder's name holds a mark for each lock
that its builder held: a digest of the host or kernel, and of the lock file's inode. Whoever now holds one of
the same locks knows that the builder is gone.

A mark made on another host counts only if we have waited for that host's lock. Some mounts keep locks
separately on each host, and there both builders may be running.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from . import paths
from .evidence import boot_id, kernel_holders
from .locking import Acquisition
from .publishing import flush_to_disk
from .retrying import retried

_Path = TypeVar("_Path", bound=paths.AnyPath)


def build_once(path: _Path, build: Callable[[Path], object]) -> _Path:
    """Returns `path` once it exists. If it does not, one caller runs `build(temp_path)` and the rest wait.

    `build` makes a file or a folder at `temp_path`, which has the same last name as `path`. If it raises
    or is killed, nothing appears at `path`, and a waiter takes over.
    """
    if not callable(build):
        raise TypeError(f"build must be a function that takes the path to write, not {type(build).__name__}")
    try:
        text: str | bytes = os.fspath(path)  # type: ignore[arg-type]
        if text[:1] not in ("~", b"~"):
            os.stat(text)
            return path
    except (OSError, TypeError, ValueError):
        pass  # Not built yet, or a bad path, for which the code below raises a clearer error.
    shown = paths.absolute(path)
    target = paths.real(shown)
    if not _is_finished(target):
        acquisition = Acquisition(paths.beside(target, "", ".build.lock"))
        if acquisition.acquire(unless=lambda: os.path.exists(target)):
            try:
                _build_under(acquisition, target, build)
            finally:
                acquisition.release()
    return _usable(path, target)


def _usable(path: _Path, target: str) -> _Path:
    """`path` as given, but with `~` expanded and no slash after a file's name, so that open() takes it."""
    given = os.fsdecode(path)
    text = os.path.expanduser(given)
    if text != paths.without_slash(text) and not os.path.isdir(target):
        text = paths.without_slash(text)
    if text == given:
        return path
    if isinstance(path, bytes):
        return cast("_Path", os.fsencode(text))
    return cast("_Path", text if isinstance(path, str) else Path(text))


def _is_finished(target: str) -> bool:
    try:
        retried(lambda: os.stat(target), target)
    except FileNotFoundError:
        return False
    return True


def _build_under(acquisition: Acquisition, target: str, build: Callable[[Path], object]) -> None:
    prefix = paths.beside(target, ".", ".building-")
    own_marks, wait = _marks_of(acquisition), acquisition.wait
    inodes = {lock.inode for lock in acquisition.taken if lock.inode and lock.path == wait.real_path}
    awaited_marks = [_mark(host, inode) for host, inode in wait.past_holders if inode in inodes]
    undeleted = _remove_leftovers(prefix, {*own_marks, *awaited_marks})
    if _is_finished(target):
        return
    scratch = prefix + "-".join([*own_marks, os.urandom(6).hex()])
    try:
        os.makedirs(scratch)
    except OSError as error:
        raise paths.explained(error, target, "it is not built yet, and cannot be built here") from error
    pid = os.getpid()
    try:
        result, canary = Path(scratch, os.path.basename(target)), Path(scratch, f".{os.urandom(6).hex()}")
        canary.touch()
        build(result)
        # Someone removed the scratch folder. If build() made it again, the result is incomplete.
        if not canary.exists():
            raise FileNotFoundError(errno.ENOENT, "the scratch folder was emptied during the build", scratch)
        if not result.exists():
            raise FileNotFoundError(
                errno.ENOENT, f"build() returned without making a file or folder at {result}, for", target
            )
        result = _movable(result)
        _flush_tree(result)
        retried(lambda: _move_into_place(result, target), target, writing=True)
    finally:
        if os.getpid() == pid:  # A child that build() forked may unwind through here too.
            for folder in (scratch, *undeleted):
                _remove(folder)


def _marks_of(acquisition: Acquisition) -> list[str]:
    """The marks for the locks that are held, as the module's docstring describes them."""
    marks = []
    for lock in acquisition.taken:
        if not lock.inode:
            continue
        shared = lock.path == acquisition.wait.real_path
        if shared:
            marks.append(_mark(acquisition.host, lock.inode))
        # A lock in this kernel excludes all its containers, whatever their host names, so mark it by the boot id.
        if not shared or os.getpid() in kernel_holders(lock.path):
            marks.append(_mark(boot_id() or acquisition.host, lock.device, lock.inode))
    return marks


def _mark(*where: object) -> str:
    return paths.digest(*where, size=6)


def _movable(result: Path) -> Path:
    """If the result is a symbolic link, as from libk.so to libk.so.1, keeps it from dangling once moved."""
    if result.is_symlink():
        real = result.resolve()
        if result.parent in real.parents:
            return real
        if not result.readlink().is_absolute():
            result.unlink()
            result.symlink_to(real)
    return result


def _remove_leftovers(prefix: str, ended_marks: set[str]) -> list[str]:
    """Removes the scratch folders of builds that have ended. Returns those that could not be removed."""
    parent, start = os.path.split(prefix)
    try:
        names = os.listdir(parent)
    except OSError:
        return []
    leftovers = [
        os.path.join(parent, name)
        for name in names
        if name.startswith(start) and not ended_marks.isdisjoint(name[len(start) :].split("-"))
    ]
    # A killed builder's compiler can outlive it and go on writing there for a while.
    return [folder for folder in leftovers if not _remove(folder)]


def _remove(folder: str) -> bool:
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.isdir(folder) and not os.path.islink(folder):
        # The build may have made read-only entries. On POSIX only a folder's mode prevents removal, and on
        # Windows a file's does too.
        for parent, folders, files in os.walk(folder):
            for name in folders + files if sys.platform == "win32" else folders:
                with suppress(OSError):
                    if not os.path.islink(entry := os.path.join(parent, name)):
                        os.chmod(entry, stat.S_IRWXU)
        shutil.rmtree(folder, ignore_errors=True)
    return not os.path.lexists(folder)


def _flush_tree(result: Path) -> None:
    inside = (os.path.join(parent, name) for parent, _, files in os.walk(result) for name in files)
    for file in inside if result.is_dir() else [str(result)]:
        try:
            if not stat.S_ISREG(os.lstat(file).st_mode):
                continue
            descriptor = os.open(file, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        except OSError:
            continue  # An unreadable file is no reason to lose the build.
        try:
            flush_to_disk(descriptor)
        finally:
            os.close(descriptor)


def _move_into_place(result: Path, target: str) -> None:
    """Never replaces an existing result: under the local fallback, another host may have finished first."""
    try:
        mode = result.lstat().st_mode
        if stat.S_ISREG(mode) and sys.platform != "win32":
            # A link, unlike a POSIX rename, never replaces. Not every file system has them.
            with suppress(OSError):
                return os.link(result, target)
        if not os.path.exists(target):
            _rename(result, target, mode)
    except OSError:
        if not os.path.exists(target):
            raise


def _rename(result: Path, target: str, mode: int) -> None:
    # Moving a folder rewrites its "..", which needs write permission.
    is_read_only = stat.S_ISDIR(mode) and not mode & stat.S_IWUSR
    if is_read_only:
        result.chmod(mode | stat.S_IWUSR)
    os.rename(result, target)
    if is_read_only:
        os.chmod(target, mode)
