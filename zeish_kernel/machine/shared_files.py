"""The stored files that a machine runs on: its image, its disk's layers and its memory file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from zeish_kernel.errors import SnapshotDamaged
from zeish_kernel.images import catalog
from zeish_kernel.store import layer_files, memory_files
from zeish_kernel.store.records import Node, Platform
from zeish_kernel.store.store import Store
from zeish_kernel.vmm import driver

if TYPE_CHECKING:
    from zeish_kernel.store.overlay import Overlay


class SharedFiles:
    """Links to them in a machine's working folder. Only `untouched` may be called on an event loop."""

    def __init__(self, store: Store, folder: Path, platform: Platform) -> None:
        self.layers: list[str] = []
        """The disk's, oldest first and relative to the folder."""
        self.overlay: Overlay | None = None
        self._store = store
        self._folder = folder
        self._platform = platform
        self._checksums: dict[str, str] = {}
        self._memory = -1
        self._damage: SnapshotDamaged | None = None

    def link(self, node: Node, *, memory: bool, rescue: bool, overlays: bool) -> None:
        """Verify and link a pinned node's files. A `rescue` takes the disk as it is, and `overlays` allows one."""
        store, folder = self._store, self._folder
        image = catalog.verified(store.home, self._platform.image)
        store.stamps.link(image.root, folder / driver.IMAGE)
        if not rescue:
            store.verify(node, memory=memory)
        self.layers = [f"shared/{name}" for name in store.link_disk(node.disk, folder / "shared")]
        self._checksums = {driver.IMAGE: image.id}
        self._checksums |= {layer: layer_files.named_checksum(folder / layer) for layer in self.layers}
        if memory and node.memory:
            link, layer = folder / driver.MEMORY, node.memory
            if overlays:
                self._memory, layer, self.overlay = memory_files.checkout_nearest(store, node, link)
            else:
                self._memory = memory_files.checkout(store, node, link)
            self._checksums[driver.MEMORY] = memory_files.checksum_of(store, layer, link)
            for stretch in self.overlay.stretches if self.overlay else ():
                if checksum := layer_files.named_checksum(Path(stretch.file)):  # zeros have no file
                    self._checksums[f"shared/{stretch.file}"] = checksum

    @property
    def untouched(self) -> bool:
        """Whether `verify` is sure to pass."""
        holds = self._store.stamps.holds
        return not self._damage and all(
            holds(self._folder / name, one) for name, one in self._checksums.items()
        )

    def verify(self) -> None:
        """Raise if a file has changed under the machine. It may have been read, so the error stays."""
        for name, checksum in self._checksums.items():
            if not self._damage and not self._is_whole(name, checksum):
                part = {driver.IMAGE: "image", driver.MEMORY: "memory"}.get(
                    name, "disk" if name in self.layers else "memory"
                )
                self._damage = SnapshotDamaged(
                    f"The stored file behind this machine's {part} was damaged while it ran, "
                    "so what it holds may be wrong, and it can't be saved",
                    "run `zeish check --repair`, and go back to a snapshot",
                )
        if self._damage:
            raise self._damage

    def _is_whole(self, name: str, checksum: str) -> bool:
        store, path = self._store, self._folder / name
        if name == driver.IMAGE:
            return catalog.is_intact(store.home, checksum, path)
        if name == driver.MEMORY and not checksum.startswith(layer_files.FLAT):
            return memory_files.is_whole(store, checksum, self._platform.hardware.memory, path)
        return layer_files.is_whole(store.stamps, path, checksum)

    def close(self) -> None:
        self.overlay = None
        if self._memory >= 0:
            os.close(self._memory)
            self._memory = -1
