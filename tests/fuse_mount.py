"""A real mount whose locks can fail and whose server can hang, as NFS does.

The daemon keeps its files in memory and speaks the kernel's protocol (linux/fuse.h, 7.26) on /dev/fuse.
It is this file, run as a script, and needs the standard library only.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import pickle
import random
import select
import signal
import stat
import struct
import subprocess
import sys
import time
from pathlib import Path

_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1
_POSIX_LOCKS, _BIG_WRITES, _FLOCK_LOCKS = 1 << 1, 1 << 5, 1 << 10
_SET_MODE, _SET_SIZE = 1 << 0, 1 << 3
_MAX_WRITE = 128 * 1024
_REQUEST = struct.Struct("<IIQQIIII")
_OPCODES = {
    1: "lookup", 3: "getattr", 4: "setattr", 9: "mkdir", 10: "unlink", 11: "unlink", 12: "rename", 13: "link",
    14: "open", 15: "read", 16: "write", 17: "statfs", 18: "agree", 20: "agree", 26: "init", 27: "open",
    28: "readdir", 29: "agree", 30: "agree", 31: "lock", 32: "lock", 33: "lock", 35: "create", 38: "agree",
}  # fmt: skip
_UNANSWERED = {2, 36, 42}  # FORGET, INTERRUPT, BATCH_FORGET


class Mount:
    def __init__(self, path, daemon):
        self.path = path
        self._daemon = daemon

    def stop(self):
        """From the return on, every call that reaches the mount hangs."""
        self._daemon.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._daemon.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self):
        self._daemon.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def fuse_mount(folder, *, files=None, lock_errno=None, also_on=None, cache_sec=0):
    """Mounts on `folder`, which is made if missing. With `lock_errno`, flock and fcntl locks fail with it.

    `also_on` gives more folders, each with its `lock_errno`, that show the same files as other hosts would: each
    has its own locks, and its own cache of names and attributes, which lasts `cache_sec`.
    """
    import pytest

    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("mounting FUSE needs root on Linux")
    if not os.path.exists("/dev/fuse"):
        pytest.skip("there is no /dev/fuse")
    errnos = {Path(each).resolve(): code for each, code in {folder: lock_errno, **(also_on or {})}.items()}
    for path in errnos:
        path.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-I", "-S", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/") as daemon:
        try:
            pickle.dump((files or {}, errnos, cache_sec), daemon.stdin)
            daemon.stdin.flush()
            answer = daemon.stdout.readline().decode().strip()
            assert answer, "the FUSE daemon ended before it mounted"
            if answer != "mounted":
                pytest.skip(f"FUSE cannot be mounted here: {answer}")
            yield Mount(Path(folder).resolve(), daemon)
        finally:
            # The daemon's end, stopped or not, fails every call that still waits on the mount.
            daemon.send_signal(signal.SIGCONT)
            daemon.kill()
            daemon.wait()
            for path in errnos:
                _unmount(path)


def _unmount(path):
    ctypes.CDLL(None).umount2(os.fsencode(path), _MNT_DETACH)


def _fail(code):
    raise OSError(code, os.strerror(code))


def _names(body):
    return body.split(b"\0")


class _Node:
    _numbers = itertools.count(1)

    def __init__(self, mode, data=b""):
        self.number = next(self._numbers)
        self.mode = mode
        self.data = bytearray(data)
        self.children = {}
        self.links = 1
        self.changed = int(time.time())

    def attributes(self):
        size, times = len(self.data), [self.changed] * 3
        return struct.pack(
            "<6Q10I",
            self.number,
            size,
            -(-size // 512),
            *times,
            0,
            0,
            0,
            self.mode,
            self.links,
            0,
            0,
            0,
            4096,
            0,
        )

    def entry(self, cache_sec):
        # By default valid for no time at all, so that a stopped daemon hangs even a repeated stat.
        return struct.pack("<4Q2I", self.number, 0, cache_sec, cache_sec, 0, 0) + self.attributes()


class _FileSystem:
    """One method an operation: each takes the node and the request's body, and returns the reply's body."""

    def __init__(self, files, cache_sec):
        root = _Node(stat.S_IFDIR | 0o777)
        self.nodes = {root.number: root}
        self.cache_sec = cache_sec
        self.lock_errno = None  # Of the mount whose request is being answered.
        for name, data in files.items():
            *folders, leaf = os.fsencode(name).split(b"/")
            parent = root
            for folder in folders:
                parent = parent.children.get(folder) or self._add(parent, folder, stat.S_IFDIR | 0o755)
            self._add(parent, leaf, stat.S_IFREG | 0o644, data)

    def _add(self, parent, name, mode, data=b""):
        if name in parent.children:
            _fail(errno.EEXIST)
        node = parent.children[name] = _Node(mode, data)
        self.nodes[node.number] = node
        return node

    def _child(self, parent, name):
        return parent.children.get(name) or _fail(errno.ENOENT)

    def init(self, _node, body):
        # Unless the daemon claims locks, the kernel keeps them itself, and they work.
        flags = _BIG_WRITES | (_POSIX_LOCKS | _FLOCK_LOCKS if self.lock_errno else 0)
        (readahead,) = struct.unpack_from("<I", body, 8)
        return struct.pack("<4I2H2I36x", 7, 26, readahead, flags, 16, 12, _MAX_WRITE, 1)

    def agree(self, _node, _body):
        return b""

    def lock(self, _node, _body):
        _fail(self.lock_errno)

    def lookup(self, node, body):
        return self._child(node, _names(body)[0]).entry(self.cache_sec)

    def getattr(self, node, _body):
        return struct.pack("<Q8x", self.cache_sec) + node.attributes()

    def setattr(self, node, body):
        valid, size, mode = struct.unpack_from("<I12xQ44xI", body)
        if valid & _SET_SIZE:
            node.data = node.data[:size].ljust(size, b"\0")
        if valid & _SET_MODE:
            node.mode = stat.S_IFMT(node.mode) | stat.S_IMODE(mode)
        return self.getattr(node, body)

    def statfs(self, _node, _body):
        return struct.pack("<5Q3I28x", *[1 << 20] * 5, 4096, 255, 4096)

    def mkdir(self, node, body):
        (mode,) = struct.unpack_from("<I", body)
        return self._add(node, _names(body[8:])[0], stat.S_IFDIR | mode).entry(self.cache_sec)

    def create(self, node, body):
        (flags, mode), name = struct.unpack_from("<2I", body), _names(body[16:])[0]
        # Another mount may have made it since this one looked.
        existing = None if flags & os.O_EXCL else node.children.get(name)
        return (existing or self._add(node, name, mode)).entry(self.cache_sec) + self.open(node, body)

    def link(self, node, body):
        target, name = self.nodes[struct.unpack_from("<Q", body)[0]], _names(body[8:])[0]
        if name in node.children:
            _fail(errno.EEXIST)
        node.children[name] = target
        target.links += 1
        return target.entry(self.cache_sec)

    def unlink(self, node, body):
        name = _names(body)[0]
        if self._child(node, name).children:
            _fail(errno.ENOTEMPTY)
        node.children.pop(name).links -= 1
        return b""

    def rename(self, node, body):
        folder, (old, new, *_) = self.nodes[struct.unpack_from("<Q", body)[0]], _names(body[8:])
        self._child(node, old)
        if new in folder.children:
            self.unlink(folder, new)
        folder.children[new] = node.children.pop(old)
        return b""

    def open(self, _node, _body):
        return bytes(16)

    def read(self, node, body):
        offset, size = struct.unpack_from("<QI", body, 8)
        return bytes(node.data[offset : offset + size])

    def write(self, node, body):
        offset, size = struct.unpack_from("<QI", body, 8)
        node.data = node.data.ljust(offset, b"\0")
        node.data[offset : offset + size] = body[40 : 40 + size]
        node.changed = int(time.time())
        return struct.pack("<I4x", size)

    def readdir(self, node, body):
        # The offset is a node's number, so that removing entries during a listing skips none.
        offset, size = struct.unpack_from("<QI", body, 8)
        listing = b""
        for name, child in sorted(node.children.items(), key=lambda item: item[1].number):
            if child.number > offset:
                entry = struct.pack("<2Q2I", child.number, child.number, len(name), child.mode >> 12) + name
                entry += bytes(-len(entry) % 8)
                if len(listing) + len(entry) > size:
                    break
                listing += entry
        return listing


def _serve(devices, file_system):
    # The test holds our stdin: at its end of file the test is gone, however it ended.
    while sys.stdin not in (ready := select.select([*devices, sys.stdin], [], [])[0]):
        device = random.choice(ready)
        file_system.lock_errno = devices[device]
        try:
            request = os.read(device, _MAX_WRITE + 4096)
        except (BlockingIOError, FileNotFoundError):  # The caller gave up first.
            continue
        _, opcode, unique, number, *_ = _REQUEST.unpack_from(request)
        if opcode in _UNANSWERED:
            continue
        try:
            operation = getattr(file_system, _OPCODES.get(opcode) or _fail(errno.ENOSYS))
            node = file_system.nodes.get(number)
            if node and stat.S_ISDIR(node.mode) and not node.links:  # Removed through another mount.
                _fail(errno.ESTALE)
            code, reply = 0, operation(node, request[_REQUEST.size :])
        except OSError as error:
            code, reply = -error.errno, b""
        with contextlib.suppress(FileNotFoundError):
            os.write(device, struct.pack("<IiQ", 16 + len(reply), code, unique) + reply)


def _daemon():
    files, errnos, cache_sec = pickle.load(sys.stdin.buffer)
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # A killed test must not leave a hung mount behind.
    devices = {}
    try:
        for path, lock_errno in errnos.items():
            devices[device := os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)] = lock_errno
            options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
            if libc.mount(b"initwatch-test", os.fsencode(path), b"fuse", 0, options):
                _fail(ctypes.get_errno())
    except OSError as error:
        print(error, flush=True)
        return
    print("mounted", flush=True)
    try:
        _serve(devices, _FileSystem(files, cache_sec))
    finally:
        for device, path in zip(devices, errnos, strict=True):
            os.close(device)
            _unmount(path)


if __name__ == "__main__":
    _daemon()
