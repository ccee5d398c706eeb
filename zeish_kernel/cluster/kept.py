"""A clone that was kept on a node stays there until somebody needs its snapshot."""

from __future__ import annotations

from zeish_kernel.cluster import client
from zeish_kernel.cluster.records import Fetch, Ready, Refused
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import transfer
from zeish_kernel.store.records import Node


async def bring_home(runtime: Runtime, node: Node, host: str = "") -> Node:
    """A pinned node, with its content. After a failure or a cancel it is still away, and can be asked again."""
    if not transfer.is_away(node):
        return node
    pipe = await client.connect(runtime)
    try:
        await pipe.send(Fetch(node.id, host))
        answer = await pipe.receive()
    finally:
        pipe.close()
    if not isinstance(answer, Ready):
        raise answer.error if isinstance(answer, Refused) else client.lost(runtime)
    return runtime.store.node(node.id)
