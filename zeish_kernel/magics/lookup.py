"""Finds the snapshot that a magic names, or says what may have been meant."""

import difflib
import shlex

from zeish_kernel.cluster import kept
from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.session import Session
from zeish_kernel.store import names, scopes
from zeish_kernel.store.records import Node


async def snapshot_named(session: Session, cell: Cell, name: str) -> Node:
    """The pinned node. A clone that was kept on a cluster's node is brought home, unless the user interrupts."""
    try:
        node = await session.timeline.resolve(name)
    except SnapshotNotFound as error:
        await _point_to_other_notebook(session, name)
        raise SnapshotNotFound(error.cause, await _guess(session, name) or error.cure) from None
    return node if node.disk else await cell.interruptibly(kept.whole(session.runtime, node))


async def _guess(session: Session, name: str) -> str:
    store = session.runtime.store
    known = await store.call(names.listed, store, session.timeline.scope)
    if name.isdecimal() and len(name) < 6:
        snapshot = f"`%restore snap-{name}`, " * (f"snap-{name}" in known)
        return f"did you mean {snapshot}`%undo {name}` ({name} back), or `%undo --to {name}` (to before cell [{name}])?"
    close = " or ".join(f"`{other}`" for other in difflib.get_close_matches(name, known, 2))
    return f"did you mean {close}?" if close and name.partition("~")[0] not in known else ""


async def _point_to_other_notebook(session: Session, name: str) -> None:
    """As after Save As. The host says it, since an error would tell the guest of other notebooks."""
    store, notebook = session.runtime.store, session.runtime.notebook
    if not notebook or not (
        others := await store.call(scopes.with_name, store, name, session.timeline.scope)
    ):
        return
    other = min(others, key=lambda path: path.parent != notebook.resolve().parent)
    session.default.say(
        f"{other.name} has a snapshot {name!r}: a copy of a notebook doesn't share the original's. To move them all "
        f"here, run this in a terminal: zeish snapshots mv {shlex.quote(str(other))} {shlex.quote(str(notebook))}"
    )
