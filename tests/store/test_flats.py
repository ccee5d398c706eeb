"""The memory files that VMMs map."""

import errno
import os
from random import Random

from store_model import MEMORY, ModelMachine

from zeish_kernel.store import flats
from zeish_kernel.store.records import Ref


def test_with_a_full_disk_the_file_goes_to_another_filesystem(store, monkeypatch):
    def full(store, node):
        raise OSError(errno.ENOSPC, "No space left on device")

    machine = ModelMachine(store)
    for seed in range(5):
        machine.write(Random(seed))
    node, link = machine.snapshot(Ref("scope", "name", "a")), store.scratch()
    monkeypatch.setattr(flats, "prepare", full)
    try:
        os.close(flats.checkout(store, node, link))
        assert link.resolve().parent == flats.SPILL.resolve()
        assert link.read_bytes() == machine.memory != bytes(MEMORY)
    finally:
        flats.discard_spill(link)
