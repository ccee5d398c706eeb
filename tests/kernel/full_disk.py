"""Run by test_faults.py, in a mount namespace of its own."""

import contextlib
import os
import shutil
import subprocess
import time

from zeish_kernel.archive import transfer
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.images import catalog
from zeish_kernel.store import memory_files
from zeish_kernel.store.store import Store

# On a tmpfs, unlike a disk, the guest's first use of a page takes room.
TOUCH_MEMORY = "import mmap\nmmap.mmap(-1, 200 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()"


def fill(path, reserve, wait=30):
    """Take every byte, once the store has done the tidying that follows a snapshot."""
    deadline = time.monotonic() + patience(wait)
    while not reserve.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
        for size in (1 << 24, 1 << 12):
            while file.write(bytes(size)) == size:
                pass


def test_a_full_disk_costs_neither_the_kernel_nor_its_snapshots(launch, home, template, tmp_path):
    (small := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=5g", "small", small], check=True)
    image = catalog.by_id(home, template.manifest.platform.image)
    with Store(home) as source, Store(Home(small / "home")) as store:
        transfer.export(source, template, "start", tmp_path / "start.zeish", image=False)
        shutil.copy(image.root, small / "image")
        catalog.adopt(store.home, small / "image", python=image.python, env=image.env, workdir="", user="")
        _, start = transfer.import_(store, tmp_path / "start.zeish", "start")
    kernel = launch(env={"ZEISH_HOME": str(small / "home")}, snapshot=start.id)
    kernel.run(TOUCH_MEMORY)
    for name in ("older", "old"):
        kernel.run(f"x = {name!r}\nopen('/root/x', 'w').write(x)\n%snapshot {name}")
    kernel.run("x = 'new'\nheld = bytes([1]) * (100 << 20)")
    fill(small / "filler", small / "home/store/reserve")

    assert "is full: free some space" in kernel.attempt("%snapshot new").error
    assert kernel.value("x") == "new" and "new" not in kernel.run("%snapshots").shown
    os.truncate(small / "filler", (small / "filler").stat().st_size - (300 << 20))
    kernel.run("%snapshot new")

    fill(small / "filler", small / "home/store/reserve")
    for name in ("older", "old", "new"):
        kernel.run(f"%restore {name}")
        assert kernel.value("x, open('/root/x').read()") == (name, "old" if name == "new" else name)
    assert kernel.value("held.count(1)") == 100 << 20

    kernel.stop()
    (small / "filler").unlink()
    kernel = launch(env={"ZEISH_HOME": str(small / "home")}, snapshot=start.id)
    with (
        Store(Home(small / "home")) as store,
        memory_files.cached_path(store, start.memory).open("r+b") as file,
    ):
        os.posix_fallocate(
            file.fileno(), 0, start.manifest.platform.hardware.memory
        )  # no page needs room now
    fill(small / "filler", small / "home/store/reserve", wait=0)
    kernel.run("import os\nwith open('/root/small', 'wb', 0) as file: file.write(b'x'); os.fsync(file)")
    kernel.run("with open('/root/big', 'wb') as file: file.write(b'x' * (12 << 20))\nos.sync()")
    (small / "filler").unlink()
    told = kernel.run("%snapshot after").stderr + kernel.run("pass").stderr
    assert "Files written since its last snapshot may be damaged" in told
