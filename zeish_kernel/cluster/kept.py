"""A clone that was kept on a node stays there until somebody needs its snapshot."""

from __future__ import annotations

from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Node


async def bring_home(runtime: Runtime, node: Node, host: str = "") -> Node:
    """A pinned node, with its content. After a failure or a cancel it is still away, and can be asked again."""
    if node.disk:  # `transfer.is_away`, without that module's imports on every restore
        return node
    from zeish_kernel.cluster import client
    from zeish_kernel.cluster.records import Fetch, Ready, Refused

    pipe = await client.connect(runtime)
    try:
        await pipe.send(Fetch(node.id, host))
        answer = await pipe.receive()
    finally:
        pipe.close()
    if not isinstance(answer, Ready):
        raise answer.error if isinstance(answer, Refused) else client.lost(runtime)
    return await runtime.store.call(runtime.store.node, node.id)


async def whole(runtime: Runtime, node: Node) -> Node:
    """Like `bring_home`, but a failure also gives up the pin."""
    try:
        return await bring_home(runtime, node)
    except BaseException:
        await runtime.store.call(runtime.store.unpin, node)
        raise
