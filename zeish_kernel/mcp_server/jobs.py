"""A background command's output, kept for a model to read a part at a time."""

from __future__ import annotations

import asyncio

from zeish_kernel.api.exceptions import CommandExitException, SandboxException
from zeish_kernel.mcp_server import content
from zeish_kernel.sdk.commands import AsyncCommandHandle


class Job:
    def __init__(self, handle: AsyncCommandHandle) -> None:
        self._unread = {"stdout": "", "stderr": ""}
        self._following = asyncio.create_task(self._follow(handle))

    def _add(self, name: str, text: str) -> None:
        """No more is kept than a result can show, and the newest counts most."""
        unread = self._unread[name] + text
        if len(unread) > content.MAX_TEXT:
            unread = "[... earlier output is cut ...]\n" + unread[-(content.MAX_TEXT - 100) :]
        self._unread[name] = unread

    async def _follow(self, handle: AsyncCommandHandle) -> str:
        try:
            await handle.wait(
                on_stdout=lambda text: self._add("stdout", text),
                on_stderr=lambda text: self._add("stderr", text),
            )
        except CommandExitException as failure:
            return f"exit code {failure.exit_code}"
        except SandboxException as error:
            return str(error)
        return "exit code 0"

    async def read(self, seconds: float) -> str:
        await asyncio.wait([self._following], timeout=seconds)
        said, self._unread = content.sections(**self._unread), dict.fromkeys(self._unread, "")
        return f"{said}\n[{self._following.result() if self._following.done() else 'still running'}]".lstrip()

    async def close(self) -> None:
        self._following.cancel()
        await asyncio.wait([self._following])
