"""On Debian's kernel under qemu, with Yama set as on stock Ubuntu. The guest sees this machine's files, read-only."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harm.test_confinement import NOBODY
from tests.jobs import ROOT

pytestmark = [pytest.mark.yama, pytest.mark.timeout(1800)]
KERNEL = Path(os.environ.get("YAMA_KERNEL", Path(sys.prefix) / "kernel"))  # An unpacked linux-image package.
MODULES = ("virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci", "netfs",
           "fscache", "9pnet", "9pnet_virtio", "9p")  # fmt: skip
INIT = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module.ko; done
/busybox mkdir /host
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
/busybox mount -t proc none /host/proc
/busybox mount -t sysfs none /host/sys
/busybox mount -t devtmpfs none /host/dev
/busybox mkdir /host/dev/shm
/busybox mount -t tmpfs none /host/dev/shm
/busybox ip link set lo up
/busybox hostname localhost
echo 1 > /host/proc/sys/kernel/yama/ptrace_scope
export PATH=/usr/bin:/bin HOME=/dev/shm TMPDIR=/dev/shm PYTHONPATH={path}
/busybox chroot /host {command}
/busybox poweroff -f
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    tools = [shutil.which(name) for name in ("qemu-system-x86_64", "busybox", "cpio", "mpiexec.openmpi")]
    image = next(KERNEL.glob("boot/vmlinuz-*"), None)
    if not all(tools) or image is None:
        pytest.skip("this needs qemu-system-x86, busybox-static, cpio, openmpi-bin and `make test-yama`")
    root = tmp_path_factory.mktemp("initramfs")
    shutil.copy(tools[1], root / "busybox")
    for module in MODULES:
        for path in KERNEL.rglob(f"{module}.ko"):  # Some kernels have it built in.
            shutil.copy(path, root)
    command = shlex.join(
        [shutil.which("setpriv"), *NOBODY[1:], sys.executable, str(ROOT / "tests/yama/guest.py")]
    )
    path = shlex.quote(os.environ.get("PYTHONPATH", ""))
    (root / "init").write_text(INIT.format(modules=" ".join(MODULES), path=path, command=command))
    (root / "init").chmod(0o755)
    archive = tmp_path_factory.mktemp("boot") / "initramfs"
    with archive.open("wb") as file:
        names = "\n".join(os.listdir(root)).encode()
        subprocess.run(
            ["cpio", "--quiet", "-o", "-H", "newc"], input=names, stdout=file, cwd=root, check=True
        )
    share = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
    machine = [
        tools[0],
        "-m",
        "2G",
        "-smp",
        "2",
        "-nographic",
        "-no-reboot",
        "-nic",
        "none",
        "-virtfs",
        share,
    ]
    boot = ["-kernel", image, "-initrd", archive, "-append", "console=ttyS0 quiet panic=-1"]
    output = subprocess.run(
        [*machine, *boot],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=1500,
    ).stdout
    found = {
        name: value for line in re.findall("RESULT (.*)", output) for name, value in json.loads(line).items()
    }
    assert found.get("machine") == {"scope": "1", "root": False} and "open mpi" in found, output
    return found


@pytest.mark.parametrize(
    ("case", "may_read"),
    [
        ("nothing granted", {"witness"}),
        ("nothing granted, arming again", {"witness"}),
        ("any, before", {"witness", "handler", "sibling"}),
        ("any, before arming again", {"witness", "handler", "sibling"}),
        # One grant cannot cover both the job's tracer and a detached witness, so the job keeps it.
        ("its parent, before", {"handler", "sibling"}),
        ("its crash handler, before", {"handler"}),
        # Here "sibling" is outside the job.
        ("run: nothing granted", {"witness", "handler"}),
        ("run: its parent, before", {"witness", "handler"}),
        ("run: its crash handler, before", {"witness", "handler"}),
    ],
)
def test_the_witness_reads_a_frozen_rank_where_the_job_loses_no_grant_by_that(results, case, may_read):
    assert results[case] == {who: who in may_read for who in ("witness", "handler", "sibling")}


def test_open_mpi_still_copies_large_messages_between_armed_ranks(results):
    assert results["open mpi"] == [0, ["received True", "received True"]]
