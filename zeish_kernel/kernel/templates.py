"""Templates: an image booted and warmed once, of which every new machine is a copy."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import TypeVar

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.locks import try_lock
from zeish_kernel.base.tasks import log
from zeish_kernel.errors import MachineError, SnapshotDamaged, SnapshotMismatch
from zeish_kernel.images import catalog
from zeish_kernel.kernel import origins, preload
from zeish_kernel.kernel.execution import Failure
from zeish_kernel.kernel.guest import ContextInfo, Guest
from zeish_kernel.kernel.kernel import Kernel, KernelStopped, ask
from zeish_kernel.kernel.message import Message, execute_request
from zeish_kernel.machine import choice, initramfs
from zeish_kernel.machine.machine import Machine
from zeish_kernel.network.policy import Policy
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import memory_files, names
from zeish_kernel.store.records import Moment, Node, Platform, Ref
from zeish_kernel.store.store import Store
from zeish_kernel.vmm import registry

T = TypeVar("T")
_WARM_SECONDS = 600


class _WarmingFailed(MachineError):
    pass


async def from_template(runtime: Runtime, start: Callable[[Node], Awaitable[T]]) -> T:
    """Give `start` the template. One from earlier that doesn't load is built again: the host may have changed."""
    asked = time.time()
    async with runtime.store.releasing(await template(runtime)) as node:
        try:
            return await start(node)
        except (MachineError, SnapshotMismatch) as error:
            if node.created >= asked or isinstance(error, KernelStopped):
                raise
            log.warning("The template is built again. %s.", error.cause)
    async with runtime.store.releasing(await template(runtime, broken=node.id)) as node:
        return await start(node)


async def _recipe(runtime: Runtime) -> tuple[Platform, tuple[str, ...], Ref]:
    platform, modules = await choice.platform(runtime), preload.modules(runtime)
    facts = platform.vmm.name, platform.vmm.version, platform.vmm.cpu, platform.hardware, platform.image
    host = registry.provider(platform.vmm.name).host_facts()
    key = sha256(repr((facts, host, platform.linux, modules, initramfs.code_digest())).encode())
    return platform, modules, Ref("", "template", key.hexdigest()[:32])


async def is_built(runtime: Runtime) -> bool:
    store = runtime.store
    if not catalog.exists(runtime.home, runtime.image()):
        return False
    if node := await store.acquire(names.target, store, (await _recipe(runtime))[2]):
        await store.call(store.unpin, node)
    return bool(node)


async def template(runtime: Runtime, *, broken: str = "") -> Node:
    """The pinned template for these settings. It is built once, however many ask at the same time.

    `broken` is the id of one to replace.
    """
    Policy.parse(runtime.settings.network)  # a mistake there shouldn't wait for an image's build
    (platform, modules, ref), store = await _recipe(runtime), runtime.store
    if node := await store.acquire(_whole_template, store, ref, broken):
        return node
    lock = os.open(runtime.home.folder("cache") / f"template-{ref.name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not try_lock(lock):
            runtime.progress("Waiting for another process to warm the template")
            while not try_lock(lock):
                await asyncio.sleep(0.1)
        if built := await store.acquire(_whole_template, store, ref, broken):
            return built
        try:
            return await _build(runtime, platform, modules, ref)
        except _WarmingFailed as error:
            if isinstance(runtime.settings.preload, tuple) or modules == (
                usual := preload.in_every_kernel(runtime)
            ):
                raise
            runtime.notify(f"{error.cause}, so it goes without what the project's notebooks import.")
            return await _build(runtime, platform, usual, ref)
    finally:
        os.close(lock)


def _whole_template(store: Store, ref: Ref, broken: str) -> Node | None:
    if node := names.target(store, ref):
        if node.id == broken:
            store.unpin(node)
            return None
        try:
            store.verify(node)
        except BaseException as error:
            store.unpin(node)
            if not isinstance(error, SnapshotDamaged):
                raise
            log.warning("The template is built again. %s.", error.cause)
            return None
    return node


async def _warm(kernel: Kernel, purpose: str, request: Message) -> str | None:
    """Returns the request's error, if any."""
    try:
        async with asyncio.timeout(patience(_WARM_SECONDS)):
            reply = await ask(kernel, "shell", request)
    except (MachineError, TimeoutError) as error:
        cause = error.cause if isinstance(error, MachineError) else "It didn't end"
        raise _WarmingFailed(
            f"The template's Python failed at {purpose} ({cause})",
            "set `preload` to false, or to the modules that work",
        ) from None
    return Failure.of(reply.content).value[:200] if reply.content.get("status") == "error" else None


async def _build(runtime: Runtime, platform: Platform, modules: tuple[str, ...], ref: Ref) -> Node:
    from zeish_kernel.machine import blank_disk
    from zeish_kernel.store import gc

    store = runtime.store
    runtime.progress(f"Booting image {platform.image_name} on {choice.describe(platform.vmm)}, once")
    async with store.releasing(await store.acquire(blank_disk.create, store, platform)) as blank:
        machine = await Machine.start(runtime, blank, role="template", platform=platform)
    try:
        guest = Guest(machine)
        await machine.network.change(Policy.parse(["none"]))  # it will serve users with other rights too
        await origins.configure(machine)
        await guest.wake({"reason": "new", "env": await machine.network.open(), "cwd": "/home/user"})
        await machine.network.ready()
        kernel = await guest.start_kernel(ContextInfo(), lambda lost: None, template=True)
        runtime.progress("Warming the template")
        for purpose, code in preload.warm_up_cells(modules):
            failure = await _warm(kernel, purpose, execute_request(code, store_history=False))
            if failure and "import" in purpose and isinstance(runtime.settings.preload, tuple):
                runtime.notify(f"The template goes without {purpose}, which `preload` asks for. {failure}")
        if modules:  # the first completion loads jedi, which takes an emulated guest many seconds
            request = Message.new("complete_request", {"code": "pri", "cursor_pos": 3})
            await _warm(kernel, "a first completion", request)
        await machine.call("kernel.ask", {"op": "freeze"}, seconds=120)
        node = await machine.snapshot(lambda: Moment("template"), [ref])
        await asyncio.to_thread(memory_files.prepare, store, node)
        await asyncio.to_thread(gc.collect, store)
        return await store.acquire(store.pin, node.id)
    finally:
        await machine.stop()
