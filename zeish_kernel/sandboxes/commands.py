"""Commands, and connections to the guest's ports. Neither takes the kernel's lock."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import shlex
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from zeish_kernel.api import command_length
from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import SandboxException, TimeoutException
from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import MachineError
from zeish_kernel.kernel import advice
from zeish_kernel.kernel.cell import about_missing_files
from zeish_kernel.link import Channel
from zeish_kernel.machine.machine import Machine
from zeish_kernel.sandboxes import branch, syncing
from zeish_kernel.sandboxes.box import Box, arguments, checked
from zeish_kernel.sandboxes.files import send_all
from zeish_kernel.sandboxes.host import Host, handles

_TIMED_OUT = "The command ran past its `timeout` and was killed", "raise that, or give 0 for none"


async def _events(channel: Channel, seconds: float) -> AsyncGenerator[r.ProcessEvent]:
    """The guest keeps the timeout. Ours is for one that doesn't, and counts only the time spent waiting."""
    clock, left = asyncio.get_running_loop().time, seconds + patience(10)
    while True:
        began = clock()
        try:
            async with asyncio.timeout(left if seconds else None):
                data, blobs = await channel.receive()
        except TimeoutError:
            raise TimeoutException(*_TIMED_OUT) from None
        left -= clock() - began
        if data.get("timed_out"):
            raise TimeoutException(*_TIMED_OUT)
        if "exit_code" in data:
            yield r.ProcessEvent(exit_code=checked(int, data["exit_code"]))
            return
        if "pid" in data:
            yield r.ProcessEvent(pid=checked(int, data["pid"]))
        if data.get("dropped"):
            yield r.ProcessEvent(stderr=b"[Earlier output was dropped while nobody followed this command.]\n")
        if (name := data.get("stream")) in ("stdout", "stderr", "pty"):
            output: dict[str, Any] = {name: b"".join(blobs)}
            yield r.ProcessEvent(**output)


async def _until_restored(
    box: Box, machine: Machine, events: AsyncIterator[r.ProcessEvent]
) -> AsyncGenerator[r.ProcessEvent]:
    try:
        async for event in events:
            yield event
    except MachineError:
        if box.session.running and box.session.machine is not machine:
            raise SandboxException(
                "The machine was restored, which ended this command", "start it again"
            ) from None
        raise


async def _synced(
    box: Box, machine: Machine, events: AsyncIterator[r.ProcessEvent]
) -> AsyncGenerator[r.ProcessEvent]:
    """A command's files are out by its end."""
    errors, in_use = b"", box.session.workspace.in_use
    async for event in _until_restored(box, machine, events):
        if event.stderr:
            errors = (errors + event.stderr)[-4000:]
        if event.exit_code is not None:
            text, notes = errors.decode(errors="replace"), ""
            if in_use:
                await syncing.after(box, machine)
                notes = await syncing.notes(box, about_missing_files(text))
            if event.exit_code and (said := advice.for_connection(text, machine)):
                notes += f"{said}\n"
            if notes:
                yield r.ProcessEvent(stderr=notes.encode(errors="replace"))
        yield event


async def _as_text(events: AsyncIterator[r.ProcessEvent]) -> AsyncGenerator[r.CommandEvent]:
    """What a terminal shows counts as stdout."""
    stdout, stderr = (codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2))
    async for event in events:
        ended = event.exit_code is not None
        if text := stdout.decode(event.stdout or event.pty or b"", ended):
            yield r.CommandEvent(stdout=text)
        if text := stderr.decode(event.stderr or b"", ended):
            yield r.CommandEvent(stderr=text)
        if ended or event.pid:
            yield r.CommandEvent(pid=event.pid, exit_code=event.exit_code)


async def _kill(machine: Machine, pid: int) -> None:
    with contextlib.suppress(MachineError):
        await machine.call("commands.kill", {"pid": pid}, seconds=5)


@handles(ops.RunCommand)
async def run(host: Host, operation: ops.RunCommand) -> AsyncGenerator[r.CommandEvent]:
    command_length.check(operation.cmd)
    box = host.box(operation.sandbox_id)
    machine, abandoned = await syncing.before(box), None
    box.log.add("command", operation.cmd, operation.envs)
    is_plain, last = not (operation.background or operation.envs or operation.cwd or operation.user), None
    try:
        async with branch.step(box, f"%%bash\n{operation.cmd}", is_cell=is_plain) as act:
            with machine.open("commands.run") as channel:
                await channel.send(arguments(operation))
                async for event in _as_text(_synced(box, machine, _events(channel, operation.timeout))):
                    act.print("stdout", event.stdout)
                    act.print("stderr", event.stderr)
                    if operation.background or event.exit_code is not None:
                        last, abandoned, act.failed = event, None, bool(event.exit_code)
                        break
                    abandoned = event.pid or abandoned
                    yield event
        if last:
            yield last
    finally:
        if abandoned:
            host.tasks.spawn(_kill(machine, abandoned))


@handles(ops.WatchCommand)
async def watch(host: Host, operation: ops.WatchCommand) -> AsyncGenerator[r.CommandEvent]:
    machine = (box := host.box(operation.sandbox_id)).machine
    with machine.open("commands.watch") as channel:
        await channel.send(arguments(operation))
        async for event in _as_text(_synced(box, machine, _events(channel, 0))):
            yield event


@handles(ops.RunProcess)
async def run_process(host: Host, operation: ops.RunProcess) -> AsyncGenerator[r.ProcessEvent]:
    for word in operation.argv:
        command_length.check(word)
    box, line = host.box(operation.sandbox_id), shlex.join(operation.argv)
    box.machine.sandboxd.check("commands.run", arguments(operation))
    box.log.add("command", " ".join(operation.argv), operation.envs)
    with (machine := await syncing.before(box)).open("commands.run") as channel:
        await channel.send({**arguments(operation), "cmd": f"exec {line}"})
        async for event in _synced(box, machine, _events(channel, operation.timeout)):
            yield event


@handles(ops.WatchProcess)
async def watch_process(host: Host, operation: ops.WatchProcess) -> AsyncGenerator[r.ProcessEvent]:
    machine = (box := host.box(operation.sandbox_id)).machine
    with machine.open("commands.watch") as channel:
        await channel.send(arguments(operation))
        async for event in _synced(box, machine, _events(channel, 0)):
            yield event


@handles(ops.SendStdin)
async def send_stdin(host: Host, operation: ops.SendStdin) -> r.Done:
    blobs = [operation.data] if operation.data else []
    await host.box(operation.sandbox_id).machine.call(
        "commands.stdin", arguments(operation), *blobs, seconds=operation.timeout or None
    )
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
