"""Chooses where a fork's clones run: on this host, or on the cluster."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from zeish_kernel.errors import RequestRefused
from zeish_kernel.fork.pool import LocalRunner, Runner
from zeish_kernel.kernel.origins import prepare_memory
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Node
from zeish_kernel.workspace import Workspace


@asynccontextmanager
async def runner_on(
    place: str | None,
    runtime: Runtime,
    workspace: Workspace,
    node: Node,
    clones: int = 1,
    *,
    interrupted: asyncio.Event | None = None,
    say: Callable[[str], None] | None = None,
) -> AsyncIterator[Runner]:
    """`interrupted` ends the wait for a cluster, and `say` shows news of its nodes."""
    if place in (None, "local"):
        await prepare_memory(runtime, node, clones)
        yield LocalRunner(runtime, workspace, node)
    elif place == "ray":
        from zeish_kernel.cluster.runner import on_ray

        stop = interrupted or asyncio.Event()
        async with on_ray(runtime, workspace, node, stop, say or runtime.notify) as runner:
            yield runner
    else:
        raise RequestRefused(f"Clones can't run on {place!r}", "use ray, or leave that out for this host")
