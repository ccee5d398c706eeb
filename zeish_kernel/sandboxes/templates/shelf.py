"""One realm's templates as they are stored: a record for each, its builds' snapshots, and their logs."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import json
import os
from collections.abc import AsyncIterator
from pathlib import Path

from zeish_kernel.api.exceptions import (
    InvalidArgumentException,
    NotFoundException,
    SandboxException,
    TemplateException,
    retyped,
)
from zeish_kernel.api.operations import adapter
from zeish_kernel.base.files import fsync, matching, publish
from zeish_kernel.base.tasks import log, to_the_end
from zeish_kernel.errors import ZeishError
from zeish_kernel.images import catalog
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.sandboxes.templates import records
from zeish_kernel.sandboxes.templates.log import Line, Log
from zeish_kernel.sandboxes.templates.records import Build, Template
from zeish_kernel.settings import Settings
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store

INTERRUPTED = "The server stopped the build: start it again, and it goes on from its cached steps."
_MOST_TEMPLATES = 1000
_KEPT_LOGS = 100


class Shelf:
    """Replacing a record is the one step that changes a template. Only this process writes them."""

    def __init__(self, store: Store, realm: str) -> None:
        self.running: dict[str, Log] = {}
        """The logs of the builds under way, by their ids."""
        self.pulling = asyncio.Lock()
        """Held while an image is pulled, until a snapshot uses it, and while unused ones are removed."""
        self.cache_scope = f"{realm}-steps"
        self._store, self._realm = store, realm
        self._templates: dict[str, Template] | None = None
        self._lock = asyncio.Lock()

    def folder(self, part: str) -> Path:
        return self._store.home.folder("templates", self._realm, part)

    def files(self, part: str, pattern: str = "*") -> list[Path]:
        return matching(self._store.home.path / "templates" / self._realm / part, pattern)

    def stored_bytes(self) -> int:
        """Of its uploads, logs, records and pulled images. Its snapshots are in the store. This blocks."""
        images, total = catalog.files(self._store.home), 0
        pulled = (images.get(mark.name.partition("-")[2]) for mark in self.files("images"))
        for path in (*self.files("."), *self.files(".", "*/*"), *filter(None, pulled)):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_blocks * 512
        return total

    def ref(self, name: str, build_id: str) -> Ref:
        """It has a name, so it isn't listed among the snapshots."""
        return Ref(f"{self._realm}-template-{name}", "held", f"build {build_id}")

    async def all(self) -> dict[str, Template]:
        if self._templates is None:
            async with self._lock:
                if self._templates is None:
                    self._templates = await self._store.call(self._load)
        return self._templates

    def _load(self) -> dict[str, Template]:
        for draft in self.files(".", "*/*.draft"):
            draft.unlink()
        found = {}
        for path in self.files("records", "*.json"):
            try:
                if (data := json.loads(path.read_bytes()))["format"] != records.FORMAT:
                    raise SandboxException(
                        f"A newer zeish-kernel built template {path.stem}", "upgrade this one"
                    )
                template = found[path.stem] = adapter(Template).validate_python(data)
            except (ValueError, KeyError, TypeError):
                log.warning("%s is damaged, so that template must be built again.", path)
                continue
            for build in template.builds.values():
                if build.status == "building":
                    build.status, build.error = "error", INTERRUPTED
                if build.status != "waiting" and not template.is_kept(build):  # a kill may have left it
                    self._let_go(template, build)
        return found

    async def get(self, name: str) -> Template:
        if template := (await self.all()).get(name.strip().lower()):
            return template
        raise NotFoundException(f"Template {name[:130]!r} not found", "list the templates, or build it")

    async def has(self, text: str) -> bool:
        """Whether `NAME[:TAG]` is for a template, of which some build has ended well."""
        template = (await self.all()).get(records.split(text)[0])
        return bool(template and template.tags)

    async def pin(self, text: str) -> Node:
        """The snapshot of `NAME[:TAG]`."""
        name, tag = records.split(text)
        await self.all()
        async with self._lock:  # or a build that ends now could take it away
            build = (await self.get(name)).tagged(tag)
            if node := await self._store.acquire(names.target, self._store, self.ref(name, build.id)):
                return node
        raise NotFoundException(f"The snapshot of template {name} has been removed", "build it again")

    @contextlib.asynccontextmanager
    async def starting(self, text: str, origin: Origin) -> AsyncIterator[tuple[str, Node]]:
        """The name and the snapshot for a new sandbox, whose `origin` takes the template's size."""
        try:
            node = await self.pin(text)
        except NotFoundException as error:
            raise retyped(error, TemplateException) from None
        async with self._store.releasing(node):
            for name in ("memory", "vcpus"):
                built = getattr(node.manifest.platform.hardware, name)
                if getattr(Settings(**{name: origin.settings.get(name, built)}), name) not in (None, built):
                    raise InvalidArgumentException(
                        f"A template's `{name}` is fixed by its build", "leave it out, or build it with that"
                    )
                origin.settings[name] = built
            yield records.split(text)[0], node

    @contextlib.asynccontextmanager
    async def changing(self, name: str, *, create: bool = False) -> AsyncIterator[Template]:
        """A copy, which takes the template's place once it is on the disk. A failure changes nothing."""
        templates = await self.all()
        async with self._lock:
            if create and name not in templates:
                records.check_name(name)
                if len(templates) >= _MOST_TEMPLATES:
                    raise InvalidArgumentException(f"There are {_MOST_TEMPLATES} templates", "delete some")
            old = templates.get(name, Template(name)) if create else await self.get(name)
            yield (new := copy.deepcopy(old))
            await to_the_end(self._replace(old, new))

    async def _replace(self, old: Template, new: Template) -> None:
        path = self.folder("records") / f"{new.name}.json"
        await self._store.call(self._write, path, adapter(Template).dump_json(new))
        (await self.all())[new.name] = new
        for build in new.builds.values():
            if old.is_kept(old.builds.get(build.id, build)) and not new.is_kept(build):
                await self._store.call(self._let_go, new, build)

    def _let_go(self, template: Template, build: Build) -> None:
        try:
            names.drop(self._store, self.ref(template.name, build.id))
        except ZeishError as error:  # it only takes space, until the next start
            log.warning("The snapshot of an earlier build wasn't removed. %s", error)

    def _write(self, path: Path, content: bytes) -> None:
        with self._store.needing_room():
            publish(path, content)
            for folder in path.parents[1:4]:  # they may be new too
                fsync(folder)

    async def remove(self, name: str) -> set[str]:
        """Returns what no other template has cached. Sandboxes that were made from it go on."""

        def erase(template: Template) -> None:
            names.drop_scope(self._store, self.ref(template.name, "").scope)
            for build_id in template.builds:
                self._log_file(build_id).unlink(missing_ok=True)
            (self.folder("records") / f"{template.name}.json").unlink(missing_ok=True)
            fsync(self.folder("records"))

        templates = await self.all()
        async with self._lock:
            template = templates.pop((await self.get(name)).name)
            await to_the_end(self._store.call(erase, template))
        return set(template.cached).difference(*(other.cached for other in templates.values()))

    def _log_file(self, build_id: str) -> Path:
        return self.folder("logs") / f"{build_id}.json"

    async def keep_log(self, build_id: str, lines: list[Line]) -> None:
        def write() -> None:
            self._write(self._log_file(build_id), adapter(list[Line]).dump_json(lines))
            with contextlib.suppress(FileNotFoundError):  # another build is doing the same
                for old in sorted(self.files("logs", "*.json"), key=os.path.getmtime)[:-_KEPT_LOGS]:
                    old.unlink()

        await self._store.call(write)

    async def log_of(self, build: Build) -> list[Line]:
        def read() -> list[Line]:
            try:
                return list(adapter(list[Line]).validate_json(self._log_file(build.id).read_bytes()))
            except (FileNotFoundError, ValueError):
                return []

        return self.running[build.id].lines if build.id in self.running else await self._store.call(read)
