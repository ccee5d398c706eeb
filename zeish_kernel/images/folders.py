"""A tree as a host folder, and back. One user owns all of the folder, so the owners are kept beside it.

No process may be changing a folder while it is read or written.
"""

import os
import shutil
import stat
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from zeish_kernel.images.owners.table import Owners, owner_of, record
from zeish_kernel.images.tree import Extent, Node, Tree, lineage

Listing = dict[str, tuple[Hashable, Hashable]]
"""For each path, its inode and something that changes when it does."""
KINDS = (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO)


def write(tree: Tree, folder: Path, owners: Owners | None = None) -> None:
    """Unpack over what is there. A link gives way to a folder, so nothing lands outside."""
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    first_paths: dict[Node, str] = {}
    for name, node in tree.walk():
        path = f"{folder}/{name}"
        if os.path.islink(path) or (os.path.lexists(path) and not os.path.isdir(path)):
            os.unlink(path)
        if (first := first_paths.setdefault(node, path)) != path:
            os.link(first, path, follow_symlinks=False)
        elif node.is_folder:
            os.makedirs(path, exist_ok=True)
            os.chmod(path, 0o700)
        elif node.kind == stat.S_IFREG:
            with open(path, "xb") as out:
                out.writelines(node.content.chunks() if node.content else ())
        elif node.kind == stat.S_IFLNK:
            os.symlink(node.target, path)
        else:
            os.mkfifo(path)
    # Contents come before their folder, which may be read-only.
    for node, path in reversed(first_paths.items()):
        if owners is not None:
            record(owners, os.lstat(path), node.uid, node.gid)
        os.utime(path, (node.mtime, node.mtime), follow_symlinks=False)
        if node.kind != stat.S_IFLNK:
            os.chmod(path, node.mode)


def listing(folder: Path, owners: Owners) -> Listing:
    found: Listing = {}
    pending = [""]
    with ExitStack() as stack:
        while pending:
            prefix = pending.pop()
            _open_up(f"{folder}/{prefix}", stack)
            for entry in list(os.scandir(f"{folder}/{prefix}")):
                file = entry.stat(follow_symlinks=False)
                if is_folder := stat.S_ISDIR(file.st_mode):
                    pending.append(f"{prefix}{entry.name}/")
                if stat.S_IFMT(file.st_mode) in KINDS:
                    # Opening a folder up changes its ctime.
                    times = file.st_mtime_ns, 0 if is_folder else file.st_ctime_ns
                    found[prefix + entry.name] = (
                        (file.st_dev, file.st_ino),
                        (file.st_mode, times, owner_of(owners, file)),
                    )
    return found


@contextmanager
def read(folder: Path, paths: list[str], owners: Owners) -> Iterator[Tree]:
    """The entries at these listed paths, each of which comes after its folder."""
    tree = Tree()
    with ExitStack() as stack:
        _open_up(str(folder), stack)
        for path in paths:
            tree.put(path, node := node_at(f"{folder}/{path}", owners))
            if node.is_folder or node.content:
                _open_up(f"{folder}/{path}", stack)
        yield tree


def node_at(path: str, owners: Owners) -> Node:
    """One entry, without a folder's contents."""
    file = os.lstat(path)
    mtime = min(max(int(file.st_mtime), 0), 2**32 - 1)
    node = Node(stat.S_IFMT(file.st_mode), stat.S_IMODE(file.st_mode), *owner_of(owners, file), mtime)
    if node.kind == stat.S_IFLNK:
        node.target = os.readlink(path)
    elif node.kind == stat.S_IFREG:
        node.content = Extent(Path(path), 0, file.st_size)
    return node


def remove(folder: Path, path: str) -> None:
    """Delete a listed path, with all that it holds."""
    with ExitStack() as stack:
        for parent in ("", *lineage(path)[:-1]):
            _open_up(f"{folder}/{parent}", stack)
        if stat.S_ISDIR((folder / path).lstat().st_mode):
            unlock(folder / path)
            shutil.rmtree(folder / path)
        else:
            (folder / path).unlink()


def unlock(folder: Path) -> None:
    """Images hold read-only folders, which a user who isn't root can't empty."""
    folder.chmod(0o700)
    for parent, children, _ in os.walk(folder):
        for child in children:
            if not os.path.islink(path := os.path.join(parent, child)):
                os.chmod(path, 0o700)


def _open_up(path: str, until: ExitStack) -> None:
    mode = os.stat(path).st_mode
    needed = stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR
    if mode & needed != needed:
        os.chmod(path, mode | needed)
        until.callback(os.chmod, path, mode)
