"""A tenant's images from registries. Each has no name, so nobody else can see it or use it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

from zeish_kernel.api.exceptions import TemplateException
from zeish_kernel.base.home import Home
from zeish_kernel.base.race import first
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.errors import ImageError
from zeish_kernel.images import catalog, linux
from zeish_kernel.images.records import Image
from zeish_kernel.images.scratch import scratch
from zeish_kernel.sandboxes.host import Host
from zeish_kernel.sandboxes.templates import storage
from zeish_kernel.sandboxes.templates.log import Log
from zeish_kernel.sandboxes.templates.plan import Reference, digest
from zeish_kernel.sandboxes.templates.registry import Place, Pull
from zeish_kernel.settings import Settings

_WORKING_COPIES = 6
"""Preparing an image takes up to that many times its size for a while."""
_MOST_MEMORY = 1 << 30


async def image(host: Host, chosen: Settings, reference: Reference, log: Log, *, again: bool) -> Image:
    """Call it with the shelf's `pulling` held. Unless it must be pulled `again`, the last pull will do."""
    home, marks = host.store.home, host.templates.folder("images")
    key = digest(Place.of(reference.text))
    if not again and (earlier := sorted(marks.glob(f"{key}-*"), key=os.path.getmtime)):
        with contextlib.suppress(ImageError):  # `zeish gc` has removed it
            return catalog.by_id(home, earlier[-1].name.partition("-")[2])
    most, stack = int(min(await host.room_to_store(), storage.largest(host))), contextlib.ExitStack()
    try:
        folder = await to_the_end(asyncio.to_thread(stack.enter_context, scratch(home)))
        await Pull(host, chosen.network, reference, log).into(folder / "layout", most)
        await asyncio.to_thread(linux.ensure, home)
        (folder / "home").mkdir()
        (folder / "home" / "linux").symlink_to(home.folder("linux"))
        made = await _prepare(folder, chosen, log, reference.text, most)
        if made.root.stat().st_size > (most := int(min(await host.room_to_store(), most))):
            raise storage.too_large(reference.text, most)
        (marks / f"{key}-{made.id}").touch()
        adopt = partial(catalog.adopt, python=made.python, env=made.env, workdir=made.workdir, user=made.user)
        return await to_the_end(asyncio.to_thread(adopt, home, made.root))
    finally:
        await to_the_end(asyncio.to_thread(stack.close))


async def _prepare(folder: Path, chosen: Settings, log: Log, what: str, most: int) -> Image:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", f"{__package__}.preparing", str(folder), *chosen.network),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        limit=1 << 20,
    )
    last: dict[str, str] = {}

    async def listen() -> None:
        assert process.stdout
        async for line in process.stdout:
            last.update(json.loads(line))
            log.show(last.pop("progress", ""))

    async def watch() -> None:
        while await asyncio.to_thread(_used, folder) <= _WORKING_COPIES * most:
            if _resident(process.pid) > _MOST_MEMORY:
                raise TemplateException(f"{what} has too many files to unpack", "use a smaller image")
            await asyncio.sleep(1)
        raise storage.too_large(what, most)

    try:
        await first(listen(), watch())
    finally:
        with contextlib.suppress(ProcessLookupError):  # its group has its pip and its QEMU
            os.killpg(process.pid, signal.SIGKILL)
        await to_the_end(process.wait())
    if "image" not in last:
        cause = last.get("cause", f"{what} couldn't be unpacked")
        raise TemplateException(cause, last.get("cure", "use a smaller image, or see the server's log"))
    return catalog.by_id(Home(folder / "home"), last["image"])


def _resident(pid: int) -> int:
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _used(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total
