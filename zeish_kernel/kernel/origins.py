"""Where a session's machine comes from: a template, a snapshot, or a boot on a kept disk."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from hashlib import sha256
from typing import Any, TypeVar

from zeish_kernel.base import incidents
from zeish_kernel.base.locks import try_lock
from zeish_kernel.base.tasks import log
from zeish_kernel.errors import GuestError, MachineError, SnapshotDamaged, SnapshotMismatch
from zeish_kernel.images import catalog
from zeish_kernel.kernel.debugger import Debugger
from zeish_kernel.kernel.guest import PRELOAD, ContextInfo, Guest
from zeish_kernel.kernel.kernel import KernelStopped, Listener, ask
from zeish_kernel.kernel.message import Message, execute_request
from zeish_kernel.link import Reply
from zeish_kernel.machine import choice, initramfs
from zeish_kernel.machine.machine import Machine
from zeish_kernel.network.policy import Policy
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import memory_files, names
from zeish_kernel.store.records import Moment, Node, Platform, Ref
from zeish_kernel.store.store import Store
from zeish_kernel.vmm import registry
from zeish_kernel.workspace import Workspace

T = TypeVar("T")
# Each takes a path through ipykernel that imports or compiles something at its first use.
_WARM_UP = ("print(1)", "display(1)", "raise ValueError", "!true")


@asynccontextmanager
async def _stopped_on_error(machine: Machine) -> AsyncIterator[Guest]:
    try:
        yield Guest(machine)
    except BaseException:
        await machine.stop()
        raise


async def _wake_args(machine: Machine, workspace: Workspace, reason: str) -> dict[str, Any]:
    """This opens the network too, whose variables give way to the user's own."""
    env = {**await machine.network.open(), **machine.runtime.guest_env()}
    args = {"reason": reason, "env": env, **workspace.wake_args(reason)}
    if reason == "new" and not workspace.in_use:
        workdir = catalog.by_id(machine.runtime.home, machine.platform.image).workdir
        args["cwd"] = workdir if workdir.strip("/") else args["cwd"]
    return args


async def load(
    runtime: Runtime,
    workspace: Workspace,
    node: Node,
    reason: str,
    extra: dict[str, Any] | None = None,
    *blobs: bytes,
    role: str = "kernel",
    listener: Listener | None = None,
    started: Machine | None = None,
) -> tuple[Guest, Reply]:
    """Wake a copy of a pinned node. `reason` is `new`, `restore` or `clone`.

    `listener` hears what its kernel says as it wakes. `started` is a machine of that node which
    is running already. A failure leaves nothing running.
    """

    async def attempt(machine: Machine | None = None) -> tuple[Guest, Reply]:
        machine = machine or await Machine.start(runtime, node, role=role)
        async with _stopped_on_error(machine) as guest:
            if listener and guest.kernel:
                guest.kernel.listener = listener
            reply = await guest.wake(
                {**await _wake_args(machine, workspace, reason), **(extra or {})}, *blobs
            )
            if node.manifest.moment.taken == "template":
                await guest.drop_other_language()
            await machine.network.ready()
            await workspace.attach(machine, reason)
            if role == "clone" and guest.kernel:  # nobody could continue it from a breakpoint
                await Debugger().apply(guest.kernel, guest.may_debug)
            return guest, reply

    try:
        return await attempt(started)
    except GuestError as error:
        if error.kind != "Timeout":
            raise
        # Under heavy load a copy has been seen to fall silent as it woke. It holds nothing of the user's yet.
        log.warning("A machine didn't wake, so another is tried. %s", error)
        incidents.record(runtime.home, "wake retry", f"{error.cause}\n{node.manifest.dumps()}\n")
        runtime.notify("A machine didn't wake, so another was started. `zeish doctor` counts these.")
        return await attempt()


async def _configure(machine: Machine) -> None:
    """Wait for a boot, and tell sandboxd of its image."""
    image = catalog.by_id(machine.runtime.home, machine.platform.image)
    await machine.connect(240)
    await machine.call("configure", {"env": image.env, "user": image.user})


async def boot(runtime: Runtime, workspace: Workspace, disk: Node) -> Guest:
    """A new Linux on a pinned node's disk and image, sized by today's settings. It has no kernel yet."""
    today, saved = await choice.platform(runtime), disk.manifest.platform
    hardware = replace(today.hardware, disk=saved.hardware.disk)
    platform = replace(today, hardware=hardware, image=saved.image, image_name=saved.image_name)
    machine = await Machine.start(runtime, disk, role="kernel", platform=platform)
    async with _stopped_on_error(machine) as guest:
        await _configure(machine)
        await guest.wake(await _wake_args(machine, workspace, "new"))
        await machine.network.ready()
        await workspace.attach(machine, "new")
        return guest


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


async def template(runtime: Runtime, *, broken: str = "") -> Node:
    """The pinned template for these settings. It is built once, however many ask at the same time.

    `broken` is the id of one to replace.
    """
    Policy.parse(runtime.settings.network)  # a mistake there shouldn't wait for an image's build
    platform, store = await choice.platform(runtime), runtime.store
    preload = PRELOAD if runtime.settings.preload else ()
    facts = platform.vmm.name, platform.vmm.version, platform.vmm.cpu, platform.hardware, platform.image
    host = registry.provider(platform.vmm.name).host_facts()
    key = sha256(repr((facts, host, platform.linux, preload, initramfs.code_digest())).encode()).hexdigest()[
        :32
    ]
    ref = Ref("", "template", key)
    if node := await store.acquire(_whole_template, store, ref, broken):
        return node
    lock = os.open(runtime.home.folder("cache") / f"template-{key}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not try_lock(lock):
            runtime.progress("Waiting for another process to warm the template")
            while not try_lock(lock):
                await asyncio.sleep(0.1)
        built = await store.acquire(_whole_template, store, ref, broken)
        return built or await _build(runtime, platform, preload, ref)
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


async def _build(runtime: Runtime, platform: Platform, preload: tuple[str, ...], ref: Ref) -> Node:
    from zeish_kernel.machine import blank_disk

    store = runtime.store
    runtime.progress(f"Booting image {platform.image_name} on {choice.describe(platform.vmm)}, once")
    async with store.releasing(await store.acquire(blank_disk.create, store, platform)) as blank:
        machine = await Machine.start(runtime, blank, role="template", platform=platform)
    try:
        guest = Guest(machine)
        await _configure(machine)
        await guest.wake({"reason": "new", "env": await machine.network.open(), "cwd": "/home/user"})
        await machine.network.ready()
        kernel = await guest.start_kernel(ContextInfo(), lambda lost: None, template=True)
        runtime.progress("Warming the template")
        for code in _WARM_UP:
            await ask(kernel, "shell", execute_request(code, store_history=False))
        if preload:  # the first completion loads jedi, which takes an emulated guest many seconds
            await ask(kernel, "shell", Message.new("complete_request", {"code": "pri", "cursor_pos": 3}))
        await machine.call("kernel.ask", {"op": "freeze"}, seconds=120)
        node = await machine.snapshot(lambda: Moment("template"), [ref])
        await asyncio.to_thread(memory_files.prepare, store, node)
        await asyncio.to_thread(store.sync)
        return await store.acquire(store.pin, node.id)
    finally:
        await machine.stop()
