"""The store's immutable files: layers and attachments. Each has its checksum in its name.

The checksum is XXH3, 128 bits. One that starts with `h` takes the first 4 KiB last, as a memory layer is written.
One that starts with `s` is a flat layer's, and takes only the pages that aren't zeros, each after its offset.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from zeish_kernel.base.locks import try_lock
from zeish_kernel.base.stamps import Stamps
from zeish_kernel.errors import SnapshotDamaged
from zeish_kernel.store.layer import data_extents

HEADER_LAST, FLAT = "h", "s"
_HEADER = _PAGE = 4096


class Sealed(NamedTuple):
    """A finished file that is ready to be moved in."""

    path: Path
    checksum: str


def checksum(path: Path, *, header_last: bool = False) -> str:
    from xxhash import xxh3_128

    # A VMM may have swapped its file for a link or a pipe.
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
        header = file.read(_HEADER * header_last)
        digest = hashlib.file_digest(file, xxh3_128)
    digest.update(header)
    return HEADER_LAST * header_last + digest.hexdigest()


def flat_checksum(path: Path) -> str:
    from xxhash import xxh3_128

    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
        digest, zeros, at = xxh3_128(b"%d" % os.fstat(file.fileno()).st_size), bytes(_PAGE), 0
        for start, end in data_extents(file.fileno()):
            at = max(at, start - start % _PAGE)
            while at < end:
                if (page := os.pread(file.fileno(), _PAGE, at)) != zeros:
                    digest.update(at.to_bytes(8) + page)
                at += _PAGE
    return FLAT + digest.hexdigest()


def is_flat(name: str) -> bool:
    return name.partition(".")[2].startswith(FLAT)


def seal(path: Path) -> Sealed:
    """This reads the whole file, so do it before taking the store's lock."""
    return Sealed(path, checksum(path))


def named_checksum(path: Path) -> str:
    return path.suffix[1:]


def admit(stamps: Stamps, file: Sealed, folder: Path) -> tuple[str, int]:
    """Move a file in, inside the transaction that will name it. Returns its name and its size on disk."""
    path = folder / f"{os.urandom(8).hex()}.{file.checksum}"
    # Outside a jail, a QEMU before 8.2 opens even a private map's file for writing.
    file.path.chmod(0o600 if file.checksum.startswith(FLAT) else 0o400)
    size = file.path.stat().st_blocks * 512
    file.path.rename(path)
    stamps.put(path, file.checksum)
    return path.name, size


def is_whole(stamps: Stamps, path: Path, expected: str = "") -> bool:
    """By the checksum in its name, unless it is a link that has another."""
    expected = expected or named_checksum(path)
    take = (
        flat_checksum
        if expected.startswith(FLAT)
        else partial(checksum, header_last=expected.startswith(HEADER_LAST))
    )
    return stamps.verify(path, expected, lambda path: take(path) == expected)


def verify(stamps: Stamps, path: Path) -> None:
    if not is_whole(stamps, path):
        raise damaged(f"The stored file {path} is {'damaged' if path.exists() else 'missing'}")


def damaged(cause: str) -> SnapshotDamaged:
    return SnapshotDamaged(cause, "`zeish check --repair` mends what it can, and lists what is affected")


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """No file that the database names from now on is deleted until the block ends."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH)
        yield
    finally:
        os.close(fd)


def readers_gone(folder: Path, *, wait: bool) -> bool:
    """Whether all who began `reading` before this call have finished."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        if wait:
            fcntl.flock(fd, fcntl.LOCK_EX)
        return try_lock(fd)
    finally:
        os.close(fd)
