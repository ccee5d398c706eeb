"""Listeners on this host's loopback, which carry this user's connections to a guest's port."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from zeish_kernel.api.exceptions import InvalidArgumentException, SandboxException, SandboxNotFoundException
from zeish_kernel.api.operations import ConnectPort
from zeish_kernel.base import peers
from zeish_kernel.base.tasks import log
from zeish_kernel.sdk.handle import Handle

_listeners: dict[Handle, dict[tuple[int, int], asyncio.Server]] = {}
"""Touched only on the engine's thread. A listener outlives the object that asked for it."""


async def forward(handle: Handle, port: int, host_port: int) -> int:
    handle.make(ConnectPort, port=port)
    mine = _listeners.setdefault(handle, {})
    if (port, host_port) not in mine:
        try:
            mine[port, host_port] = await asyncio.start_server(
                partial(_carry, handle, port), "127.0.0.1", host_port
            )
        except (OSError, OverflowError) as error:
            raise InvalidArgumentException(
                f"Port {host_port} of this host can't be used ({error})",
                "leave `host_port` out for a free one",
            ) from None
    return int(mine[port, host_port].sockets[0].getsockname()[1])


async def close(handle: Handle) -> None:
    for server in _listeners.pop(handle, {}).values():
        server.close()


async def _carry(
    handle: Handle, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    async def inward() -> AsyncIterator[bytes]:
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                yield data

    operation = handle.make(ConnectPort, port=port)
    operation.feed(inward())
    try:
        theirs, ours = map(writer.get_extra_info, ("peername", "sockname"))
        if not theirs or not peers.is_this_user(theirs, ours):
            raise PermissionError("it isn't from an open socket of this user's")
        async with contextlib.aclosing(handle.backend.stream(operation)) as outward:
            async for data in outward:
                if data:
                    writer.write(data)
                    await writer.drain()
                else:
                    writer.write_eof()
    except SandboxNotFoundException:
        await close(handle)
    except (SandboxException, OSError) as error:
        log.info("A connection to port %d of a sandbox ended: %s", port, error)
    finally:
        writer.close()
