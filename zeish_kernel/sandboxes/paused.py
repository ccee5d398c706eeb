"""Paused sandboxes. Each is a held snapshot and a small file, so it outlives the process that paused it."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.api.exceptions import SandboxException
from zeish_kernel.api.operations import adapter
from zeish_kernel.api.records import SandboxInfo
from zeish_kernel.base.locks import try_lock
from zeish_kernel.sandboxes.box import Origin
from zeish_kernel.store import names
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store

FORMAT = 1
PREFIX = "paused:"


@dataclass
class Paused:
    info: SandboxInfo
    origin: Origin
    format: int = FORMAT

    @property
    def ref(self) -> Ref:
        return Ref(self.origin.scope, "held", PREFIX + self.info.sandbox_id)


class PausedSandboxes:
    def __init__(self, store: Store, realm: str) -> None:
        self._store = store
        self._folder = store.home.folder("paused", realm)

    def _path(self, sandbox_id: str) -> Path:
        return self._folder / f"{sandbox_id}.json"

    def put(self, paused: Paused) -> None:
        draft = self._store.scratch()
        with self._store.needing_room():
            draft.write_bytes(adapter(Paused).dump_json(paused, fallback=str))
            draft.replace(self._path(paused.info.sandbox_id))

    def get(self, sandbox_id: str) -> Paused | None:
        if not re.fullmatch(r"[0-9a-f]{1,64}", sandbox_id):
            return None
        try:
            data = json.loads(self._path(sandbox_id).read_bytes())
        except (FileNotFoundError, ValueError):  # a power cut can leave the last one empty
            return None
        if data["format"] != FORMAT:
            raise SandboxException(f"A newer zeish-kernel paused sandbox {sandbox_id}", "upgrade this one")
        paused: Paused = adapter(Paused).validate_python(data)
        return paused

    def all(self) -> list[Paused]:
        return [paused for path in self._folder.glob("*.json") if (paused := self.get(path.stem))]

    @contextlib.asynccontextmanager
    async def taking(self, paused: Paused) -> AsyncIterator[None]:
        """Remove it once the block has succeeded. Meanwhile no other process can take it."""
        path = self._path(paused.info.sandbox_id)
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(path.open("rb"))
            except FileNotFoundError:
                file = None
            if not (file and try_lock(file.fileno()) and os.fstat(file.fileno()).st_nlink):
                raise SandboxException(f"Another program has taken sandbox {path.stem}", "use it there")
            yield
            path.unlink()
            await self._store.call(names.drop, self._store, paused.ref)
