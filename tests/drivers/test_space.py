"""What a guest frees is neither stored nor held, and what it holds is stored once."""

import time

import psutil
import pytest

from zeish_kernel.base.deadlines import patience
from zeish_kernel.machine import choice
from zeish_kernel.store import memory_files, names
from zeish_kernel.store.store import Store

pytestmark = pytest.mark.full

MIB = 1 << 20
FILL = "data = bytearray(b'zeish' * 4096) * (32 << 8)"  # 160 MiB
IS_WHOLE = "all(data[at : at + 5] == b'zeish' for at in range(0, len(data), 5 * 819))"
WRITE = """
import os
for name, size in (('kept', 2), ('deleted', 48), ('also kept', 2)):
    with open(f'/root/{name}', 'wb', 0) as file:
        file.write(data[: size << 20])
        os.fsync(file.fileno())
os.remove('/root/deleted')
"""
FILES_ARE_WHOLE = "[open(f'/root/{name}', 'rb').read() == data[: 2 << 20] for name in ('kept', 'also kept')]"


def test_only_what_is_in_use_is_stored_or_held(kernel):
    def stored():
        with Store(kernel.home) as store:
            return names.entries(store, kernel.settings["snapshot_scope"])[-1]

    def private():
        memory = psutil.Process(kernel.machines()[kernel.machine()].vmm_pid).memory_info()
        return memory.rss - memory.shared

    kernel.run(f"{FILL}\n{WRITE}\ndel data")
    held = private()
    kernel.run("%snapshot freed")
    assert stored().bytes < 60 * MIB

    deadline = time.monotonic() + patience(60)
    while private() > held - 128 * MIB:
        assert time.monotonic() < deadline
        time.sleep(0.5)

    kernel.run(FILL)
    kernel.run("%snapshot full")
    full = stored()
    assert 160 * MIB < full.bytes < 200 * MIB
    kernel.run("%restore full")
    kernel.run("open('/proc/sys/vm/drop_caches', 'w').write('1')")
    assert kernel.value(f"{IS_WHOLE}, {FILES_ARE_WHOLE}") == (True, [True, True])
    if choice.driver_class(full.node.manifest.platform.vmm.name).takes_overlay:
        with Store(kernel.home) as store:
            assert full.node.memory not in memory_files.layers(store)

    # The same bytes come back to the same pages, which the snapshot between has made zeros.
    for cell in ("del data", "%snapshot empty", FILL, "%snapshot again", "%restore again"):
        kernel.run(cell)
    assert kernel.value(IS_WHOLE)
