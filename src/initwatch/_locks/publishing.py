"""publish() and read_published(): a file's bytes change in one step."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress

from . import paths, right_of_way
from .retrying import in_use, retried


def publish(path: paths.AnyPath, data: bytes | bytearray | memoryview) -> None:
    """Replaces the content of `path` with `data`. Readers see the old bytes or the new, never a mix.

    Sharing violations and ESTALE are retried for up to 10 s. A file that is in use and already holds
    `data` counts as published. After any error the old content is still there.
    """
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"data must be bytes, not {type(data).__name__}; encode text first") from None
    shown = paths.absolute(path)
    content = data if isinstance(data, bytes) else view.tobytes()
    draft = _Draft(shown, content)
    try:
        retried(draft.put_in_place, shown, writing=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise paths.explained(error, shown, "nothing was published") from error
        raise
    finally:
        draft.discard()


def read_published(path: paths.AnyPath) -> bytes:
    """The bytes of `path`, as one publish() left them. Retries what publish() retries."""
    shown = paths.without_slash(paths.absolute(path))
    right_of_way.wait_for_publisher(shown)
    return retried(lambda: _read(shown), shown)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except PermissionError:
        if os.path.isdir(path):  # Windows calls that "permission denied", which would be retried.
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path) from None
        raise


def flush_to_disk(descriptor: int) -> None:
    """fsync, where supported. Without it a crash can leave an empty file under the final name, and NFS can hide
    a full disk.
    """
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP):
            raise


class _Draft:
    """The new content in a temporary file, which is kept between attempts to rename it."""

    def __init__(self, shown: str, content: bytes) -> None:
        self._shown = shown
        self._content = content
        self._target = shown
        self._file: str | None = None
        self._release_readers: Callable[[], object] | None = None
        self._compared: tuple[int, int] | None = None

    def put_in_place(self) -> None:
        if self._file is None:
            self._target = paths.real(self._shown)
        target = self._target
        try:
            os.replace(self._file or self._write(target), target)
        except BaseException as error:
            if not (isinstance(error, OSError) and in_use(error)):
                # After ESTALE the draft may be gone, or already renamed, so the next try starts afresh.
                self.discard()
                raise
            self._release_readers = self._release_readers or right_of_way.hold_back_readers(self._shown)
            if not self._has_same_content(target):
                raise
        else:
            self._file = None

    def _write(self, target: str) -> str:
        old = _file_to_replace(target)
        name = paths.beside(target, ".", f".{os.urandom(8).hex()}.tmp")
        if old is None:
            os.makedirs(os.path.dirname(target), exist_ok=True)
        # The old file may be private, so keep the new one private until it has the old one's mode.
        mode = 0o666 if old is None else 0o600
        self._file = name
        try:
            with open(name, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
                file.write(self._content)
                file.flush()
                if old is not None:
                    _inherit_access(file.fileno(), old)
                flush_to_disk(file.fileno())
        except BaseException:
            self.discard()  # The next attempt must not rename half a file.
            raise
        return name

    def _has_same_content(self, target: str) -> bool:
        # On Windows, reading the file blocks other publishers, so each version of it is read at most once.
        try:
            found = os.stat(target)
            version = found.st_ino, found.st_mtime_ns
            if found.st_size != len(self._content) or version == self._compared:
                return False
            same = _read(target) == self._content
        except OSError:
            return False
        self._compared = version
        return same

    def discard(self) -> None:
        if self._release_readers is not None:
            self._release_readers()
            self._release_readers = None
        if self._file is not None:
            with suppress(OSError):
                os.unlink(self._file)
            self._file = None


def _file_to_replace(target: str) -> os.stat_result | None:
    try:
        old = os.stat(target)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(old.st_mode):
        raise IsADirectoryError(errno.EISDIR, "publish() replaces a file, and this is a folder", target)
    if not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "publish() replaces a file, and this is a device, pipe or socket", target)
    return old


def _inherit_access(descriptor: int, old: os.stat_result) -> None:
    if sys.platform != "win32":
        # Only root may give a file away, and some file systems have neither owners nor modes.
        for owner in (old.st_uid, -1):
            with suppress(OSError):
                os.fchown(descriptor, owner, old.st_gid)
                break
        with suppress(OSError):
            os.fchmod(descriptor, old.st_mode & 0o777)
