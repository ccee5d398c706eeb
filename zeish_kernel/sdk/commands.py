"""Shell commands in a sandbox. They run beside any cell."""

from __future__ import annotations

import asyncio
import builtins
from typing import Any, Literal, Self, overload

from zeish_kernel.api import command_length
from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import CommandExitException, SandboxException, TimeoutException
from zeish_kernel.api.records import CommandEvent, CommandResult, ProcessEvent, ProcessInfo
from zeish_kernel.sdk import engine
from zeish_kernel.sdk.files import encoded
from zeish_kernel.sdk.handle import Callback, Handle, notify

KEPT = 64 << 20
_STDIN_CHUNK = 1 << 20
Output = tuple[str | None, str | None, bytes | None]
"""A piece of stdout, of stderr or of a terminal, with None for the other two."""


async def pid_of(events: engine.Stream[Any]) -> int:
    """Read a command's first event, and no more."""
    async with events:
        first = await anext(events, None)
    if not first or not first.pid:
        raise SandboxException("The guest gave no pid for the command", "restore or replace the sandbox")
    return int(first.pid)


def _output(event: CommandEvent | ProcessEvent) -> Output:
    if isinstance(event, ProcessEvent):  # only a terminal is followed that way
        return None, None, event.pty
    return event.stdout, event.stderr, None


async def _gather(
    events: engine.Stream[Any],
    on_stdout: Callback[str],
    on_stderr: Callback[str],
    on_pty: Callback[bytes] = None,
) -> CommandResult:
    stdout: list[str] = []
    stderr: list[str] = []
    size, code = 0, None
    try:
        async with events:
            async for event in events:
                code, (out, err, shown) = event.exit_code, _output(event)
                if shown:
                    await notify(on_pty, shown)
                for text, kept, callback in ((out, stdout, on_stdout), (err, stderr, on_stderr)):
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
    """A command that runs whether or not anyone waits for it. Iterating over it gives each `Output` as it comes."""

    def __init__(
        self,
        handle: Handle,
        pid: int,
        on_stdout: Callback[str],
        on_stderr: Callback[str],
        on_pty: Callback[bytes] = None,
        *,
        terminal: bool = False,
    ) -> None:
        self.pid = pid
        self._handle = handle
        self._commands = AsyncCommands(handle)
        self._watch: Any = ops.WatchProcess if terminal else ops.WatchCommand
        self._callbacks = on_stdout, on_stderr, on_pty
        self._following: asyncio.Task[CommandResult] | None = None
        self._iterating: engine.Stream[Any] | None = None
        if any(self._callbacks) and not engine.is_blocking.get():
            self._following = asyncio.create_task(_gather(self._events(), *self._callbacks))
            # Its failure is for `wait`, which nobody has to call.
            self._following.add_done_callback(lambda task: task.cancelled() or task.exception())

    def _events(self) -> engine.Stream[Any]:
        return self._handle.stream(self._watch, pid=self.pid)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        self._iterating = self._iterating or self._events()
        while not any(output := _output(await anext(self._iterating))):
            pass
        return output

    async def wait(
        self,
        *,
        on_stdout: Callback[str] = None,
        on_stderr: Callback[str] = None,
        on_pty: Callback[bytes] = None,
    ) -> CommandResult:
        """Wait for its end. A status other than 0 raises `CommandExitException`."""
        if self._following and not (on_stdout or on_stderr or on_pty):
            return await asyncio.shield(self._following)
        await self.disconnect()
        out, err, pty = self._callbacks
        return await _gather(self._events(), on_stdout or out, on_stderr or err, on_pty or pty)

    async def disconnect(self) -> None:
        """Stop following its output. It runs on."""
        if iterating := self._iterating:
            self._iterating = None
            await iterating.aclose()
        if following := self._following:
            self._following = None
            following.cancel()
            await asyncio.wait([following])

    async def kill(self) -> bool:
        """Kill it, and all that it started."""
        return await self._commands.kill(self.pid)

    async def send_stdin(self, data: str | bytes) -> None:
        """Write to its input."""
        await self._commands.send_stdin(self.pid, data)

    async def close_stdin(self) -> None:
        """End its input."""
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
        """Run a line of bash. `timeout` kills it: 60 s by default, none in the background or with 0.

        A status other than 0 raises `CommandExitException`. With `background` it returns a handle at once, over which
        a loop gets `(stdout, stderr, pty)` pieces.
        """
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
        return AsyncCommandHandle(self._handle, await pid_of(events), on_stdout, on_stderr)

    async def connect(
        self, pid: int, *, on_stdout: Callback[str] = None, on_stderr: Callback[str] = None
    ) -> AsyncCommandHandle:
        """A command that was started earlier, here or in the sandbox that this is a copy of."""
        await pid_of(self._handle.stream(ops.WatchCommand, pid=pid))
        return AsyncCommandHandle(self._handle, pid, on_stdout, on_stderr)

    async def list(self) -> builtins.list[ProcessInfo]:
        """Those that are running."""
        return await self._handle.call(ops.ListCommands)

    async def kill(self, pid: int) -> bool:
        """Kill a command and all that it started, even after its own end. False if it wasn't running."""
        return (await self._handle.call(ops.KillCommand, pid=pid)).done

    async def send_stdin(self, pid: int, data: str | bytes) -> None:
        """Write to one that was started with `stdin=True`."""
        raw = encoded(data) if isinstance(data, str) else data
        for start in range(0, len(raw), _STDIN_CHUNK):
            await self._handle.call(ops.SendStdin, pid=pid, data=raw[start : start + _STDIN_CHUNK])

    async def close_stdin(self, pid: int) -> None:
        """End a command's input."""
        await self._handle.call(ops.SendStdin, pid=pid, close=True)
