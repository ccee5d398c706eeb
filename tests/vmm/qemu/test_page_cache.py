"""Machines share the host's cache of their disks, which QEMU would empty as it loads a snapshot."""

import ctypes
import mmap

import numpy as np
import pytest

from zeish_kernel.store import names
from zeish_kernel.store.store import Store

pytestmark = pytest.mark.full


def cached_share(path):
    mapped, size = np.memmap(path, mode="r"), path.stat().st_size
    pages = np.zeros(-(-size // mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(size), pages.ctypes) == 0
    return (pages & 1).mean()


def test_a_restore_leaves_its_disk_layers_in_the_cache(kernel):
    kernel.run("import os\nopen('/root/noise', 'wb').write(os.urandom(16 << 20))")
    kernel.run("%snapshot here")
    with Store(kernel.home) as store:
        store.sync()  # Linux drops only what is on disk
        node = names.resolve(store, kernel.settings["snapshot_scope"], "here")
        layer = store.paths(store.layers(node.disk))[-1]
    assert len(layer.read_bytes()) > 16 << 20

    kernel.run("%restore here")
    assert cached_share(layer) > 0.9
