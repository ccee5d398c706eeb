"""A snapshot holds exactly the memory that the paused VMM held, on whichever driver ZEISH_VMM names."""

import os

import numpy as np
import pytest

from zeish_kernel import magics, settings
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine.space import Space
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import memory_files
from zeish_kernel.store.pages import PAGE
from zeish_kernel.store.records import Moment
from zeish_kernel.store.store import Store
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.disks.blocks import Blocks
from zeish_kernel.vmm.pages import userfault
from zeish_kernel.vmm.pages.mapping import BATCH, Mapping

# The CPU writes the first kind of page, the VMM's disk the second, and KVM the clock's.
BUSY = """
import mmap, os, threading, time
pages, direct = mmap.mmap(-1, 256 << 12), mmap.mmap(-1, 1 << 16)
open('/root/noise', 'wb').write(os.urandom(1 << 20)); os.sync()
def work(turn=0, disk=os.open('/root/noise', os.O_RDONLY | os.O_DIRECT)):
    while True:
        pages[(turn := turn + 7) % 256 << 12] = turn % 251
        os.preadv(disk, [direct], turn % 16 << 16)
        time.sleep(0.05)
threading.Thread(target=work, daemon=True).start()
"""


def own_pages(machine):
    """Every page that the VMM no longer shares with its memory file, by number."""
    mapping = Mapping(
        machine.driver.process.pid, machine.folder / driver.MEMORY, machine.platform.hardware.memory
    )
    with mapping.pagemap() as pagemap:
        entries = b"".join(os.pread(pagemap.fileno(), s.size // 512, s.address // 512) for s in mapping.spans)
    flags = np.frombuffer(entries, np.uint64) >> np.uint64(61)
    numbers, found = np.flatnonzero((flags & 6 != 0) & (flags & 1 == 0)), {}
    batches = [numbers[first : first + BATCH] for first in range(0, len(numbers), BATCH)]
    for pages, rows in mapping.read(batches):
        found.update(zip(pages.tolist(), map(bytes, rows), strict=True))
    return found


@pytest.mark.parametrize(
    "marks", [True, pytest.param(False, marks=pytest.mark.only_on("qemu-kvm", "cloud-hypervisor"))]
)
async def test_each_snapshot_holds_every_page_as_it_was(home, template, tmp_path, monkeypatch, marks):
    """Without `marks`, the host is one whose Linux won't record writes."""
    paused, capture = {}, Blocks.capture

    async def look(self, target):
        paused.update(own_pages(session.machine))
        await capture(self, target)

    async def refuse(pid):
        return None

    async def know_none(self):
        """What a free page holds isn't saved."""

    monkeypatch.setattr(Blocks, "capture", look)
    monkeypatch.setattr(Space, "find_free_pages", know_none)
    if not marks:
        monkeypatch.setattr(userfault, "take", refuse)
    with Store(home, lazy=True) as store:
        given = settings.load(tmp_path, arguments={"memory": "2G", "vcpus": 1, "autosnapshot": "off"})
        session = Session(Runtime(store, given, tmp_path), magics.Magics(), scope=str(tmp_path))
        try:
            await session.start()
            for turn, cell in enumerate((BUSY, "time.sleep(1)", "time.sleep(1)")):
                assert not (await session.default.run(cell)).error
                node = await session.machine.snapshot(Moment)
                flat = session.machine.folder / f"flat-{turn}"  # a hard link, so not in /tmp
                os.close(await store.call(memory_files.checkout, store, node, flat))
                with flat.open("rb") as file:
                    wrong = [
                        n for n, page in paused.items() if os.pread(file.fileno(), PAGE, n * PAGE) != page
                    ]
                assert len(paused) > 256 and wrong == []
            assert (await store.call(store.layers, node.memory))[-1].bytes < len(paused) * PAGE
        finally:
            await session.shutdown()
