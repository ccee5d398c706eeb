"""Both kinds of disk, written as a VMM writes them: through the raw file."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from zeish_kernel.store.chain import Chain
from zeish_kernel.store.qcow2 import CLUSTER, Qcow2Writer
from zeish_kernel.vmm.disks import fuse_disk
from zeish_kernel.vmm.disks.disk import FILE
from zeish_kernel.vmm.disks.fuse_disk import FuseDisk, release
from zeish_kernel.vmm.disks.raw_disk import RawDisk
from zeish_kernel.vmm.firecracker.driver import Firecracker
from zeish_kernel.vmm.launch import Launcher

pytestmark = pytest.mark.only_on("firecracker")  # no VMM runs here

SIZE = 16 << 30
FAR = SIZE // CLUSTER - 1
BASE = {0: b"a", 1: b"b", FAR: b"c"}
LAYERS = ["shared/base"]


def make_folder(parent: Path) -> Path:
    # Longer than a socket's address, with characters that the mount table and QEMU's options escape.
    folder = parent / ("a machine, " + "long " * 24 + "name")
    (folder / "shared").mkdir(parents=True)
    with Qcow2Writer(folder / LAYERS[0], SIZE) as layer:
        for number, byte in BASE.items():
            layer.add(number, byte * CLUSTER)
        layer.finish()
    return folder


@pytest.fixture
def reflinking():
    if not os.path.ismount("/reflink"):
        pytest.skip("only the nested host has a filesystem with reflink, and only with xfsprogs installed")
    with tempfile.TemporaryDirectory(dir="/reflink") as folder:
        yield Path(folder)


@pytest.fixture(params=["fuse", "raw", "reflink"])
async def disk(request, tmp_path):
    folder = make_folder(request.getfixturevalue("reflinking") if request.param == "reflink" else tmp_path)
    if request.param == "fuse":
        disk = FuseDisk(folder, LAYERS, SIZE, Launcher(folder))
    else:
        disk = RawDisk(folder, LAYERS, SIZE)
    try:
        await disk.start()
        yield disk
    finally:
        await disk.stop()


def write(disk, clusters: dict[int, bytes]) -> None:
    with (disk.folder / FILE).open("r+b", buffering=0) as file:
        for number, byte in clusters.items():
            os.pwrite(file.fileno(), byte * CLUSTER, number * CLUSTER)
        os.fsync(file.fileno())


def content(layer: Path) -> dict[int, bytes]:
    """Each cluster that a layer holds, as the distinct bytes in it."""
    subprocess.run(["qemu-img", "check", "-q", "-f", "qcow2", layer], check=True)
    with Chain("disk", [layer]) as chain:
        runs = [(run, chain.read(run)) for run in chain.runs()]
    return {
        run.block + step: bytes(set(data[step * CLUSTER : (step + 1) * CLUSTER]))
        for run, data in runs
        for step in range(run.length)
    }


async def capture(disk, name: str, meanwhile: dict[int, bytes]) -> dict[int, bytes]:
    await disk.capture(disk.folder / name)
    write(disk, meanwhile)
    await disk.finish(disk.folder / name)
    return content(disk.folder / name)


async def test_a_layer_holds_what_changed_since_the_last_published_one(disk):
    with (disk.folder / FILE).open("rb") as file:
        assert file.seek(0, os.SEEK_END) == SIZE
        assert [os.pread(file.fileno(), 1, n * CLUSTER) for n in (0, 1, 2, FAR)] == [b"a", b"b", b"\0", b"c"]

    write(disk, {1: b"\0", 7: b"x"})
    assert await capture(disk, "unpublished", meanwhile={8: b"y"}) == {1: b"\0", 7: b"x"}
    assert await capture(disk, "first", meanwhile={1: b"b"}) == {1: b"\0", 7: b"x", 8: b"y"}
    await disk.settle()
    assert await capture(disk, "second", meanwhile={}) == {1: b"b"}
    await disk.settle()
    assert await capture(disk, "third", meanwhile={}) == {}
    assert content(disk.folder / LAYERS[0]) == BASE


async def test_salvage_holds_all_that_was_written_since_the_start(disk):
    write(disk, {5: b"x"})
    await capture(disk, "first", meanwhile={})
    await disk.settle()
    write(disk, {FAR: b"y"})
    await disk.stop()

    Firecracker.salvage(disk.folder, LAYERS, SIZE, disk.folder / "salvaged")

    assert content(disk.folder / "salvaged") == {5: b"x", FAR: b"y"}
    shutil.rmtree(disk.folder)


async def test_a_raw_disk_shares_its_layers_blocks_where_there_is_reflink(reflinking):
    size = 64 << 20
    with Qcow2Writer(reflinking / "big", SIZE) as layer:
        layer.add(0, b"x" * size)
        layer.finish()
    os.sync()
    free = shutil.disk_usage(reflinking).free
    disk = RawDisk(reflinking, ["big"], SIZE)
    await disk.start()
    await disk.capture(reflinking / "layer")
    try:
        assert not (reflinking / "layer").exists(), "the comparison should wait until the guest runs"
        assert free - shutil.disk_usage(reflinking).free < size // 8
    finally:
        await disk.stop()


async def test_release_clears_the_mount_of_a_killed_server(tmp_path):
    folder = make_folder(tmp_path)
    disk = FuseDisk(folder, LAYERS, SIZE, Launcher(folder))
    try:
        await disk.start()
        await disk.server.stop()
        with pytest.raises(OSError, match=r"busy|not connected"):
            (folder / FILE).unlink()

        release(folder)

        assert fuse_disk.fuse_mounts(Path("/proc/self/mountinfo").read_bytes(), str(tmp_path.resolve())) == []
        shutil.rmtree(folder)
    finally:
        await disk.stop()
