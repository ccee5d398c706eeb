"""QEMU on a host that lets no VMM be traced, so that Linux records no writes and no overlay can be mapped."""

import pytest

from zeish_kernel import magics, settings
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store
from zeish_kernel.vmm.pages.tracee import Tracee


@pytest.mark.usefixtures("template")
async def test_snapshots_compare_pages_and_get_memory_files_instead(home, tmp_path, monkeypatch):
    def refuse(pid, **options):
        raise PermissionError

    async def run(*cells):
        for cell in cells:
            assert not (await session.default.run(cell)).error, cell

    monkeypatch.setattr(Tracee, "held", refuse)
    monkeypatch.setattr(Machine, "_may_trace", True)
    with Store(home, lazy=True) as store:
        given = settings.load(tmp_path, arguments={"memory": "2G", "vcpus": 1, "autosnapshot": "off"})
        session = Session(Runtime(store, given, tmp_path), magics.Magics(), scope=str(tmp_path))
        try:
            await session.start()
            await run("data = bytearray(b'ab' * (32 << 20))", "%snapshot a", "data[9999] = 0", "%snapshot b")
            assert (await store.call(store.layers, session.machine.node.memory))[-1].bytes < 16 << 20
            await run("del data", "%restore b", "assert data.count(b'ab') + 1 == 32 << 20 and not data[9999]")
            assert not session.machine.files.overlay
            await run("%snapshots rm a", "%snapshots rm b")
        finally:
            await session.shutdown()
