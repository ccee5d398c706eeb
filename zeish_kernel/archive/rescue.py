"""Takes a snapshot's files out without loading its memory.

A hostile filesystem is no thing to parse on the host, so a fresh machine mounts the disk and sends its files.
"""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from zeish_kernel.base.fields import Fields
from zeish_kernel.errors import GuestError, SnapshotError
from zeish_kernel.link import Channel
from zeish_kernel.machine import choice
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Node

_MEMORY = 1 << 30
_PER_FILE = 4096


async def extract(runtime: Runtime, node: Node, folder: Path) -> int:
    """Write each plain file that the guest made or changed into a new or empty folder. Returns how many."""
    if folder.exists() and any(folder.iterdir()):
        raise SnapshotError(f"{folder} isn't empty", "name a new folder")
    today, saved = await choice.platform(runtime), node.manifest.platform
    hardware = replace(today.hardware, memory=_MEMORY, vcpus=1, disk=saved.hardware.disk)
    runtime.progress("Booting a machine to read the disk")
    machine = await Machine.start(
        runtime, node, role="rescue", platform=replace(today, hardware=hardware), rescue=True
    )
    try:
        await machine.connect(240)
        folder.mkdir(parents=True, exist_ok=True)
        with machine.open("rescue.files") as channel:
            await channel.send({})
            return await _receive(channel, folder, 2 * hardware.disk)
    finally:
        await machine.stop()


def destination(folder: Path, name: str) -> Path:
    """No link is ever made in `folder`, so a path of plain parts stays inside it."""
    parts = name.split("/")
    if "\0" in name or any(part in ("", ".", "..") for part in parts):
        raise GuestError(f"The disk has a file with the impossible name {name[:80]!r}", cure="it is damaged")
    return folder.joinpath(*parts)


async def _receive(channel: Channel, folder: Path, allowance: int) -> int:
    count = 0
    file: BinaryIO | None = None
    try:
        async for data, blobs in channel:
            if "path" in data:
                if file:
                    file.close()
                path = destination(folder, Fields(data).text("path", 4096))
                path.parent.mkdir(parents=True, exist_ok=True)
                file = open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")  # noqa: SIM115
                count += 1
            allowance -= _PER_FILE * ("path" in data) + sum(map(len, blobs))
            if allowance < 0 or not file:
                raise GuestError(
                    "The disk gives more than it can hold, so only some of its files were written."
                )
            file.writelines(blobs)
    finally:
        if file:
            file.close()
    return count
