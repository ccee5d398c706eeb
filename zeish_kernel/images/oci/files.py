"""The files of a saved image, in a folder or in an archive, and the checks on their digests."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zeish_kernel.errors import ImageError
from zeish_kernel.images.tree import Extent, Tree, decompress

Files = Callable[[str], Extent | None]
"""Finds a file by its relative name."""

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_MAX_JSON = 16 << 20


class DigestMismatch(ImageError):
    """Bytes are not those that their digest names."""

    def __init__(self, digest: str, file: Path) -> None:
        super().__init__(f"{digest[:19]} doesn't match its digest: fetch or save the image again.")
        self.file = file


def in_folder(folder: Path, blobs: Path | None = None) -> Files:
    """`blobs` stands in for the layout's own folder of that name."""

    def find(name: str) -> Extent | None:
        shared = blobs is not None and name.startswith("blobs/")
        root = blobs if blobs and shared else folder
        file = (root / (name.removeprefix("blobs/") if shared else name)).resolve()
        # A link in a stranger's folder must not bring a host file into the image.
        if file.is_relative_to(root.resolve()) and file.is_file():
            return Extent(file, 0, file.stat().st_size)
        return None

    return find


def in_archive(archive: Path, scratch: Path) -> Files:
    tree = Tree()
    with archive.open("rb") as stream:
        if stream.read(262)[257:] != b"ustar":
            stream.seek(0)
            archive = scratch / "archive.tar"
            decompress(stream, archive)
    tree.apply(archive)
    return lambda name: node.content if (node := tree.get(name)) else None


def named(files: Files, name: str) -> Extent:
    found = files(name)
    if found is None:
        raise ImageError(f"The image lacks its file {name[:90]!r}", "fetch or save it again")
    return found


def blob_name(digest: str) -> str:
    if not _DIGEST.fullmatch(digest):
        raise ImageError(f"The image has the malformed digest {digest[:90]!r}", "fetch or save it again")
    return f"blobs/{digest.replace(':', '/')}"


def blob(files: Files, descriptor: dict[str, Any]) -> Extent:
    """What an OCI descriptor points at, checked."""
    found = named(files, blob_name(descriptor["digest"]))
    if found.size != descriptor["size"]:
        raise DigestMismatch(descriptor["digest"], found.file)
    check(found, descriptor["digest"])
    return found


def check(content: Extent, digest: str) -> None:
    _, algorithm, expected = blob_name(digest).split("/")
    state = hashlib.new(algorithm)
    for chunk in content.chunks():
        state.update(chunk)
    if state.hexdigest() != expected:
        raise DigestMismatch(digest, content.file)


def parsed(content: Extent) -> Any:
    if content.size > _MAX_JSON:
        raise ValueError("a manifest is too large")
    return json.loads(b"".join(content.chunks()))
