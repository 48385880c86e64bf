"""Where this host keeps each lock's twin: a lock on local storage, which works when the shared lock is broken."""

from __future__ import annotations

import errno
import functools
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress

from .evidence import may_be_local
from .paths import digest

# These are tried before TMPDIR, which schedulers set for each job: two jobs on one host must use the same folder.
_BASES = ("/tmp", "/var/tmp", "/dev/shm")


def twin_of(real_path: str, host: str) -> str:
    """The path of a lock's twin. It depends on the host's name, for clusters whose nodes share even /tmp."""
    return os.path.join(_private_folder(), f"{digest(host, os.path.normcase(real_path))}.lock")


if sys.platform == "win32":

    def _private_folder() -> str:
        # The user's own profile is private already.
        return os.path.join(os.environ.get("LOCALAPPDATA") or tempfile.gettempdir(), "initwatch-locks")

else:

    def _private_folder() -> str:
        user = os.geteuid()
        for base in _bases():
            folder = os.path.join(base, f"initwatch-locks-{user}")
            with suppress(OSError):
                if _make_private(folder, user):
                    return folder
        raise OSError(errno.EACCES, f"no private folder can be made in {', '.join(_BASES)} or TMPDIR")

    def _bases() -> Iterator[str]:
        yield from filter(_may_be_local, _BASES)
        yield tempfile.gettempdir()

    @functools.cache
    def _may_be_local(base: str) -> bool:
        return may_be_local(os.path.realpath(base))

    def _make_private(folder: str, user: int) -> bool:
        """Makes the folder, or checks that it is ours. Done at each use: after /tmp is cleaned, anyone may take
        the name.
        """
        try:
            found = os.lstat(folder)
        except FileNotFoundError:
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            found = os.lstat(folder)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != user:
            return False
        if stat.S_IMODE(found.st_mode) != 0o700:
            os.chmod(folder, 0o700)
        return True
