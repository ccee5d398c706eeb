"""Finds the snapshot that a magic names."""

from zeish_kernel.cluster import kept
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.session import Session
from zeish_kernel.store.records import Node


async def snapshot_named(session: Session, cell: Cell, name: str) -> Node:
    """The pinned node. A clone that was kept on a cluster's node is brought home, unless the user interrupts."""
    node = await session.timeline.resolve(name)
    return node if node.disk else await cell.interruptibly(kept.whole(session.runtime, node))
