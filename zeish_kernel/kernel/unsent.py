"""A kernel that ends before its files are out leaves its disk under a name, for its notebook's next kernel."""

from __future__ import annotations

from zeish_kernel.errors import SnapshotNotFound, ZeishError
from zeish_kernel.kernel import origins
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store
from zeish_kernel.workspace import Workspace

_PREFIX = "unsent-files-"


def _name(disk: Node) -> str:
    """It ends in its own snapshot's id, so no name that a user has chosen is taken for one."""
    return _PREFIX + disk.id[: names.SHORT_ID]


def keep(store: Store, scope: str, disk: Ref) -> None:
    """A name never expires."""
    if node := names.target(store, disk):
        names.add(store, Ref(scope, "name", _name(node)), node.id)
        store.unpin(node)


def drop(store: Store, scope: str, disk: Node) -> None:
    names.drop(store, Ref(scope, "name", _name(disk)))


async def bring_out(runtime: Runtime, workspace: Workspace, scope: str, but_for: Node | None = None) -> None:
    """`but_for` is a disk that this kernel is to go on from."""
    store = runtime.store
    listed = await store.call(names.listed, store, scope) if workspace.in_use else []
    for name in reversed([name for name in listed if name.startswith(_PREFIX)]):
        why = "See above for why"
        try:
            async with store.releasing(await store.acquire(names.resolve, store, scope, name)) as node:
                if name != _name(node) or (but_for and but_for.id == node.id):
                    continue
                runtime.progress("Bringing out the last kernel's files")
                machine = (await origins.boot(runtime, workspace, node, "recover")).machine
                try:
                    if await workspace.sync(machine):
                        await store.call(drop, store, scope, node)
                        continue
                finally:
                    await machine.stop()
        except SnapshotNotFound:  # another kernel has seen to it
            continue
        except ZeishError as error:
            why = error.cause
        runtime.notify(
            f"An earlier kernel's last files are not all out. {why}. The next kernel tries again, unless you run "
            f"`%snapshots rm {name}`. `zeish snapshots files {name} FOLDER` gives its whole disk."
        )
