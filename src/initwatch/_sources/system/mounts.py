"""Which file system a path lies on."""

from __future__ import annotations

import os
import re

from . import procfs

# File systems that only one host can see. Any other is treated as possibly shared.
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "ramfs", "rootfs",
          "overlay", "aufs", "squashfs", "erofs", "vfat", "exfat", "ntfs3", "devtmpfs"}  # fmt: skip


def table() -> list[tuple[str, str]]:
    """Mount points and their types, in the order in which they were mounted."""
    mounts = []
    for line in procfs.read("/proc/self/mountinfo", 1 << 22).splitlines():
        head, _, tail = line.partition(b" - ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), head.split()[4])
        mounts.append((os.fsdecode(point).rstrip("/") + "/", os.fsdecode(tail.split()[0])))
    return mounts


def lookup(mounts: list[tuple[str, str]], path: str) -> str:
    """The type of the deepest, latest mount over `path`. It compares text only, so it cannot hang."""
    covering = {point: kind for point, kind in mounts if f"{path}/".startswith(point)}
    return covering[max(covering, key=len)] if covering else ""


def filesystem_of(path: str) -> str:
    """Such as "ext4" or "nfs4"; "" if unknown. Can hang: it follows symbolic links."""
    try:
        return lookup(table(), os.path.realpath(path))
    except OSError:
        return ""


def is_local(filesystem: str) -> bool:
    return filesystem in _LOCAL
