"""The sandboxes of one MCP session. They and their snapshots end with it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from zeish_kernel.api.exceptions import CapacityException, SandboxException, SandboxNotFoundException
from zeish_kernel.mcp_server.jobs import Job
from zeish_kernel.mcp_server.steps import Steps
from zeish_kernel.sdk.sandbox import AsyncSandbox

MAIN = "main"


class Sandboxes:
    """A model can name only these, so it reaches no sandbox or snapshot of another program."""

    def __init__(self, settings: Mapping[str, Any], most: int, lifetime: float) -> None:
        self._settings, self._most, self._lifetime = settings, most, lifetime
        self._named: dict[str, AsyncSandbox] = {}
        self._snapshots: dict[str, str] = {}
        self._saved: list[str] = []
        self._making = asyncio.Lock()
        self._clones = 0
        self._steps: dict[str, Steps] = {}
        self._jobs: dict[tuple[str, int], Job] = {}

    async def get(self, name: str) -> AsyncSandbox:
        if name == MAIN and name not in self._named:
            async with self._making:
                if name not in self._named:
                    self._named[name] = await AsyncSandbox.create(timeout=self._lifetime, **self._settings)
        if name not in self._named:
            raise SandboxNotFoundException(
                f"No sandbox is called {name[:80]!r}", f"use {', '.join(self._named) or MAIN}"
            )
        try:
            await self._named[name].set_timeout(self._lifetime)
        except SandboxNotFoundException:
            self._named.pop(name, None)
            await self._forget(name)
            raise SandboxNotFoundException(
                f"Sandbox {name} has ended, with its variables and files", f"the next call on {MAIN} works"
            ) from None
        return self._named[name]

    async def fork(self, name: str, count: int) -> list[str]:
        parent, names = await self.get(name), []
        async with self._making:
            if len(self._named) + count > self._most:
                raise CapacityException(f"A session may have {self._most} sandboxes", "kill some first")
            for clone in await parent.fork(count=count):
                self._clones += 1
                names.append(f"clone-{self._clones}")
                self._named[names[-1]] = clone
        return names

    async def kill(self, name: str) -> bool:
        await self._forget(name)
        return name in self._named and await self._named.pop(name).kill()

    async def _forget(self, name: str) -> None:
        await self._drop_jobs(name)
        if steps := self._steps.pop(name, None):
            await steps.clear()

    async def _drop_jobs(self, name: str) -> None:
        for key in [key for key in self._jobs if key[0] == name]:
            await self._jobs.pop(key).close()

    async def job(self, name: str, pid: int) -> Job:
        """A background command, whose output is followed from now on."""
        box = await self.get(name)
        if (name, pid) not in self._jobs:
            self._jobs[name, pid] = Job(await box.commands.connect(pid))
        return self._jobs[name, pid]

    @contextlib.asynccontextmanager
    async def step(self, name: str, what: str, *, cell: bool = False) -> AsyncIterator[AsyncSandbox]:
        """A sandbox, for something that `undo` takes back."""
        box = await self.get(name)
        async with self._steps.setdefault(name, Steps(box)).taking(what, cell):
            yield box

    async def undo(self, name: str) -> str:
        """Returns what was taken back."""
        box = await self.get(name)
        what = await self._steps.setdefault(name, Steps(box)).undo()
        await self._drop_jobs(name)
        return what

    async def snapshot(self, name: str, label: str) -> None:
        self._saved.append((await (await self.get(name)).create_snapshot()).snapshot_id)
        self._snapshots[label] = self._saved[-1]

    async def restore(self, name: str, label: str) -> None:
        if label not in self._snapshots:
            known = ", ".join(self._snapshots) or "none yet"
            raise SandboxException(f"No snapshot is called {label[:80]!r}", f"there are {known}")
        await (await self.get(name)).restore(self._snapshots[label])
        await self._forget(name)

    def describe(self) -> str:
        sandboxes, snapshots = (", ".join(names) or "none yet" for names in (self._named, self._snapshots))
        return f"Sandboxes: {sandboxes}\nSnapshots: {snapshots}"

    async def close(self) -> None:
        """Snapshots go first: if the client loses patience and kills us, the machines end anyway."""
        with contextlib.suppress(SandboxException):  # a server that is gone ends them by their lifetime
            await asyncio.gather(*map(self._forget, list(self._named)))
            while self._saved:
                await AsyncSandbox.delete_snapshot(self._saved.pop())
            await asyncio.gather(*map(self.kill, list(self._named)))
