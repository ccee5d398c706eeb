"""An empty ext4 filesystem, as a node that a machine can boot from."""

import os
import subprocess

from zeish_kernel.base.programs import require
from zeish_kernel.errors import HostError
from zeish_kernel.store.layer import data_extents
from zeish_kernel.store.qcow2 import CLUSTER, Qcow2Writer
from zeish_kernel.store.records import Manifest, Moment, Node, Platform
from zeish_kernel.store.store import Store


def create(store: Store, platform: Platform) -> Node:
    """The node comes pinned."""
    raw, layer, size = store.scratch(), store.scratch(), platform.hardware.disk
    try:
        with store.needing_room(), raw.open("w+b") as file:
            file.truncate(size)
            # A new disk reads as zeros already, so nothing needs clearing.
            options = ["-t", "ext4", "-b", "4096", "-m", "0", "-E", "lazy_itable_init=1,lazy_journal_init=1"]
            argv = [require("mke2fs", "e2fsprogs"), "-q", "-F", *options, str(raw)]
            if (done := subprocess.run(argv, capture_output=True, text=True)).returncode:
                raise HostError(
                    f"mke2fs couldn't format a disk ({done.stderr.strip()})", "check the free space"
                )
            extents = data_extents(file.fileno())
            clusters = {n for start, end in extents for n in range(start // CLUSTER, -(-end // CLUSTER))}
            with Qcow2Writer(layer, size) as writer:
                for cluster in sorted(clusters):
                    if (data := os.pread(file.fileno(), CLUSTER, cluster * CLUSTER)) != bytes(CLUSTER):
                        writer.add(cluster, data)
                writer.finish()
    finally:
        raw.unlink(missing_ok=True)
    return store.publish(Manifest(platform, Moment("disk")), parent=None, memory=None, disk=layer, state=None)
