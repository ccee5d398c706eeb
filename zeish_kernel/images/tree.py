"""A root filesystem in memory, made by stacking tar layers.

Names are resolved against the tree and never against the host, so no layer can reach outside it.
File contents stay in the layers' files until the tree is written out.
"""

from __future__ import annotations

import bz2
import gzip
import lzma
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, Any

import zstandard

from zeish_kernel.errors import ImageError
from zeish_kernel.images import stopping

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_XATTR = "SCHILY.xattr."
_MAX_LINKS = 40
_MAX_DEPTH = 256


@dataclass(frozen=True)
class Extent:
    """Where a file's bytes are."""

    file: Path
    offset: int
    size: int

    def chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            left = self.size
            while left:
                stopping.check()
                chunk = stream.read(min(left, 1 << 20))
                if not chunk:
                    raise ImageError("A layer ends in the middle of a file", "fetch or save the image again")
                left -= len(chunk)
                yield chunk


@dataclass(eq=False)
class Node:
    """An inode. Hard links are one node under several names."""

    kind: int
    """One of `stat.S_IFDIR`, `S_IFREG`, `S_IFLNK` and `S_IFIFO`."""
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    content: Extent | None = None
    target: str = ""
    xattrs: dict[str, str] = field(default_factory=dict)
    children: dict[str, Node] = field(default_factory=dict)

    @property
    def is_folder(self) -> bool:
        return self.kind == stat.S_IFDIR


class Tree:
    def __init__(self, root: Node | None = None) -> None:
        self.root = root or Node(stat.S_IFDIR)

    def apply(self, layer: Path, *, several: bool = False) -> None:
        """Stack an uncompressed tar on top, or `several` in one file. It must stay while the tree is in use."""
        if not layer.stat().st_size:  # as some builders write a step that changed nothing
            return
        try:
            with tarfile.open(layer, "r:", ignore_zeros=several) as archive:
                members = [(_parts(member.name), member) for member in archive]
                # Whiteouts hide lower layers only, wherever they stand in this one.
                for parts, _ in members:
                    if parts and parts[-1].startswith(_WHITEOUT):
                        self._white_out(parts)
                for number, (parts, member) in enumerate(members):
                    if not parts or any(part.startswith(_WHITEOUT) for part in parts):
                        continue
                    if member.islnk():
                        self.link(member.name, member.linkname)
                    elif not (member.ischr() or member.isblk()):  # The guest's /dev is a devtmpfs.
                        self.put(member.name, _node(archive, member, layer, number))
        except tarfile.TarError as error:
            raise ImageError(
                f"A layer is not a valid tar ({error})", "fetch or save the image again"
            ) from error

    def put(self, path: str, node: Node) -> None:
        """Add or replace an entry. A folder put over a folder keeps what is in it."""
        *parents, name = _parts(path)
        folder = self._resolve(parents, make=True)
        if folder is None or not folder.is_folder:
            raise ImageError(f"The image puts {path!r} under something that is no folder", "rebuild it")
        old = folder.children.get(name)
        if old and old.is_folder and node.is_folder:
            node.children = old.children
        folder.children[name] = node

    def link(self, path: str, existing: str) -> None:
        node = self.get(existing, follow=False)
        if node is None or node.is_folder:
            raise ImageError(
                f"The image links {path!r} to {existing!r}, which is no file in it", "rebuild it"
            )
        self.put(path, node)

    def get(self, path: str, *, follow: bool = True) -> Node | None:
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if follow or not parts:
            return self._resolve(parts)
        folder = self._resolve(parts[:-1])
        return folder.children.get(parts[-1]) if folder else None

    def real(self, path: str) -> str:
        """The relative path with no link in it that this one leads to, whether or not anything is there."""
        trail = self._trail(path.split("/"))
        if trail is None:
            raise ImageError(f"{path!r} lies under something that is no folder", "correct the path")
        return "/".join(name for name, _ in trail[1:])

    def part(self, paths: Iterable[str]) -> Tree:
        """A layer with those of these real paths that exist, and the folders above them."""
        part = Tree()
        for path in paths:
            ours, theirs = self.root, part.root
            for name in _parts(path):
                if name not in ours.children:
                    break
                ours = ours.children[name]
                if name not in theirs.children:
                    theirs.children[name] = replace(ours, children={}) if ours.is_folder else ours
                theirs = theirs.children[name]
        return part

    def hide(self, path: str) -> None:
        """Make this layer delete what lower ones have there."""
        folder, _, name = path.rpartition("/")
        self.put(f"{folder}/{_WHITEOUT}{name}", Node(stat.S_IFREG, 0))

    def read(self, path: str) -> bytes | None:
        node = self.get(path)
        return b"".join(node.content.chunks()) if node and node.content else None

    def walk(self) -> Iterator[tuple[str, Node]]:
        """Every entry under its real relative path, each folder before its contents."""
        pending = [("", self.root)]
        while pending:
            prefix, folder = pending.pop()
            for name, node in sorted(folder.children.items()):
                yield prefix + name, node
                if node.is_folder:
                    pending.append((f"{prefix}{name}/", node))

    def write_tar(self, out: IO[bytes]) -> None:
        """One flat tar, in which no entry lies under a symbolic link."""
        first_names: dict[Node, str] = {}
        for path, node in self.walk():
            info = tarfile.TarInfo(path)
            info.mode, info.uid, info.gid, info.mtime = node.mode, node.uid, node.gid, node.mtime
            if (first := first_names.setdefault(node, path)) != path:
                info.type, info.linkname = tarfile.LNKTYPE, first
            else:
                info.type, info.linkname = _TAR_TYPES[node.kind], node.target
                info.size = node.content.size if node.content else 0
                info.pax_headers = {_XATTR + key: value for key, value in node.xattrs.items()}
            out.write(info.tobuf(tarfile.PAX_FORMAT if info.pax_headers else tarfile.GNU_FORMAT))
            if info.size and node.content:
                out.writelines(node.content.chunks())
                out.write(bytes(-info.size % tarfile.BLOCKSIZE))
        out.write(bytes(2 * tarfile.BLOCKSIZE))

    def _white_out(self, parts: list[str]) -> None:
        # Links are not followed: this layer may be replacing a lower link with a folder of that name.
        folder = self.root
        for part in parts[:-1]:
            if part not in folder.children:
                return
            folder = folder.children[part]
        if parts[-1] == _OPAQUE:
            folder.children.clear()
        else:
            folder.children.pop(parts[-1].removeprefix(_WHITEOUT), None)

    def _resolve(self, parts: list[str], *, make: bool = False) -> Node | None:
        trail = self._trail(parts)
        if trail is None:
            return None
        for (_, folder), (name, node) in pairwise(trail):
            if name not in folder.children:
                if not make:
                    return None
                folder.children[name] = node
        return trail[-1][1]

    def _trail(self, parts: list[str]) -> list[tuple[str, Node]] | None:
        """Follow a path as a process chrooted in the tree would. A new folder stands in for what is missing."""
        trail, pending, links = [("", self.root)], parts[::-1], 0
        while pending:
            part, folder = pending.pop(), trail[-1][1]
            if not folder.is_folder or len(trail) > _MAX_DEPTH:
                return None
            if part == "..":
                trail = trail[:-1] or trail
            elif part not in ("", "."):
                node = folder.children.get(part) or Node(stat.S_IFDIR)
                if node.kind != stat.S_IFLNK:
                    trail.append((part, node))
                    continue
                if (links := links + 1) > _MAX_LINKS:
                    return None
                if node.target.startswith("/"):
                    trail = trail[:1]
                pending += node.target.split("/")[::-1]
        return trail


