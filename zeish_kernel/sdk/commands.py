"""Shell commands in a sandbox. They run beside any cell."""

from __future__ import annotations

import asyncio
import builtins
from typing import Literal, overload

from zeish_kernel.api import command_length
from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import CommandExitException, SandboxException, TimeoutException
from zeish_kernel.api.records import CommandEvent, CommandResult, ProcessInfo
from zeish_kernel.sdk import engine
from zeish_kernel.sdk.files import encoded
from zeish_kernel.sdk.handle import Callback, Handle, notify

KEPT = 64 << 20
_STDIN_CHUNK = 1 << 20


async def _gather(
    events: engine.Stream[CommandEvent], on_stdout: Callback[str], on_stderr: Callback[str]
) -> CommandResult:
    stdout: list[str] = []
    stderr: list[str] = []
    size, code = 0, None
    try:
        async with events:
            async for event in events:
                code = event.exit_code
                for text, kept, callback in (
                    (event.stdout, stdout, on_stdout),
                    (event.stderr, stderr, on_stderr),
                ):
                    if text:
                        if (size := size + len(text) + 50) <= KEPT:
                            kept.append(text)
                        await notify(callback, text)
    except TimeoutException as late:
        late.stdout, late.stderr = "".join(stdout), "".join(stderr)
        raise
    if code is None:
        raise SandboxException("The command's output ended before it did", "connect to it again")
    if size > KEPT:
        stderr.append(f"\n[Output past {KEPT >> 20} MiB is not kept: write it to a file.]\n")
    if code:
        raise CommandExitException("".join(stderr), "".join(stdout), code, f"exit status {code}")
    return CommandResult("".join(stderr), "".join(stdout), code, None)


class AsyncCommandHandle:
    """A command that runs whether or not anyone waits for it."""

    def __init__(self, handle: Handle, pid: int, on_stdout: Callback[str], on_stderr: Callback[str]) -> None:
        self.pid = pid
        self._handle = handle
        self._commands = AsyncCommands(handle)
        self._callbacks = on_stdout, on_stderr
        self._following: asyncio.Task[CommandResult] | None = None
        if (on_stdout or on_stderr) and not engine.is_blocking.get():
            self._following = asyncio.create_task(self._follow(on_stdout, on_stderr))
            # Its failure is for `wait`, which nobody has to call.
            self._following.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _follow(self, on_stdout: Callback[str], on_stderr: Callback[str]) -> CommandResult:
        return await _gather(self._handle.stream(ops.WatchCommand, pid=self.pid), on_stdout, on_stderr)

    async def wait(
        self, *, on_stdout: Callback[str] = None, on_stderr: Callback[str] = None
    ) -> CommandResult:
        """Wait for its end. A status other than 0 raises `CommandExitException`."""
        if self._following and not (on_stdout or on_stderr):
            return await asyncio.shield(self._following)
        await self.disconnect()
        return await self._follow(on_stdout or self._callbacks[0], on_stderr or self._callbacks[1])

    async def disconnect(self) -> None:
        """Stop following its output. It runs on."""
        if following := self._following:
            self._following = None
            following.cancel()
            await asyncio.wait([following])

    async def kill(self) -> bool:
        return await self._commands.kill(self.pid)

    async def send_stdin(self, data: str | bytes) -> None:
        await self._commands.send_stdin(self.pid, data)

    async def close_stdin(self) -> None:
        await self._commands.close_stdin(self.pid)


class AsyncCommands:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @overload
    async def run(self, cmd: str, background: Literal[True], **options: object) -> AsyncCommandHandle: ...

    @overload
    async def run(self, cmd: str, background: Literal[False] = False, **options: object) -> CommandResult: ...

    async def run(  # type: ignore[misc]
        self,
        cmd: str,
        background: bool | None = False,
        envs: dict[str, str] | None = None,
        user: str | None = None,
        cwd: str | None = None,
        on_stdout: Callback[str] = None,
        on_stderr: Callback[str] = None,
        stdin: bool | None = None,
        timeout: float | None = None,
        request_timeout: float | None = None,
    ) -> CommandResult | AsyncCommandHandle:
        """Run a line of bash. `timeout` kills it: 60 s by default, none in the background or with 0."""
        command_length.check(cmd)
        events = self._handle.stream(
            ops.RunCommand,
            cmd=cmd,
            background=background,
            envs=envs,
            user=user,
            cwd=cwd,
            stdin=stdin,
            timeout=timeout or 0 if background else timeout,
        )
        if not background:
            return await _gather(events, on_stdout, on_stderr)
        pids = [event.pid async for event in events if event.pid]
        if not pids:
            raise SandboxException("The guest gave no pid for the command", "restore or replace the sandbox")
        return AsyncCommandHandle(self._handle, pids[0], on_stdout, on_stderr)

    async def connect(
        self, pid: int, *, on_stdout: Callback[str] = None, on_stderr: Callback[str] = None
    ) -> AsyncCommandHandle:
        """A command that was started earlier, here or in the sandbox that this is a copy of."""
        async with self._handle.stream(ops.WatchCommand, pid=pid) as events:
            await events.begin()
        return AsyncCommandHandle(self._handle, pid, on_stdout, on_stderr)

    async def list(self) -> builtins.list[ProcessInfo]:
        return await self._handle.call(ops.ListCommands)

    async def kill(self, pid: int) -> bool:
        """Kill a command and all that it started, even after its own end. False if it wasn't running."""
        return (await self._handle.call(ops.KillCommand, pid=pid)).done

    async def send_stdin(self, pid: int, data: str | bytes) -> None:
        raw = encoded(data) if isinstance(data, str) else data
        for start in range(0, len(raw), _STDIN_CHUNK):
            await self._handle.call(ops.SendStdin, pid=pid, data=raw[start : start + _STDIN_CHUNK])

    async def close_stdin(self, pid: int) -> None:
        await self._handle.call(ops.SendStdin, pid=pid, close=True)
