"""A machine's disk as a graph of QEMU block nodes: shared qcow2 layers under one private file.

The private file stays on top for the machine's whole life, so its chain never grows. A snapshot copies
out the clusters that a dirty bitmap marks. No header names a backing file: the graph is spelled out.
"""

import contextlib
import ctypes
import errno
import json
import os
from pathlib import Path
from typing import Any

from zeish_kernel.errors import MachineError
from zeish_kernel.store import qcow2
from zeish_kernel.vmm.qmp import Qmp

NODE = "disk"
_DELTA = "delta.qcow2"
# The store does its own fsync, after the reply.
_NO_FSYNC = {"no-flush": True}
_HEADROOM, _KEEP_SIZE = 8 << 20, 1
_libc = ctypes.CDLL(None)


def hold_room(top: Path) -> None:
    """Set host space aside after the end of a private file, where its next clusters will go, if there is any."""
    with (
        contextlib.suppress(OSError),
        open(os.open(top, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file,
    ):
        end = os.fstat(file.fileno()).st_size
        start = max(0, end - _HEADROOM)  # a new file's tables are sparse
        size = end + _HEADROOM - start
        _libc.fallocate(file.fileno(), _KEEP_SIZE, ctypes.c_int64(start), ctypes.c_int64(size))


def file_node(file: str) -> dict[str, Any]:
    # By default QEMU evicts each file from the host's cache after a load, in case another host has written it.
    return {"driver": "file", "filename": file, "locking": "off", "cache": _NO_FSYNC, "drop-cache": False}


def _node(name: str, file: str, backing: str | None, *, writable: bool) -> dict[str, Any]:
    return {
        "driver": "qcow2",
        "node-name": name,
        "read-only": not writable,
        "cache": _NO_FSYNC,
        "backing": backing,
        "discard": "unmap" if writable else "ignore",
        "file": file_node(file),
    }


class Blocks:
    """`folder` is the working folder of the process behind `qmp`. `top` and `layers` are relative to it."""

    def __init__(self, qmp: Qmp, folder: Path, layers: list[str], size: int, top: str = "top.qcow2") -> None:
        self._qmp = qmp
        self._folder = folder
        self._layers = layers
        self._size = size
        self._top = top
        self._delta = os.path.join(os.path.dirname(top), _DELTA)

    def create(self) -> list[str]:
        """Make the private file. Returns the values of `-blockdev` options, the last of them `NODE`."""
        qcow2.create_empty(self._folder / self._top, self._size)
        nodes, below = [], None
        for index, layer in enumerate(self._layers):
            nodes.append(_node(f"layer{index}", layer, below, writable=False))
            below = f"layer{index}"
        nodes.append(_node(NODE, self._top, below, writable=True))
        return [json.dumps(node) for node in nodes]

    async def track(self) -> None:
        """Start to record writes. Call it before the guest runs."""
        for name, disabled in (("live", False), ("unsaved", True)):
            bitmap = {"node": NODE, "name": name, "granularity": qcow2.CLUSTER, "disabled": disabled}
            await self._qmp.execute("block-dirty-bitmap-add", bitmap)

    async def capture(self, target: Path) -> None:
        """Write the clusters that changed since `settle` to a new qcow2 file. The guest must be paused."""
        execute = self._qmp.execute
        if not await self._written():
            qcow2.create_empty(target, self._size)
            return
        await execute("block-dirty-bitmap-merge", {"node": NODE, "target": "unsaved", "bitmaps": ["live"]})
        await execute("block-dirty-bitmap-clear", {"node": NODE, "name": "live"})
        delta = self._folder / self._delta
        try:
            qcow2.create_empty(delta, self._size)
            await execute("blockdev-add", _node("delta", self._delta, None, writable=True))
            try:
                job = {"job-id": "save", "device": NODE, "target": "delta", "sync": "bitmap"}
                await execute("blockdev-backup", {**job, "bitmap": "unsaved", "bitmap-mode": "never"})
                failure = (await self._qmp.event("BLOCK_JOB_COMPLETED")).get("error")
            finally:
                await execute("blockdev-del", {"node-name": "delta"})
            if failure == os.strerror(errno.ENOSPC):
                raise OSError(errno.ENOSPC, failure)
            if failure:
                raise MachineError(f"QEMU couldn't save the disk's changes: {failure}.")
            delta.rename(target)
        finally:
            delta.unlink(missing_ok=True)

    async def _written(self) -> bool:
        nodes = await self._qmp.execute("query-named-block-nodes", {"flat": True})
        (bitmaps,) = (node["dirty-bitmaps"] for node in nodes if node["node-name"] == NODE)
        return any(bitmap["count"] for bitmap in bitmaps)

    async def settle(self) -> None:
        await self._qmp.execute("block-dirty-bitmap-clear", {"node": NODE, "name": "unsaved"})
