"""A cold memory layer: its pages in zstd frames of 1 MiB.

The file is a header page, the frames, then the index as in `pages.py`, then where each frame begins and the last ends.
The index gives offsets as if the pages were plain. A frame's first byte says whether its bytes were shuffled.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import zstandard

from zeish_kernel.store.layer import Index
from zeish_kernel.store.pages import COMPRESSED, HEADER, PAGE

FRAME = 1 << 20
_WORD = 8


def write(path: Path, index: Index, frames: Iterable[bytes]) -> None:
    """`frames` hold the pages that aren't zeros, in the order of the index."""
    compressor, bounds = zstandard.ZstdCompressor(3), [PAGE]
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.seek(PAGE)
        for frame in frames:
            # In a column of numbers, the like bytes of neighbours are alike. In text and objects they aren't.
            shuffled = np.frombuffer(frame, np.uint8).reshape(-1, _WORD).T.tobytes()
            both = b"\0" + compressor.compress(frame), b"\1" + compressor.compress(shuffled)
            bounds.append(bounds[-1] + file.write(min(both, key=len)))
        has_content = index.offsets != 0
        offsets = np.cumsum(has_content) * PAGE * has_content
        file.write(np.concatenate([index.blocks, offsets, bounds]).astype("<i8").tobytes())
        file.seek(0)
        file.write(HEADER.pack(COMPRESSED, len(offsets), bounds[-1]))


class Reader:
    """It keeps the last frame, as a layer is read in order."""

    def __init__(self, index: Index) -> None:
        assert index.frames is not None
        self._bounds = index.frames
        self._last = -1, b""

    def read(self, fd: int, size: int, offset: int) -> bytes:
        start, end = offset - PAGE, offset - PAGE + size
        return b"".join(
            self._frame(fd, number)[max(start - number * FRAME, 0) : end - number * FRAME]
            for number in range(start // FRAME, -(-end // FRAME))
        )

    def _frame(self, fd: int, number: int) -> bytes:
        if self._last[0] != number:
            start, end = map(int, self._bounds[number : number + 2])
            stored = os.pread(fd, end - start, start)
            frame = zstandard.decompress(stored[1:])
            if stored[0]:
                frame = np.frombuffer(frame, np.uint8).reshape(_WORD, -1).T.tobytes()
            self._last = number, frame
        return self._last[1]
