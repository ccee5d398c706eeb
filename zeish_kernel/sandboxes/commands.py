"""Commands, and connections to the guest's ports. Neither takes the kernel's lock."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
from collections.abc import AsyncGenerator

from zeish_kernel.api import command_length
from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import TimeoutException
from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import MachineError
from zeish_kernel.link import Channel
from zeish_kernel.machine.machine import Machine
from zeish_kernel.sandboxes.box import arguments, checked
from zeish_kernel.sandboxes.files import send_all
from zeish_kernel.sandboxes.host import Host, handles

_STREAMS = ("stdout", "stderr")
_TIMED_OUT = "The command ran past its `timeout` and was killed", "raise that, or give 0 for none"


async def _events(channel: Channel, seconds: float) -> AsyncGenerator[r.CommandEvent]:
    """The guest keeps the timeout. Ours is for one that doesn't, and counts only the time spent waiting."""
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in _STREAMS}
    clock, left = asyncio.get_running_loop().time, seconds + patience(10)
    while True:
        began = clock()
        try:
            async with asyncio.timeout(left if seconds else None):
                data, blobs = await channel.receive()
        except TimeoutError:
            raise TimeoutException(*_TIMED_OUT) from None
        left -= clock() - began
        ended = "exit_code" in data
        for name, decoder in decoders.items():
            if text := decoder.decode(b"".join(blobs) if data.get("stream") == name else b"", ended):
                yield r.CommandEvent(stdout=text) if name == "stdout" else r.CommandEvent(stderr=text)
        if data.get("timed_out"):
            raise TimeoutException(*_TIMED_OUT)
        if ended:
            yield r.CommandEvent(exit_code=checked(int, data["exit_code"]))
            return
        if "pid" in data:
            yield r.CommandEvent(pid=checked(int, data["pid"]))
        if data.get("dropped"):
            yield r.CommandEvent(stderr="[Earlier output was dropped while nobody followed this command.]\n")


async def _kill(machine: Machine, pid: int) -> None:
    with contextlib.suppress(MachineError):
        await machine.call("commands.kill", {"pid": pid}, seconds=5)


@handles(ops.RunCommand)
async def run(host: Host, operation: ops.RunCommand) -> AsyncGenerator[r.CommandEvent]:
    command_length.check(operation.cmd)
    machine, abandoned = host.box(operation.sandbox_id).machine, None
    try:
        with machine.open("commands.run") as channel:
            await channel.send(arguments(operation))
            async for event in _events(channel, operation.timeout):
                if not operation.background:
                    abandoned = event.pid or abandoned if event.exit_code is None else None
                yield event
                if operation.background:
                    return
    finally:
        if abandoned:
            host.tasks.spawn(_kill(machine, abandoned))


@handles(ops.WatchCommand)
async def watch(host: Host, operation: ops.WatchCommand) -> AsyncGenerator[r.CommandEvent]:
    with host.box(operation.sandbox_id).machine.open("commands.watch") as channel:
        await channel.send(arguments(operation))
        async for event in _events(channel, 0):
            yield event


@handles(ops.SendStdin)
async def send_stdin(host: Host, operation: ops.SendStdin) -> r.Done:
    blobs = [operation.data] if operation.data else []
    await host.box(operation.sandbox_id).machine.call("commands.stdin", arguments(operation), *blobs)
    return r.Done()


@handles(ops.ConnectPort)
async def connect_port(host: Host, operation: ops.ConnectPort) -> AsyncGenerator[bytes]:
    with host.box(operation.sandbox_id).machine.open("ports.connect") as channel:
        await channel.send(arguments(operation))
        sending = asyncio.create_task(send_all(channel, operation.body))
        try:
            async for reply in channel:
                yield b"".join(reply.blobs)
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)
