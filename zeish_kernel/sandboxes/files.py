"""Files, and the other operations that are one call of a guest's service with the same arguments."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Any

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import InvalidArgumentException, SandboxException, TimeoutException
from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import GuestError
from zeish_kernel.link import Channel
from zeish_kernel.sandboxes import branch, syncing
from zeish_kernel.sandboxes.box import Box, answer, arguments
from zeish_kernel.sandboxes.host import Host, handles

_SERVICES: dict[type[ops.Operation[Any]], str] = {
    ops.ListFiles: "files.list",
    ops.RemoveFile: "files.remove",
    ops.GetFile: "files.info",
    ops.MakeFolder: "files.make_dir",
    ops.RenameFile: "files.rename",
    ops.ListCommands: "commands.list",
    ops.KillCommand: "commands.kill",
    ops.SignalCommand: "commands.signal",
    ops.ResizeTerminal: "commands.resize",
    ops.CreateWatcher: "watchers.create",
    ops.TakeEvents: "watchers.events",
    ops.RemoveWatcher: "watchers.remove",
    ops.StartDesktop: "desktop.start",
}
_SOURCES: dict[type[ops.Operation[Any]], str] = {
    ops.ReadFile: "files.read",
    ops.Screenshot: "desktop.screenshot",
}
_SILENCE = 120
_STALLED = "The guest has stopped answering in a transfer", "restore or replace the sandbox"


@handles(*_SERVICES)
async def ask(host: Host, operation: ops.InSandbox[Any]) -> Any:
    service = _SERVICES[type(operation)]
    box = host.box(operation.sandbox_id)
    machine = await syncing.before(box) if service.startswith("files.") else box.machine
    call = partial(machine.call, service, arguments(operation), limit=64 << 20, seconds=_SILENCE)
    if not isinstance(operation, ops.RemoveFile | ops.MakeFolder | ops.RenameFile):
        return answer(operation, await call())
    paths = operation.model_dump(exclude={"sandbox_id", "user"}).values()
    async with branch.step(box, f"# {service}({', '.join(map(repr, paths))})", is_cell=False):
        reply = await call()
        await syncing.after(box, machine)
    return answer(operation, reply)


@handles(*_SOURCES)
async def read(host: Host, operation: ops.InSandbox[bytes]) -> AsyncGenerator[bytes]:
    machine = await syncing.before(box := host.box(operation.sandbox_id))
    with machine.open(_SOURCES[type(operation)], 64 << 20) as channel:
        await channel.send(arguments(operation))
        replies = aiter(channel)
        try:
            while reply := await asyncio.wait_for(anext(replies, None), patience(_SILENCE)):
                yield b"".join(reply.blobs)
        except TimeoutError:
            raise TimeoutException(*_STALLED) from None
        except GuestError as error:
            if error.kind == "FileNotFoundError" and (
                why := await box.session.workspace.explain(error.cause)
            ):
                raise GuestError(f"{error.cause}. {why}", error.kind) from None
            raise


async def send_all(channel: Channel, chunks: AsyncIterator[bytes], seconds: float | None = None) -> None:
    async for chunk in chunks:
        async with asyncio.timeout(seconds):
            await channel.send({}, chunk)
    await channel.send({})


async def inflated(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """In pieces of a bounded size, however well they were compressed."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        async for chunk in chunks:
            while chunk:
                if inflater.eof:  # gzip files may be joined
                    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
                if piece := inflater.decompress(chunk, 1 << 20):
                    yield piece
                chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        if not inflater.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise InvalidArgumentException(f"The upload isn't gzip ({error})", "send it again") from None


@handles(ops.WriteFile)
async def write(host: Host, operation: ops.WriteFile) -> Any:
    async with branch.step(
        box := host.box(operation.sandbox_id), f"# Write {operation.path!r}", is_cell=False
    ):
        return await _write(box, operation)


async def _write(box: Box, operation: ops.WriteFile) -> Any:
    machine = await syncing.before(box)
    machine.sandboxd.check("files.write", arguments(operation))
    body = inflated(operation.body) if operation.gzip else operation.body
    with machine.open("files.write") as channel:
        try:
            await channel.send(arguments(operation))
            await send_all(channel, body, patience(_SILENCE))
            reply = await asyncio.wait_for(channel.receive(), patience(_SILENCE))
        except TimeoutError:
            raise TimeoutException(*_STALLED) from None
    if box.machine is not machine:
        raise SandboxException("The sandbox was restored while the file was written", "write it again")
    await syncing.after(box, machine)
    reply.data["note"] = (await syncing.notes(box)).strip() or None
    return answer(operation, reply)
