"""Where an MCP session's sandboxes come from. The model can change none of it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeish_kernel.api import operations as ops
from zeish_kernel.api.local import CreateHere, ReportFiles
from zeish_kernel.api.shared_settings import server_address
from zeish_kernel.sdk import engine
from zeish_kernel.sdk.handle import backend_for, local_backend
from zeish_kernel.sdk.sandbox import AsyncSandbox, creation

_REMOTE_LIFETIME = 2 * 3600
"""From its last use, so that a session that was killed leaves no sandbox on a server for good."""


@dataclass
class Source:
    settings: dict[str, Any]
    notebook: Path | None = None
    snapshot: str = ""
    session: str = ""

    @property
    def is_remote(self) -> bool:
        return not self.notebook and bool(server_address())

    @property
    def lifetime(self) -> float:
        return _REMOTE_LIFETIME if self.is_remote else 0

    @property
    def backend(self) -> ops.Backend:
        return backend_for() if self.is_remote else local_backend()

    async def start(self, latest: str, *, is_fork: bool) -> AsyncSandbox:
        """`latest` is the snapshot that it had got to in an earlier process, if any."""
        given, template = creation(self.lifetime, **self.settings), latest or self.snapshot or None
        if self.is_remote:
            return await AsyncSandbox._start(self.backend, ops.CreateSandbox(template=template, **given))
        if self.notebook:
            given |= {"notebook": os.fspath(self.notebook), "branch": self.session or None}
        elif template and not latest:  # as a kernelspec's does, it then gets this folder's project
            given["settings"]["snapshot"], template = template, None
        elif not template:
            from zeish_kernel.mcp_server import first_boot

            await first_boot.ensure(self.settings)
        owner = self.session and f"mcp {self.session}"
        operation = CreateHere(template=template, owner=owner, is_fork=is_fork, **given)
        return await AsyncSandbox._start(self.backend, operation)

    async def delete(self, snapshot: str) -> None:
        if snapshot:
            await engine.run(self.backend.call(ops.DeleteSnapshot(snapshot_id=snapshot)))

    async def report(self, box: AsyncSandbox, written: str = "") -> str:
        """Where its files have gone."""
        return "" if self.is_remote else await box._handle.call(ReportFiles, written=written)
