"""Builds an image and its template in a process of its own, which goes on when a client ends its server."""

from __future__ import annotations

import asyncio
import contextlib
import json
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from zeish_kernel import settings
from zeish_kernel.api.shared_settings import SDK_DEFAULTS
from zeish_kernel.base.home import Home
from zeish_kernel.kernel import templates
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store

_OF_TEMPLATES = ("vmm", "image", "memory", "vcpus", "disk", "preload")


@contextlib.asynccontextmanager
async def _runtime(arguments: Mapping[str, Any]) -> AsyncIterator[Runtime]:
    chosen = settings.load(Path.cwd(), arguments=arguments, defaults=SDK_DEFAULTS)
    with contextlib.closing(Store(Home(), lazy=True)) as store:
        yield Runtime(store, chosen, Path.cwd(), label="zeish mcp")


async def ensure(arguments: Mapping[str, Any]) -> None:
    """If the build fails, the sandbox's own start tries it again, and says why."""
    async with _runtime(arguments) as runtime:
        if await templates.is_built(runtime):
            return
    given = json.dumps({name: arguments[name] for name in _OF_TEMPLATES if name in arguments})
    nowhere: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    builder = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, given], start_new_session=True, **nowhere
    )
    while builder.poll() is None:
        await asyncio.sleep(0.2)


async def _build(arguments: Mapping[str, Any]) -> None:
    async with _runtime(arguments) as runtime:
        await templates.template(runtime)
        await runtime.store.call(runtime.store.sync)


if __name__ == "__main__":
    asyncio.run(_build(json.loads(sys.argv[1])))
