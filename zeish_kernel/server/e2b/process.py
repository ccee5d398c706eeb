"""E2B's `process.Process` service: commands and terminals."""

from __future__ import annotations

import base64
import signal
from collections.abc import AsyncIterator

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException, NotFoundException
from zeish_kernel.base.fields import field_of
from zeish_kernel.kernel.message import Json
from zeish_kernel.server.e2b.rpc import Rpc, decoded, method

_PING: Json = {"event": {"keepalive": {}}}
_SIGNALS = {"SIGNAL_SIGKILL": signal.SIGKILL, "9": signal.SIGKILL, "SIGNAL_SIGTERM": 15, "15": 15}


def _event(event: r.ProcessEvent) -> Json:
    if event.pid:
        return {"event": {"start": {"pid": event.pid}}}
    if (code := event.exit_code) is None:
        pieces = {"stdout": event.stdout, "stderr": event.stderr, "pty": event.pty}
        return {
            "event": {
                "data": {name: base64.b64encode(data).decode() for name, data in pieces.items() if data}
            }
        }
    status = (
        f"signal: {signal.strsignal(-code)}".lower() if -signal.NSIG < code < 0 else f"exit status {code}"
    )
    end = {
        "exitCode": max(code, -1),
        "exited": code >= 0,
        "status": status,
        "error": status if code else None,
    }
    return {"event": {"end": end}}


async def _pid(rpc: Rpc, message: Json) -> object:
    selector = field_of(message, "process")
    if "tag" not in selector:
        return selector.get("pid")
    for process in await rpc.call(ops.ListCommands):
        if process.tag == selector["tag"]:
            return process.pid
    raise NotFoundException("No command has that tag", "list the commands to see theirs")


@method("process.Process/Start", _PING)
async def start(rpc: Rpc, message: Json) -> AsyncIterator[Json]:
    """The call's deadline is the command's too."""
    config, deadline = field_of(message, "process"), rpc.request.headers.get("Connect-Timeout-Ms", "")
    args = config.get("args") or []
    user = await rpc.caller()
    async with rpc.stream(
        ops.RunProcess,
        argv=[config.get("cmd"), *args] if isinstance(args, list) else args,
        envs=config.get("envs"),
        user=user,
        cwd=rpc.from_home(config.get("cwd"), user),
        stdin=message.get("stdin", True),
        pty=field_of(message, "pty").get("size"),
        tag=message.get("tag"),
        timeout=min(int(deadline[:15]) / 1000, 1e8) if deadline.isdecimal() else 0,
    ) as events:
        async for event in events:
            yield _event(event)


@method("process.Process/Connect", _PING)
async def connect(rpc: Rpc, message: Json) -> AsyncIterator[Json]:
    async with rpc.stream(ops.WatchProcess, pid=await _pid(rpc, message), replay=False) as events:
        async for event in events:
            yield _event(event)


@method("process.Process/List")
async def list_processes(rpc: Rpc, message: Json) -> Json:
    def shown(one: r.ProcessInfo) -> Json:
        config = {"cmd": one.cmd, "args": one.args, "envs": one.envs, "cwd": one.cwd}
        return {"pid": one.pid, "tag": one.tag, "config": config}

    return {"processes": [*map(shown, await rpc.call(ops.ListCommands))]}


@method("process.Process/Update")
async def resize(rpc: Rpc, message: Json) -> Json:
    size = field_of(field_of(message, "pty"), "size")
    await rpc.call(
        ops.ResizeTerminal, pid=await _pid(rpc, message), rows=size.get("rows"), cols=size.get("cols")
    )
    return {}


async def _send(rpc: Rpc, pid: object, message: Json) -> None:
    given = field_of(message, "input")
    await rpc.call(ops.SendStdin, pid=pid, data=decoded(given.get("stdin") or given.get("pty")))


@method("process.Process/SendInput")
async def send_input(rpc: Rpc, message: Json) -> Json:
    await _send(rpc, await _pid(rpc, message), message)
    return {}


@method("process.Process/StreamInput")
async def stream_input(rpc: Rpc, message: Json) -> Json:
    pid = await _pid(rpc, field_of(message, "start"))
    await _send(rpc, pid, {})  # so that a wrong pid is refused even with no data
    async for more in rpc.messages:
        await _send(rpc, pid, field_of(more, "data"))
    return {}


@method("process.Process/CloseStdin")
async def close_stdin(rpc: Rpc, message: Json) -> Json:
    await rpc.call(ops.SendStdin, pid=await _pid(rpc, message), close=True)
    return {}


@method("process.Process/SendSignal")
async def send_signal(rpc: Rpc, message: Json) -> Json:
    pid, number = await _pid(rpc, message), _SIGNALS.get(str(message.get("signal")))
    if not number:
        raise InvalidArgumentException("That is no signal of E2B's", "send SIGNAL_SIGTERM or SIGNAL_SIGKILL")
    if number == signal.SIGKILL:
        sent = await rpc.call(ops.KillCommand, pid=pid)
    else:
        sent = await rpc.call(ops.SignalCommand, pid=pid, signal=number)
    if not sent.done:
        raise NotFoundException(f"No running command has the pid {pid}", "list the commands to see theirs")
    return {}
