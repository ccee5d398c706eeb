"""A stand-in for a machine that keeps its memory and disk as plain bytes, to check the store against."""

import os
from hashlib import sha256

from zeish_kernel.store import memory_files
from zeish_kernel.store.pages import PAGE, PageWriter
from zeish_kernel.store.qcow2 import CLUSTER, Qcow2Writer
from zeish_kernel.store.records import Hardware, Manifest, Moment, Platform, Vmm

MEMORY, DISK = 96 * PAGE, 24 * CLUSTER
HARDWARE = Hardware(MEMORY, 1, DISK, ("image", "disk", "link"))
PLATFORM = Platform(
    Vmm("qemu", "7.2.0", "7.2", "Any at 2000 MHz", ""), HARDWARE, sha256().hexdigest(), "default", "6.12", 1
)


def flatten(store, kind, head, size):
    with store.chain(kind, head) as chain:
        content = bytearray(size)
        for run in chain.runs():
            start = run.block * chain.block_size
            content[start : start + run.length * chain.block_size] = chain.read(run)
    return bytes(content)


def content_of(store, node):
    """A pinned node's memory and disk, by the way that a VMM gets them."""
    link = store.scratch()
    fd = memory_files.checkout(store, node, link)
    try:
        return os.pread(fd, MEMORY, 0), flatten(store, "disk", node.disk, DISK)
    finally:
        os.close(fd)
        link.unlink()


class ModelMachine:
    def __init__(self, store, node=None):
        """It takes over the node's pin."""
        self.store, self.node = store, node
        self.memory, self.disk = bytearray(MEMORY), bytearray(DISK)
        self._dirty = {PAGE: set(), CLUSTER: set()}
        self._fd = None
        if node:
            self._link = store.scratch()
            self._fd = memory_files.checkout(store, node, self._link)
            self._mapped = os.pread(self._fd, MEMORY, 0)
            self.memory[:] = self._mapped
            self.disk[:] = flatten(store, "disk", node.disk, DISK)

    @property
    def content(self):
        return bytes(self.memory), bytes(self.disk)

    def write(self, random):
        for content, size in ((self.memory, PAGE), (self.disk, CLUSTER)):
            for _ in range(random.randrange(4)):
                first = random.randrange(len(content) // size)
                for block in range(first, min(len(content) // size, first + random.choice([1, 1, 2, 9]))):
                    fill = bytes(16) if random.random() < 0.2 else random.randbytes(16)
                    content[block * size : (block + 1) * size] = fill * (size // 16)
                    self._dirty[size].add(block)

    def snapshot(self, *refs):
        memory, disk = self.store.scratch(), self.store.scratch()
        for writer, content in (
            (pages := PageWriter(memory), self.memory),
            (Qcow2Writer(disk, DISK), self.disk),
        ):
            with writer:
                size = writer.block_size
                for block in self._dirty[size]:
                    data = bytes(content[block * size : (block + 1) * size])
                    writer.add(block, data) if data != bytes(size) else writer.add_zeros(block, 1)
                writer.finish()
        manifest = Manifest(PLATFORM, Moment())
        node = self.store.publish(
            manifest,
            parent=self.node,
            memory=memory,
            disk=disk,
            state=b"devices",
            refs=refs,
            memory_checksum=pages.checksum,
        )
        if self.node:
            self.store.unpin(self.node)
        self.node, self._dirty = node, {PAGE: set(), CLUSTER: set()}
        return node

    def check_mapping(self):
        """The file that a running machine maps must never change."""
        assert self._fd is None or os.pread(self._fd, MEMORY, 0) == self._mapped

    def stop(self):
        self.check_mapping()
        if self._fd is not None:
            os.close(self._fd)
            self._link.unlink()
        if self.node:
            self.store.unpin(self.node)
