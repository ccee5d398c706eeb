"""The memory files that VMMs map."""

import os
from random import Random
from types import SimpleNamespace

from store_model import MEMORY, ModelMachine

from zeish_kernel.store import memory_files
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import RESERVE


def test_a_file_that_would_leave_the_disk_full_goes_to_another_filesystem(store, monkeypatch):
    machine = ModelMachine(store)
    for seed in range(5):
        machine.write(Random(seed))
    node, link = machine.snapshot(Ref("scope", "name", "a")), store.scratch()
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_bavail=RESERVE // 4, f_frsize=1))
    try:
        os.close(memory_files.checkout(store, node, link))
        assert link.resolve().parent == memory_files.SPILL.resolve()
        assert link.read_bytes() == machine.memory != bytes(MEMORY)
    finally:
        memory_files.discard_spill(link)
