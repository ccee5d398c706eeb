"""What COPY, ADD and WORKDIR do to a tree."""

import posixpath
import re
import stat
import tarfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from e2b_dockerfile_utils import PatternMatcher

from zeish_kernel.errors import ImageError
from zeish_kernel.images.build.build_env import SYSTEM_FOLDERS
from zeish_kernel.images.tree import Node, Tree, check_storable, decompress, lineage

_CLAUSE = re.compile(r"([ugoa]*)([-+=])([rwxXst]*)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "X": 0o111, "s": 0o6000, "t": 0o1000}
_ARCHIVE_MAGIC = re.compile(rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|.{257}ustar", re.DOTALL)


@dataclass
class Copy:
    tree: Tree
    owner: tuple[int, int] | None = None
    chmod: str | None = None
    excluded: PatternMatcher | None = None
    written: list[str] = field(default_factory=list)
    """The real paths of what has been put into the tree."""
    _copies: dict[Node, Node] = field(default_factory=dict)

    def make_folder(self, path: str) -> str:
        """With those above it. Returns its real path."""
        real = self.tree.real(path)
        for each in lineage(real):
            if (node := self.tree.get(each)) is None:
                self._put(each, Node(stat.S_IFDIR, 0o755, *self.owner or (0, 0), int(time.time())))
            elif not node.is_folder:
                raise ImageError(f"/{each} is not a folder", "choose another path")
        return real

    def place(self, sources: list[tuple[str, Node]], target: str) -> None:
        """A folder's contents go into `target`. A file does if that is a folder or ends in a slash."""
        there = self.tree.get(target)
        into = (
            target.endswith("/") or (there and there.is_folder) or any(node.is_folder for _, node in sources)
        )
        if len(sources) > 1 and not into:
            raise ImageError(f"Several files can't all become {target}", "end a folder's name with a slash")
        for name, node in sources:
            if node.is_folder:
                self._merge(node, self.make_folder(target))
            elif not (self.excluded and self.excluded.matches(name)):
                path = f"{target}/{name}" if into else self.tree.real(target)
                folder, _, name = path.rpartition("/")
                self._put(posixpath.join(self.make_folder(folder), name), self._copy(node))

    def _merge(self, source: Node, target: str) -> None:
        pending = [(source, "", target)]
        while pending:
            folder, prefix, real = pending.pop()
            for name, node in folder.children.items():
                if self.excluded and self.excluded.matches(prefix + name):
                    continue
                path = posixpath.join(real, name)
                # As /lib often is, where a source has a folder of that name.
                if node.is_folder and (there := self.tree.get(path)) and there.is_folder:
                    path = self.tree.real(path)
                if path:
                    self._put(path, self._copy(node))
                if node.is_folder:
                    pending.append((node, f"{prefix}{name}/", path))

    def _copy(self, node: Node) -> Node:
        """Names that share a node share its copy, so hard links stay."""
        if node.is_folder or node not in self._copies:
            uid, gid = self.owner or (node.uid, node.gid)
            mode = changed_mode(node, self.chmod) if self.chmod and node.kind != stat.S_IFLNK else node.mode
            self._copies[node] = Node(
                node.kind, mode, uid, gid, node.mtime, node.content, node.target, node.xattrs
            )
        return self._copies[node]

    def _put(self, path: str, node: Node) -> None:
        if path.partition("/")[0] in SYSTEM_FOLDERS:
            return
        if (old := self.tree.get(path, follow=False)) and old.is_folder and not node.is_folder:
            raise ImageError(f"A file can't replace the folder /{path}", "remove that first")
        check_storable(path)
        self.tree.put(path, node)
        self.written.append(path)


def changed_mode(node: Node, chmod: str) -> int:
    if re.fullmatch(r"0*[0-7]{1,4}", chmod):
        return int(chmod, 8)
    mode = node.mode
    for text in chmod.split(","):
        if not (clause := _CLAUSE.fullmatch(text)):
            raise ImageError(f"{chmod!r} is no mode", "give one such as 755 or u+x")
        who, sign, letters = clause.groups()
        mask = bits = 0
        for letter in who or "a":
            mask |= _WHO[letter]
        for letter in letters if node.is_folder or mode & 0o111 else letters.replace("X", ""):
            bits |= _BITS[letter] & mask
        mode = {"+": mode | bits, "-": mode & ~bits, "=": mode & ~mask | bits}[sign]
    return mode


def unpacked(node: Node, plain: Path) -> Node:
    """The contents of a tar in the context, decompressed into `plain`. Any other entry stays as it is."""
    start = next(node.content.chunks(), b"") if node.content else b""
    if not node.content or not _ARCHIVE_MAGIC.match(start):
        return node
    try:
        with node.content.file.open("rb") as stream:
            decompress(stream, plain)
        with tarfile.open(plain, "r:") as archive:
            if archive.next() is None:
                return node
    except tarfile.ReadError:
        return node
    except ImageError as error:
        raise ImageError(
            f"{node.content.file.name} is a damaged archive", "replace it, or use COPY"
        ) from error
    tree = Tree()
    tree.apply(plain)
    return tree.root
