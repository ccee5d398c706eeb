"""The sandboxes of one MCP session. Unless that has a name, they and their snapshots end with it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from zeish_kernel.api.exceptions import CapacityException, SandboxException, SandboxNotFoundException
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.mcp_server.jobs import Job
from zeish_kernel.mcp_server.record import Line, Record, RecordFile
from zeish_kernel.mcp_server.source import Source
from zeish_kernel.mcp_server.steps import Steps
from zeish_kernel.sdk.sandbox import AsyncSandbox

MAIN = "main"


class Sandboxes:
    """A model can name only these, so it reaches no sandbox or snapshot of another program."""

    def __init__(self, source: Source, most: int, record: Record, file: RecordFile | None) -> None:
        self.source = source
        self._most, self._record, self._file = most, record, file
        self._running: dict[str, Steps] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks(lambda error: None)  # whoever still waits for a start hears of its failure
        self._forking = asyncio.Lock()
        self._jobs: dict[tuple[str, int], Job] = {}

    async def _settle(self, *unused: str) -> None:
        if self._file:
            self._file.write(self._record)
        for snapshot in unused:
            await self.source.delete(snapshot)

    def _add(self, name: str, box: AsyncSandbox) -> Steps:
        line = self._record.lines.setdefault(name, Line())
        steps = self._running[name] = Steps(box, line, self._settle, lasts=bool(self._file))
        return steps

    async def _start(self, name: str) -> None:
        latest = self._record.lines.get(name, Line()).latest
        try:
            self._add(name, await self.source.start(latest, is_fork=name != MAIN))
        except SandboxException as error:
            raise (
                error.with_cure(f"`kill` {name} to do without its saved state") if latest else error
            ) from None
        finally:
            del self._starting[name]

    async def _steps(self, name: str) -> Steps:
        """A start goes on when its caller gives up."""
        if name not in self._running:
            if name != MAIN and name not in self._record.lines:
                known = ", ".join(self._record.lines) or MAIN
                raise SandboxNotFoundException(f"No sandbox is called {name[:80]!r}", f"use {known}")
            self._starting[name] = self._starting.get(name) or self._tasks.spawn(self._start(name))
            await asyncio.shield(self._starting[name])
        steps = self._running[name]
        try:
            await steps.box.set_timeout(self.source.lifetime)
        except SandboxNotFoundException:
            self._running.pop(name, None)
            await self._drop_jobs(name)
            if self._record.lines[name].latest:
                cause = (
                    f"Sandbox {name} has ended, and its next call starts it as it was after its last step."
                )
                raise SandboxNotFoundException(cause) from None
            await self.kill(name)
            raise SandboxNotFoundException(
                f"Sandbox {name} has ended, with its variables and files", f"the next call on {MAIN} works"
            ) from None
        return steps

    async def get(self, name: str) -> AsyncSandbox:
        return (await self._steps(name)).box

    async def news(self, name: str, written: str = "") -> str:
        """After whatever may have changed a sandbox: saves it, and says where its files have gone."""
        if not (steps := self._running.get(name)):
            return ""
        report = ""
        with contextlib.suppress(SandboxException):  # its machine has died, as the step's own result says
            report = await self.source.report(steps.box, written)
        return "\n".join(filter(None, [report, await steps.keep()]))

    async def fork(self, name: str, count: int) -> list[str]:
        parent, names, record = await self.get(name), [], self._record
        async with self._forking:
            if len(record.lines) + count > self._most:
                raise CapacityException(f"A session may have {self._most} sandboxes", "kill some first")
            for clone in await parent.fork(count=count):
                record.clones += 1
                names.append(f"clone-{record.clones}")
                await self._add(names[-1], clone).keep()
        return names

    async def kill(self, name: str) -> bool:
        await self._drop_jobs(name)
        line, steps = self._record.lines.pop(name, None), self._running.pop(name, None)
        if line:
            await self._settle(line.latest, *(step.snapshot for step in line.steps))
        if steps:
            await steps.box.kill()
        return bool(line)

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
        steps = await self._steps(name)
        async with steps.taking(what, cell):
            yield steps.box

    async def undo(self, name: str) -> str:
        """Returns what was taken back."""
        what = await (await self._steps(name)).undo()
        await self._drop_jobs(name)
        return what

    async def snapshot(self, name: str, label: str) -> None:
        saved, snapshots = await (await self.get(name)).create_snapshot(), self._record.snapshots
        last, snapshots[label] = snapshots.get(label, ""), saved.snapshot_id
        await self._settle(last)

    async def restore(self, name: str, label: str) -> None:
        if label not in (snapshots := self._record.snapshots):
            known = ", ".join(snapshots) or "none yet"
            raise SandboxException(f"No snapshot is called {label[:80]!r}", f"there are {known}")
        await (await self._steps(name)).restore(snapshots[label])
        await self._drop_jobs(name)

    def describe(self) -> str:
        record = self._record
        sandboxes, snapshots = (", ".join(names) or "none yet" for names in (record.lines, record.snapshots))
        return f"Sandboxes: {sandboxes}\nSnapshots: {snapshots}"

    async def forget(self) -> None:
        """Snapshots go first: if the client loses patience and kills us, the machines end anyway."""
        record = self._record
        while record.snapshots:
            await self._settle(record.snapshots.popitem()[1])
        await asyncio.gather(*map(self.kill, list(record.lines)))

    async def close(self) -> None:
        await self._tasks.cancel()
        with contextlib.suppress(SandboxException):  # a server that is gone ends them by their lifetime
            if not self._file:
                return await self.forget()
            running, self._running = self._running.values(), {}
            await asyncio.gather(*(steps.keep() for steps in running))
            await asyncio.gather(*(steps.box.kill() for steps in running))
