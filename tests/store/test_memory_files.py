"""The memory files that VMMs map."""

import errno
import os
from random import Random

from store_model import MEMORY, ModelMachine

from zeish_kernel.store import memory_files
from zeish_kernel.store.records import Ref


def test_with_a_full_disk_the_file_goes_to_another_filesystem(store, monkeypatch):
    def full(store, node):
        raise OSError(errno.ENOSPC, "No space left on device")

    machine = ModelMachine(store)
    for seed in range(5):
        machine.write(Random(seed))
    node, link = machine.snapshot(Ref("scope", "name", "a")), store.scratch()
    monkeypatch.setattr(memory_files, "prepare", full)
    try:
        os.close(memory_files.checkout(store, node, link))
        assert link.resolve().parent == memory_files.SPILL.resolve()
        assert link.read_bytes() == machine.memory != bytes(MEMORY)
    finally:
        memory_files.discard_spill(link)
