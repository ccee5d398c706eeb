"""A tree as a host folder, and back."""

import os
import stat
from pathlib import Path

from zeish_kernel.images.tree import Extent, Node, Tree


def write(tree: Tree, folder: Path) -> None:
    """Unpack into a new folder. A tree has no entry under a link, so nothing lands outside."""
    folder.mkdir()
    first_paths: dict[Node, str] = {}
    for name, node in tree.walk():
        path = f"{folder}/{name}"
        if (first := first_paths.setdefault(node, path)) != path:
            os.link(first, path, follow_symlinks=False)
        elif node.is_folder:
            os.mkdir(path)
        elif node.content:
            with open(path, "xb") as out:
                out.writelines(node.content.chunks())
        elif node.kind == stat.S_IFLNK:
            os.symlink(node.target, path)
        else:
            os.mkfifo(path)
    # Contents come before their folder, which may be read-only.
    for node, path in reversed(first_paths.items()):
        os.utime(path, (node.mtime, node.mtime), follow_symlinks=False)
        if node.kind != stat.S_IFLNK:
            os.chmod(path, node.mode)


def read(folder: Path, before: Tree) -> Tree:
    """The tree in a folder that no process is changing.

    One user owns all of the folder, so owners come from `before`. A new entry takes its folder's
    owner, so that what is installed into a user's home is theirs.
    """
    tree = Tree()
    inodes: dict[int, Node] = {}
    folder.chmod(0o700)
    pending: list[tuple[str, Node, Node | None]] = [(str(folder), tree.root, before.root)]
    while pending:
        path, parent, old_parent = pending.pop()
        for entry in list(os.scandir(path)):
            status = entry.stat(follow_symlinks=False)
            kind, mode = stat.S_IFMT(status.st_mode), stat.S_IMODE(status.st_mode)
            if kind not in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO):
                continue
            old = old_parent.children.get(entry.name) if old_parent else None
            owner = old or parent
            node = Node(kind, mode, owner.uid, owner.gid, min(max(int(status.st_mtime), 0), 2**32 - 1))
            node = parent.children[entry.name] = inodes.setdefault(status.st_ino, node)
            if old and old.mtime == node.mtime:
                node.xattrs = old.xattrs
            if kind == stat.S_IFLNK:
                node.target = os.readlink(entry.path)
            elif kind == stat.S_IFDIR:
                os.chmod(entry.path, 0o700)
                pending.append((entry.path, node, old))
            elif kind == stat.S_IFREG:
                if not mode & stat.S_IRUSR:
                    os.chmod(entry.path, 0o400)
                node.content = Extent(Path(entry.path), 0, status.st_size)
    return tree
