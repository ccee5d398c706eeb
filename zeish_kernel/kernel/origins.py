"""Where a session's machine comes from: a snapshot, a spare, or a boot on a kept disk."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from typing import Any

from zeish_guest import wire
from zeish_kernel.base import incidents
from zeish_kernel.base.tasks import log, to_the_end
from zeish_kernel.errors import GuestError, SnapshotError
from zeish_kernel.images import catalog
from zeish_kernel.kernel import advice
from zeish_kernel.kernel.debugger import Debugger
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.kernel import Listener
from zeish_kernel.machine import choice
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import memory_files
from zeish_kernel.store.records import Node
from zeish_kernel.workspace import Workspace

_MANY = 4
_overlaid: Counter[str] = Counter()
"""By snapshot, how many of this process's machines hold their own copy of its scattered pages."""


@asynccontextmanager
async def stopped_on_error(guest: Guest) -> AsyncIterator[Guest]:
    try:
        yield guest
    except BaseException:
        await guest.machine.stop()
        raise


async def variables(machine: Machine) -> dict[str, str]:
    """This opens the network too, whose variables give way to the user's own."""
    return {**await machine.network.open(), **machine.runtime.guest_env()}


async def _wake_args(machine: Machine, workspace: Workspace, reason: str) -> dict[str, Any]:
    env = await variables(machine)
    identity = sha256(machine.runtime.identity.encode(errors="replace")).hexdigest()[:32]
    args = {"reason": reason, "env": env, "identity": identity, **workspace.wake_args(reason)}
    if reason == "new" and not args.get("workspace"):
        workdir = catalog.by_id(machine.runtime.home, machine.platform.image).workdir
        args["cwd"] = workdir if workdir.strip("/") else args["cwd"]
    return args


async def prepare_memory(runtime: Runtime, node: Node, clones: int) -> None:
    """Give a pinned node a memory file of its own, if it will have so many clones that their sharing pays for it."""
    if clones >= _MANY and node.memory:
        with suppress(OSError):  # without room, each clone copies the snapshot's scattered pages
            await runtime.store.call(memory_files.prepare, runtime.store, node)


async def _share_with_later_copies(machine: Machine) -> None:
    """Copies that come one by one, as a server's do, count as a fork of those that are running."""
    node = machine.origin
    _overlaid[node.id] += 1
    try:
        with suppress(SnapshotError):  # the next start or snapshot tells of damage
            await to_the_end(prepare_memory(machine.runtime, node, _overlaid[node.id]))
        await asyncio.wait([machine.died])
    finally:
        _overlaid[node.id] -= 1
        if not _overlaid[node.id]:
            del _overlaid[node.id]


async def load(
    runtime: Runtime,
    workspace: Workspace,
    node: Node,
    reason: str,
    extra: dict[str, Any] | None = None,
    *blobs: bytes,
    role: str = "kernel",
    listener: Listener | None = None,
    started: Guest | None = None,
) -> Guest:
    """Wake a copy of a pinned node. `reason` is one of those that `Workspace.attach` takes.

    `listener` hears what its kernel says as it wakes. `started` is a spare of that node.
    A failure leaves nothing running.
    """

    async def attempt(started: Guest | None = None) -> Guest:
        async with stopped_on_error(started or Guest(await Machine.start(runtime, node, role=role))) as guest:
            machine = guest.machine
            if listener and guest.kernel:
                guest.kernel.listener = listener
            args = await _wake_args(machine, workspace, reason)
            await guest.wake({**args, "was_spare": started is not None, **(extra or {})}, *blobs)
            if node.manifest.moment.taken == "template":
                await guest.drop_other_language()
            await machine.network.ready()
            await workspace.attach(machine, reason)
            if role == "clone" and guest.kernel:  # nobody could continue it from a breakpoint
                await Debugger().apply(guest.kernel, guest.may_debug)
            elif machine.driver.miscomputes(machine.platform.vmm):
                runtime.notify(advice.MISCOMPUTES)
            if machine.files.overlay:
                machine.tasks.spawn(_share_with_later_copies(machine))
            return guest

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


def usual_reason(node: Node) -> str:
    """A session that moves to a snapshot goes to a past state, with its files. A template or a disk starts anew."""
    return "restore" if node.memory and node.manifest.moment.taken != "template" else "new"


async def restore(
    runtime: Runtime, workspace: Workspace, node: Node, reason: str, comms: set[str], listener: Listener
) -> Guest:
    """A machine that can take the place of a session's, whose clients have these `comms`."""
    if not node.memory:
        return await boot(runtime, workspace, node)
    # To the guest, all of the workspace's ways back to a past state are one.
    extra: dict[str, Any] = {"comms": list(comms), "reason": "new" if reason == "new" else "restore"}
    blobs: list[bytes] = []
    if attachment := await runtime.store.call(runtime.store.attachment, node):
        extra["results"], blobs = wire.decode(attachment)
    return await load(runtime, workspace, node, reason, extra, *blobs, listener=listener)


async def configure(machine: Machine) -> None:
    """Wait for a boot, and tell sandboxd of its image."""
    image = catalog.by_id(machine.runtime.home, machine.platform.image)
    await machine.connect(240)
    await machine.call("configure", {"env": image.env, "user": image.user})


async def boot(runtime: Runtime, workspace: Workspace, disk: Node, reason: str = "new") -> Guest:
    """A new Linux on a pinned node's disk and image, sized by today's settings. It has no kernel yet."""
    today, saved = await choice.platform(runtime), disk.manifest.platform
    hardware = replace(today.hardware, disk=saved.hardware.disk)
    platform = replace(today, hardware=hardware, image=saved.image, image_name=saved.image_name)
    machine = await Machine.start(runtime, disk, role="kernel", platform=platform)
    async with stopped_on_error(Guest(machine)) as guest:
        await configure(machine)
        await guest.wake(await _wake_args(machine, workspace, "new"))
        await machine.network.ready()
        await workspace.attach(machine, reason)
        return guest
