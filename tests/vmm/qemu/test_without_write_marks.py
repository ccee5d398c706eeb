"""QEMU on a host whose Linux won't record writes."""

import pytest

from zeish_kernel import settings
from zeish_kernel.kernel.kernel import Kernel
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store
from zeish_kernel.vmm.qemu import userfault


@pytest.mark.usefixtures("template")
async def test_snapshots_compare_pages_instead(home, tmp_path, monkeypatch):
    async def refuse(pid):
        return None

    async def run(*cells):
        for cell in cells:
            assert not (await kernel.run(cell)).error, cell

    monkeypatch.setattr(userfault, "take", refuse)
    with Store(home) as store:
        given = settings.load(tmp_path, arguments={"memory": "2G", "vcpus": 1, "autosnapshot": "off"})
        kernel = Kernel(Runtime(store, given, tmp_path), scope=str(tmp_path))
        try:
            await kernel.start()
            await run("data = bytearray(b'ab' * (32 << 20))", "%snapshot a", "data[9999] = 0", "%snapshot b")
            assert store.layers(kernel.session.machine.node.memory)[-1].bytes < 16 << 20
            await run("del data", "%restore b", "assert data.count(b'ab') + 1 == 32 << 20 and not data[9999]")
            await run("%snapshots rm a", "%snapshots rm b")
        finally:
            await kernel.shutdown()
