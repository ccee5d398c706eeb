"""An archive's framing: a magic, a version, then one zstd frame of sized records that ends in their sha256."""

import hashlib
import struct
from typing import BinaryIO

import zstandard

from zeish_kernel.errors import SnapshotError

MAGIC = b"ZEISHARC"
FORMAT = 1
CHUNK = 4 << 20
_SIZE = struct.Struct("<Q")


class BadArchive(SnapshotError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The archive is refused, because {cause}", "export or copy it again. Nothing was imported"
        )


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        file.write(MAGIC + _SIZE.pack(FORMAT))
        self._stream = zstandard.ZstdCompressor(level=1, threads=-1).stream_writer(file, closefd=False)
        self._digest = hashlib.sha256()

    def record(self, data: bytes) -> None:
        for piece in (_SIZE.pack(len(data)), data):
            self._digest.update(piece)
            self._stream.write(piece)

    def finish(self) -> None:
        self._stream.write(self._digest.digest())
        self._stream.flush(zstandard.FLUSH_FRAME)


class Reader:
    def __init__(self, file: BinaryIO) -> None:
        opening = file.read(len(MAGIC) + _SIZE.size)
        if len(opening) < len(MAGIC) + _SIZE.size or not opening.startswith(MAGIC):
            raise BadArchive("`zeish export` didn't write it")
        if (version := _SIZE.unpack(opening[len(MAGIC) :])[0]) != FORMAT:
            raise SnapshotError(
                f"The archive has format {version}, and this release reads {FORMAT}", "upgrade it"
            )
        self._stream = zstandard.ZstdDecompressor().stream_reader(
            file, closefd=False, read_across_frames=True
        )
        self._digest = hashlib.sha256()

    def _read(self, size: int, *, exactly: bool = True) -> bytes:
        pieces = []
        try:
            while size and (piece := self._stream.read(min(size, CHUNK))):
                pieces.append(piece)
                size -= len(piece)
        except zstandard.ZstdError:
            raise BadArchive("it is corrupt") from None
        if size and exactly:
            raise BadArchive("it is cut short")
        return b"".join(pieces)

    def record(self, limit: int) -> bytes:
        head = self._read(_SIZE.size)
        if (size := _SIZE.unpack(head)[0]) > limit:
            raise BadArchive("it is corrupt")
        data = self._read(size)
        self._digest.update(head)
        self._digest.update(data)
        return data

    def finish(self) -> None:
        if self._read(self._digest.digest_size) != self._digest.digest() or self._read(1, exactly=False):
            raise BadArchive("its checksum is wrong")