def check_storable(path: str) -> None:
    if path.rpartition("/")[2].startswith(_WHITEOUT):
        raise ImageError(f"An image can't hold {path!r}, as `{_WHITEOUT}` marks a deletion", "rename it")


def lineage(path: str) -> list[str]:
    """`a`, `a/b` and `a/b/c` for the last of those."""
    return list(accumulate(_parts(path), "{}/{}".format))


def decompress(source: IO[bytes], out: Path) -> None:
    """Write a seekable gzip, zstd, xz, bzip2 or plain stream to `out`, going by its first bytes."""
    magic = source.read(6)
    source.seek(0)
    reader: Any = source
    if magic.startswith(b"\x1f\x8b"):
        reader = gzip.GzipFile(fileobj=source)
    elif magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
        reader = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True, closefd=False)
    elif magic.startswith(b"BZh"):
        reader = bz2.BZ2File(source)
    elif magic == b"\xfd7zXZ\0":
        reader = lzma.LZMAFile(source)  # noqa: SIM115 (it owns nothing but `source`)
    try:
        with out.open("wb") as sink:
            shutil.copyfileobj(reader, sink, 1 << 20)
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise ImageError(f"A layer can't be unpacked ({error})", "fetch or save the image again") from error


_TAR_TYPES = {
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def _parts(name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in name:
        raise ImageError(f"A layer holds {name!r}, which points outside the image", "don't use this image")
    return parts


def _node(archive: tarfile.TarFile, member: tarfile.TarInfo, layer: Path, number: int) -> Node:
    kind = next((kind for kind, code in _TAR_TYPES.items() if code == member.type), stat.S_IFREG)
    # squashfs keeps whole, unsigned seconds. Cutting the fraction as Python does keeps .pyc files valid.
    node = Node(kind, member.mode & 0o7777, member.uid, member.gid, min(max(int(member.mtime), 0), 2**32 - 1))
    node.xattrs = {
        key.removeprefix(_XATTR): value
        for key, value in member.pax_headers.items()
        if key.startswith((f"{_XATTR}user.", f"{_XATTR}security.capability"))
    }
    if kind == stat.S_IFLNK:
        node.target = member.linkname
    elif member.issparse() and (holed := archive.extractfile(member)):
        whole = layer.with_name(f"{layer.name}.{number}")
        with whole.open("wb") as sink:
            shutil.copyfileobj(holed, sink)
        node.content = Extent(whole, 0, member.size)
    elif kind == stat.S_IFREG:
        node.content = Extent(layer, member.offset_data, member.size)
    return node
