"""A build from its request to its end. Until its last moment the template is as it was."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from zeish_kernel.api.exceptions import (
    CapacityException,
    InvalidArgumentException,
    SandboxException,
    TemplateException,
)
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import as_error, log, to_the_end
from zeish_kernel.base.text import printable
from zeish_kernel.errors import MachineError, SnapshotError, ZeishError
from zeish_kernel.images import catalog
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine import blank_disk, choice, initramfs
from zeish_kernel.runtime import Runtime
from zeish_kernel.sandboxes import lifecycle, snapshots
from zeish_kernel.sandboxes.host import Host
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.sandboxes.templates import pulled, records, storage
from zeish_kernel.sandboxes.templates.log import Log
from zeish_kernel.sandboxes.templates.plan import Plan, Reference
from zeish_kernel.sandboxes.templates.records import Build
from zeish_kernel.sandboxes.templates.shelf import INTERRUPTED
from zeish_kernel.sandboxes.templates.steps import Steps
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import new_id

_MOST_AT_ONCE = 16
_BUILD_SECONDS = 3600


def _origin(host: Host, cpu_count: int | None, memory_mb: int | None) -> Origin:
    size = {"vcpus": cpu_count, "memory": memory_mb and f"{memory_mb}M"}
    given: dict[str, Any] = {name: value for name, value in size.items() if value}
    return Origin(f"{host.realm}-{new_id()}", os.getcwd(), {**given, "hibernate_after": 0}, 0)


async def request(
    host: Host, name: str, tags: list[str], cpu_count: int | None, memory_mb: int | None, free_disk_mb: int
) -> Build:
    """A build that waits for its uploads and its plan."""
    chosen = host.settings(_origin(host, cpu_count, memory_mb))
    memory, vcpus = choice.size(chosen, (await choice.choose(host.store.home, chosen.vmm, log.info))[0])
    if free_disk_mb << 20 > chosen.disk:
        raise InvalidArgumentException(
            f"This server's disks have {chosen.disk >> 20} MiB", "lower `min_free_disk_mb`"
        )
    tags = records.checked_tags(tags) or [records.DEFAULT_TAG]
    build = Build(str(uuid.uuid4()), tags, vcpus, memory >> 20, chosen.disk >> 20, free_disk_mb)
    await host.room_to_store()
    async with host.templates.changing(name, create=True) as template:
        template.add(build)
    return build


async def start(host: Host, name: str, build_id: str, plan: Plan) -> None:
    """It goes on by itself, until it ends or the host is closed."""

    async def begin() -> None:
        async with host.templates.changing(name) as template:
            if (build := template.build(build_id)).status != "waiting":
                raise InvalidArgumentException("That build has been started already", "request another")
            if len(host.templates.running) >= _MOST_AT_ONCE:
                raise CapacityException(f"{_MOST_AT_ONCE} builds are under way", "wait for one to end")
            build.status = "building"
        run = _Run(host, template.name, replace(build), plan)
        host.templates.running[build_id] = run.log
        task = host.building[build_id] = asyncio.create_task(run.to_its_end())
        task.add_done_callback(lambda _: (host.building.pop(build_id), host.templates.running.pop(build_id)))

    await to_the_end(begin())


async def delete(host: Host, name: str) -> None:
    """With its builds that are under way."""
    while tasks := [host.building[n] for n in (await host.templates.get(name)).builds if n in host.building]:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    await storage.trim(host, await host.templates.remove(name))


class _Run:
    def __init__(self, host: Host, name: str, build: Build, plan: Plan) -> None:
        self.log = Log(build)
        self._host, self._store, self._name, self._build, self._plan = host, host.store, name, build, plan
        self._origin = _origin(host, build.cpu_count, build.memory_mb)
        self._doing = "Preparing the base"
        self._keys: list[str] = []

    async def to_its_end(self) -> None:
        error = INTERRUPTED
        try:
            async with asyncio.timeout(patience(_BUILD_SECONDS)) as deadline:
                await self._carry_out()
            error = ""
        except Exception as failure:
            late = SandboxException(
                "The build took over an hour", "build again: its finished steps are cached"
            )
            error = printable(f"{self._doing} failed. {late if deadline.expired() else as_error(failure)}")
        finally:
            await to_the_end(self._record(error))
        await storage.trim(self._host)

    async def _record(self, error: str) -> None:
        shelf, build = self._host.templates, replace(self._build, finished_at=records.now())
        if not error:
            try:
                await self._publish(replace(build, status="ready"))
            except (ZeishError, OSError) as failure:
                error = f"Saving the template failed. {as_error(failure)}"
        self.log.say(error or f"Template {self._name} is ready.", "error" if error else "info")
        try:
            if error:
                build.status, build.error = "error", error
                await self._store.call(names.drop, self._store, shelf.ref(self._name, build.id))
                await self._publish(build)
            await shelf.keep_log(build.id, self.log.lines)
        except (ZeishError, OSError) as failure:  # its client must still hear that it has ended
            log.warning("The end of a build of template %s wasn't written. %s", self._name, failure)
            if error and (template := (await shelf.all()).get(self._name)) and build.id in template.builds:
                template.builds[build.id] = build

    async def _publish(self, build: Build) -> None:
        steps = zip(self._keys[1:], self._plan.steps, strict=False)
        cached = [one for key, step in steps if step.is_cached for one in (key, step.files) if one]
        async with self._host.templates.changing(self._name) as template:
            template.end(build, [*self._keys[:1], *cached])

    async def _carry_out(self) -> None:
        host, plan, build = self._host, self._plan, self._build
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(host.room_for(1, build.memory_mb << 20))
            session, done = await self._first_machine(stack)
            steps = Steps(session, self.log)
            if not done:
                await steps.begin()
                await self._cache(session, 0)
            for number, step in enumerate(plan.steps, 1):
                build.step, self._doing = str(number), f"Step {number} ({step})"
                self.log.say(f"{'CACHED ' * (number < done)}[{number}/{len(plan.steps)}] {step}")
                if number >= done:
                    await steps.take(step, storage.upload_file(host, step.files))
                    if step.is_cached:
                        await self._cache(session, number)
            build.step, self._doing = "finalize", "Finishing the template"
            self.log.say(self._doing)
            await steps.finish(plan, build.free_disk_mb << 20)
            await session.pause(self._save)

    async def _save(self, save: Callable[[Ref], Awaitable[object]]) -> None:
        await save(self._host.templates.ref(self._name, self._build.id))
        await self._store.call(self._store.sync)

    async def _cache(self, session: Session, number: int) -> None:
        async with session.frozen(Turn.WAIT) as node:
            ref = storage.step_ref(self._host, self._keys[number])
            await self._store.call(names.add, self._store, ref, node.id)
        await self._host.room_to_store()  # a cache that has outgrown the quota is emptied

    async def _first_machine(self, stack: contextlib.AsyncExitStack) -> tuple[Session, int]:
        """With how many of the plan's states, of which the base is the first, it has behind it."""
        store, base = self._store, self._plan.base
        self.log.say(f"FROM {base.text[:500]}")
        if disk := await self._base_disk():
            await stack.enter_async_context(store.releasing(disk))
            platform = disk.manifest.platform
            source = platform.image if isinstance(base, Reference) else disk.id
        else:
            self._origin.settings["image"] = base.text
            source = (await choice.platform(self._runtime())).image
        build, chosen = self._build, self._host.settings(self._origin)
        size = build.cpu_count, build.memory_mb, build.disk_mb
        self._keys = self._plan.keys((source, size, chosen.vmm, initramfs.code_digest()))
        for done in range(self._plan.reusable, 0, -1):
            if node := await store.acquire(
                names.target, store, storage.step_ref(self._host, self._keys[done - 1])
            ):
                try:
                    async with store.releasing(node):
                        return await self._start(stack, node, boot=False), done
                except (MachineError, SnapshotError) as error:
                    self.log.say(f"The cached steps can't be used. {error.cause}.", "warn")
                    break
        # A boot gives this build's size and today's sandboxd, and ends the base's own start command.
        return await self._start(stack, disk, boot=bool(disk)), 0

    async def _start(self, stack: contextlib.AsyncExitStack, node: Node | None, *, boot: bool) -> Session:
        chosen = lifecycle.settings_of(self._host, self._origin, node)
        session = await self._host.start(new_id(), self._origin, chosen, node, boot=boot)
        stack.push_async_callback(lambda: to_the_end(session.shutdown()))
        return session

    def _runtime(self) -> Runtime:
        return Runtime(self._store, self._host.settings(self._origin), Path(), progress=log.info)

    async def _base_disk(self) -> Node | None:
        """Pinned. None for one of the server's images, whose warm copy starts faster than a boot."""
        host, store, base = self._host, self._store, self._plan.base
        if isinstance(base, Reference):
            async with host.templates.pulling:
                chosen = host.settings(self._origin)
                image = await pulled.image(host, chosen, base, self.log, again=self._plan.force)
                platform = replace(
                    await choice.platform(self._runtime()), image=image.id, image_name=image.name
                )
                return await store.acquire(blank_disk.create, store, platform)
        name = base.text
        if not base.is_image and await host.templates.has(name):
            return await host.templates.pin(name)
        if not base.is_image and re.fullmatch(r"[0-9a-f]{32}", name):
            return await snapshots.pin(host, name)
        if catalog.is_unbuilt(store.home, name):
            self.log.say(f"The server builds its image {name} first, once. That takes some minutes.")
        elif not catalog.exists(store.home, name):
            raise TemplateException(
                f"No template, snapshot or image is called {name[:130]!r}", "build it first"
            )
        return None
