"""The floor: the same VMM and guest, driven by the least code that can do each step.

It has no relay, ZMQ, store, queue, jail or wake, and its files are laid out before the clock starts.
"""

from __future__ import annotations

import asyncio
import os
import time
from pathlib import Path

from zeish_guest import wire
from zeish_kernel.base.locks import OwnedFolder
from zeish_kernel.images import catalog
from zeish_kernel.kernel.message import execute_request
from zeish_kernel.link import Link
from zeish_kernel.machine import choice, folders
from zeish_kernel.store import memory_files
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.pages import PageWriter
from zeish_kernel.store.records import Node, Vmm
from zeish_kernel.store.store import Store
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.launch import Launcher


class Bare:
    """A machine of an idle snapshot. With `memory` and `disk`, of a capture on top of that snapshot."""

    def __init__(
        self, store: Store, vmm: Vmm, node: Node, memory: Path | None = None, disk: bool = False
    ) -> None:
        platform = node.manifest.platform
        self._home = store.home
        self._own = OwnedFolder(folders.parent(store.home))
        folder = self.folder = self._own.path / folders.WORK
        (folder / "shared").mkdir(parents=True)
        store.stamps.link(catalog.by_id(store.home, platform.image).root, folder / driver.IMAGE)
        layers = [f"shared/{name}" for name in store.link_disk(node.disk, folder / "shared")] + [
            "shared/new"
        ] * disk
        self._held = None if memory else memory_files.checkout(store, node, folder / driver.MEMORY)
        if memory:
            os.link(memory, folder / driver.MEMORY)
        self._launcher = Launcher(folder, tap="net" in platform.hardware.devices)
        if vmm.name == "qemu":  # Firecracker's card needs the jail's tap
            self._launcher.jailed = self._launcher.tap = False
        self.driver = choice.driver_class(vmm.name)(vmm, platform.hardware, folder, layers, self._launcher)
        self.link = Link(self.driver.connect, resets=self.driver.link_resets, on_trouble=lambda error: None)
        self._shell, self._iopub = self.link.open("jupyter.shell"), self.link.open("jupyter.iopub")
        self.state = store.state(node)

    async def start(self) -> float:
        """Load, and run a cell."""
        began = time.perf_counter()
        await self.driver.load(self.state)
        await asyncio.gather(self.run("1"), self.link.connect(600))
        return time.perf_counter() - began

    async def run(self, code: str) -> float:
        began = time.perf_counter()
        self._shell.post(wire.pack(execute_request(code).parts()))
        await self._shell.read()
        return time.perf_counter() - began

    async def pour(self, mebibytes: int) -> float:
        """Send bytes to a service that drops them."""
        began, blob = time.perf_counter(), os.urandom(4 << 20)

        async def calls(count: int) -> None:
            for _ in range(count):
                with self.link.open("clock") as channel:
                    await channel.send({"time": time.time()}, blob)
                    await channel.receive()

        await asyncio.gather(calls(mebibytes // 8), calls(mebibytes // 8))
        return time.perf_counter() - began

    async def stop(self) -> None:
        self.link.close(None)  # type: ignore[arg-type]
        await self.driver.stop()
        self._launcher.close()
        folders.release(self._own.path)
        folders.delete(self._home, self._own.path)
        self._own.abandon()
        if self._held is not None:
            os.close(self._held)


async def started(store: Store, vmm: Vmm, node: Node) -> Bare:
    machine = Bare(store, vmm, node)
    await machine.start()
    return machine


async def start(store: Store, vmm: Vmm, node: Node) -> float:
    machine = Bare(store, vmm, node)
    try:
        return await machine.start()
    finally:
        await machine.stop()


async def idle_snapshot(store: Store, vmm: Vmm, template: Node, code: str) -> tuple[Bare, Node]:
    """A running machine that has run `code`, and its pinned snapshot."""
    machine = await started(store, vmm, template)
    await machine.run(code)
    await asyncio.sleep(0.2)
    memory, disk, state = await _capture(store, machine)
    await machine.driver.settle()
    return machine, store.publish(template.manifest, parent=template, memory=memory, disk=disk, state=state)


async def _capture(store: Store, machine: Bare) -> tuple[Path, Path, bytes]:
    memory, disk = store.scratch(), store.scratch()
    await machine.link.pause()
    with PageWriter(memory) as pages:
        state = await machine.driver.capture(pages, disk)
        pages.finish()
    await machine.link.connect(600)
    return memory, disk, state


async def fork(store: Store, vmm: Vmm, parent: Bare, node: Node, count: int) -> float:
    """Save what `parent` changed since `node`, patch a ready file with it, and run a cell in each clone."""
    flat = store.scratch()
    with flat.open("wb") as file, store.chain("memory", node.memory) as chain:
        file.truncate(node.manifest.platform.hardware.memory)
        chain.write_flat(file.fileno())
        os.fsync(file.fileno())
    clones = [Bare(store, vmm, node, flat, disk=True) for _ in range(count)]
    turns = asyncio.Semaphore(len(os.sched_getaffinity(0)))

    async def one(clone: Bare) -> None:
        async with turns:
            os.link(disk, clone.folder / "shared/new")
            clone.state = state
            await clone.start()
            await clone.driver.stop()

    try:
        began = time.perf_counter()
        memory, disk, state = await _capture(store, parent)
        with flat.open("r+b") as file, Chain("memory", [memory]) as chain:
            chain.write_flat(file.fileno(), chain.blocks())
        await asyncio.gather(*map(one, clones))
        return time.perf_counter() - began
    finally:
        for clone in clones:
            await clone.stop()
        flat.unlink()
