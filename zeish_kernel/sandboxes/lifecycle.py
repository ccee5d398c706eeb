"""Making, copying and describing sandboxes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from dataclasses import replace

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException, TemplateException, retyped
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.images import catalog
from zeish_kernel.images.build.recipes import BUILT_IN
from zeish_kernel.kernel.origins import prepare_memory
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.network.policy import Policy
from zeish_kernel.sandboxes import metrics, mounting, snapshots, syncing
from zeish_kernel.sandboxes.box import Box, new_info
from zeish_kernel.sandboxes.host import Host, handles, page
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.settings import Settings
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import new_id

_DESKTOP = "desktop"


def _templates(host: Host) -> dict[str, r.TemplateInfo]:
    built = {image.name for image in catalog.listing(host.store.home)}
    return {name: r.TemplateInfo(name, name in built) for name in built | BUILT_IN.keys()}


@handles(ops.ListTemplates)
async def list_templates(host: Host, operation: ops.ListTemplates) -> ops.Page[r.TemplateInfo]:
    own = {name: r.TemplateInfo(name, True) for name, one in (await host.templates.all()).items() if one.tags}
    return page(operation, _templates(host) | own)


def settings_of(host: Host, origin: Origin, node: Node | None) -> Settings:
    chosen = host.settings(origin)
    Policy.parse(chosen.network)
    if (node.manifest.platform.image_name if node else chosen.image) == _DESKTOP:
        chosen.envs = ("DISPLAY=:0", *chosen.envs)
    return chosen


async def start(
    host: Host,
    info: r.SandboxInfo,
    origin: Origin,
    chosen: Settings,
    node: Node | None,
    *,
    boot: bool = False,
) -> Box:
    box = Box(info, origin, await host.start(info.sandbox_id, origin, chosen, node, boot=boot))
    box.hide(host.hidden)
    info.volume_mounts = origin.volume_mounts
    return box


def hold(host: Host, box: Box, timeout: float | None) -> r.SandboxInfo:
    host.adopt(box)
    if not host.trusts_caller:  # a program's own sandboxes stay idle until it asks
        metrics.keep_sampling(host, box)
    host.set_lifetime(box, box.origin.timeout if timeout is None else timeout)
    return replace(box.info)


def new_origin(host: Host, operation: ops.CreateSandbox) -> Origin:
    scope, public = f"{host.realm}-{new_id()}", bool(operation.public_ports)
    return Origin(scope, os.getcwd(), dict(operation.settings), operation.timeout, public_ports=public)


@handles(ops.CreateSandbox)
async def create(host: Host, operation: ops.CreateSandbox) -> r.SandboxInfo:
    return await create_from(host, operation, new_origin(host, operation))


async def create_from(host: Host, operation: ops.CreateSandbox, origin: Origin) -> r.SandboxInfo:
    template, node = operation.template, None
    lifecycle = operation.lifecycle or r.Lifecycle()
    if lifecycle.auto_resume and (lifecycle.on_timeout != "pause" or not lifecycle.keep_memory):
        raise InvalidArgumentException(
            "`auto_resume` wakes what a timeout has paused with its memory", 'give `on_timeout="pause"` too'
        )
    origin.volume_mounts = await mounting.chosen(host.volumes, operation.volume_mounts)
    async with contextlib.AsyncExitStack() as stack:
        if template and re.fullmatch(r"[0-9a-f]{32}", template):
            try:
                node = await snapshots.pin(host, template)
            except SnapshotNotFound as error:
                raise retyped(error, TemplateException) from None
            await stack.enter_async_context(host.store.releasing(node))
        elif template and await host.templates.has(template):
            template, node = await stack.enter_async_context(host.templates.starting(template, origin))
        elif template:
            origin.settings["image"] = template
        chosen = settings_of(host, origin, node)
        origin.take_secrets(chosen)
        origin.scope = chosen.snapshot_scope or origin.scope
        if not node and chosen.image not in BUILT_IN and chosen.image not in _templates(host):
            raise TemplateException(
                f"No template, image or snapshot is called {chosen.image!r}",
                f"use a `snapshot_id`, or one of {', '.join(sorted(_templates(host)))}",
            )
        memory = node.manifest.platform.hardware.memory if node else chosen.memory
        stack.enter_context(host.room_for(1, memory or 0))
        info = new_info(template or chosen.image, operation.metadata, lifecycle)
        box = await start(host, info, origin, chosen, node)
        if not node and chosen.image == _DESKTOP:
            try:
                await box.machine.call("desktop.start", {"width": 1024, "height": 768}, seconds=120)
            except BaseException:
                await to_the_end(box.session.shutdown())
                raise
        return hold(host, box, None)


@handles(ops.CloneSandbox)
async def clone(host: Host, operation: ops.CloneSandbox) -> list[r.SandboxInfo]:
    parent = host.box(operation.sandbox_id)
    session, clones = parent.live, []
    starting = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))

    async def start_one(node: Node) -> None:
        async with starting:
            info = new_info(parent.info.template_id, parent.info.metadata, parent.info.lifecycle)
            clones.append(
                await start(host, info, replace(parent.origin, is_fork=True), session.runtime.settings, node)
            )

    await syncing.before_copy(parent)
    with host.room_for(operation.count, operation.count * parent.machine.platform.hardware.memory):
        try:
            async with session.frozen(Turn.WAIT) as node, asyncio.TaskGroup() as group:
                await prepare_memory(session.runtime, node, operation.count)
                for _ in range(operation.count):
                    group.create_task(start_one(node))
        except BaseException as error:
            await asyncio.shield(asyncio.gather(*(host.remove(box) for box in clones)))
            raise (error.exceptions[0] if isinstance(error, ExceptionGroup) else error) from None
        return [hold(host, box, operation.timeout) for box in clones]


@handles(ops.GetSandbox)
async def get(host: Host, operation: ops.GetSandbox) -> r.SandboxInfo:
    return replace((host.paused.get(operation.sandbox_id) or host.box(operation.sandbox_id)).info)


@handles(ops.SetTimeout)
async def set_timeout(host: Host, operation: ops.SetTimeout) -> r.SandboxInfo:
    box = host.box(operation.sandbox_id)
    host.set_lifetime(box, operation.timeout)
    return replace(box.info)


@handles(ops.ListSandboxes)
async def list_sandboxes(host: Host, operation: ops.ListSandboxes) -> ops.Page[r.SandboxInfo]:
    # One may be paused or woken while the records are read.
    before = [box.info for box in host.boxes.values()]
    paused = [record.info for record in await asyncio.to_thread(host.paused.all)]
    infos = {info.sandbox_id: info for info in (*before, *paused, *(box.info for box in host.boxes.values()))}
    wanted = {
        f"{info.started_at.timestamp():.6f}-{info.sandbox_id}": replace(info)
        for info in infos.values()
        if info.state in (operation.state or [info.state])
        and {f"{name}={value}" for name, value in info.metadata.items()}.issuperset(operation.metadata)
    }
    return page(operation, wanted)
