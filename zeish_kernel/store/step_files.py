"""What a scope's steps showed and read, as files of JSON. Any of them may be gone, which costs no machine's state."""

from __future__ import annotations

import contextlib
import json
import os
import time
from hashlib import sha256
from pathlib import Path
from typing import Any

from zeish_kernel.store.store import Store

MOST_BYTES = 128 << 20
"""For each scope."""
_SECONDS = 30 * 24 * 3600
_LEAST_BYTES = 16 << 10


class StepFiles:
    """Only `write` and `read` may be called on an event loop."""

    def __init__(self, store: Store, scope: str) -> None:
        self._store = store
        self._folder = store.folder / "steps" / _digest(scope)
        self._untrimmed = MOST_BYTES

    async def write(self, name: str, value: Any) -> None:
        with contextlib.suppress(OSError):
            await self._store.call(self._write, name, value)

    def _write(self, name: str, value: Any) -> None:
        path, draft = self._folder / _digest(name), self._store.scratch()
        try:
            self._store.home.folder("store", "steps", self._folder.name)
            self._untrimmed += max(draft.write_text(json.dumps(value)), _LEAST_BYTES)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        if self._untrimmed > MOST_BYTES // 16:
            self._untrimmed = 0
            _trim(self._folder, MOST_BYTES * 15 // 16)

    async def read(self, name: str) -> Any:
        """None if it is gone. Reading it keeps it for longer."""
        path = self._folder / _digest(name)
        with contextlib.suppress(OSError, ValueError):
            os.utime(path)
            return await self._store.call(lambda: json.loads(path.read_bytes()))
        return None


def _digest(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def trim(store: Store, most: int = MOST_BYTES) -> None:
    for folder in store.folder.glob("steps/*"):
        _trim(folder, most)
        with contextlib.suppress(OSError):
            folder.rmdir()


def _trim(folder: Path, room: int) -> None:
    with contextlib.suppress(FileNotFoundError):  # another process is at it
        found = [(path.stat(), path) for path in folder.iterdir()]
        for status, path in sorted(found, key=lambda one: -one[0].st_mtime):
            room -= max(status.st_size, _LEAST_BYTES)
            if room < 0 or status.st_mtime < time.time() - _SECONDS:
                path.unlink()
