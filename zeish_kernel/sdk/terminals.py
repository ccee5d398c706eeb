"""Interactive shells in a sandbox, each in a terminal of its own."""

from __future__ import annotations

from zeish_kernel.api import operations as ops
from zeish_kernel.api.records import PtySize
from zeish_kernel.sdk.commands import AsyncCommandHandle, AsyncCommands, pid_of
from zeish_kernel.sdk.handle import Callback, Handle

_ENVS = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}


class AsyncPty:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._commands = AsyncCommands(handle)

    async def create(
        self,
        size: PtySize,
        on_data: Callback[bytes] = None,
        *,
        user: str | None = None,
        cwd: str | None = None,
        envs: dict[str, str] | None = None,
        timeout: float | None = None,
    ) -> AsyncCommandHandle:
        """Start bash. It runs until it exits or is killed, or for `timeout` seconds."""
        events = self._handle.stream(
            ops.RunProcess,
            argv=["/bin/bash", "-i", "-l"],
            pty={"rows": size.rows, "cols": size.cols},
            user=user,
            cwd=cwd,
            envs={**_ENVS, **(envs or {})},
            timeout=timeout or 0,
        )
        return AsyncCommandHandle(self._handle, await pid_of(events), None, None, on_data, terminal=True)

    async def connect(self, pid: int, on_data: Callback[bytes] = None) -> AsyncCommandHandle:
        """A terminal that was started earlier, from the oldest output that is kept."""
        await pid_of(self._handle.stream(ops.WatchProcess, pid=pid))
        return AsyncCommandHandle(self._handle, pid, None, None, on_data, terminal=True)

    async def send_stdin(self, pid: int, data: str | bytes) -> None:
        """Type into it."""
        await self._commands.send_stdin(pid, data)

    async def resize(self, pid: int, size: PtySize) -> None:
        """Change a terminal's size."""
        await self._handle.call(ops.ResizeTerminal, pid=pid, rows=size.rows, cols=size.cols)

    async def kill(self, pid: int) -> bool:
        """Kill its shell, and all that this started."""
        return await self._commands.kill(pid)
