"""The Unix socket at which each process that holds machines answers its user's other processes.

A connection carries one request and its answers, each a line of JSON. The sockets lie in the home, which no other user
and no guest can enter.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import struct
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import Tasks, log
from zeish_kernel.errors import HostError

_LONGEST_LINE = 64 << 20
Json = dict[str, Any]


@dataclass
class Target:
    """A kernel or a sandbox, as its process lists it."""

    id: str
    label: str
    role: str
    """`kernel`, `sandbox`, or `remote` for a kernel whose machine is on a server."""
    machine: str = ""
    """Empty while it sleeps."""
    scope: str = ""
    root: str = ""
    """Of its workspace, if it has one."""
    pid: int = 0
    socket: str = ""


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    """A socket's path may have about 100 bytes, and a home's any number."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}" if sys.platform == "linux" else str(path)
    finally:
        os.close(folder)


def _is_this_user(connection: Any) -> bool:
    if sys.platform != "linux":
        return True
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user in (os.geteuid(), 0)


class Listener:
    def __init__(
        self, home: Home, targets: Callable[[], list[Target]], serve: Callable[[Json], AsyncGenerator[bytes]]
    ) -> None:
        """`serve` gives the lines that answer any request but that for the `targets`."""
        self._targets, self._serve, self._tasks = targets, serve, Tasks()
        self._path: Path | None = None
        if sys.platform == "win32":
            return
        end = socket.socket(socket.AF_UNIX)
        try:
            draft = home.folder("control") / f".{os.urandom(6).hex()}"
            with _address(draft) as address:
                end.bind(address)
            end.listen(128)
            # One that doesn't listen yet would be swept away.
            self._path = draft.rename(draft.with_name(draft.name[1:]))
        except (OSError, HostError) as error:
            end.close()
            log.warning("`zeish shell` and the like won't reach this process. %s", error)
        else:
            end.setblocking(False)
            self._tasks.spawn(self._accept(end)).add_done_callback(lambda _: end.close())

    async def _accept(self, end: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(end)
            except OSError:  # it has no descriptor left
                await asyncio.sleep(1)
            else:
                self._tasks.spawn(self._converse(connection))

    async def _converse(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_LINE)
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            if _is_this_user(connection):
                answering = self._tasks.spawn(self._answer(json.loads(await reader.readline()), writer))
                try:
                    await reader.read(1)  # a caller that hangs up cancels its request
                finally:
                    answering.cancel()

    async def _answer(self, request: Json, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            if not request:
                found = [asdict(target) | {"pid": os.getpid()} for target in self._targets()]
                return writer.write(json.dumps({"targets": found}).encode() + b"\n")
            async with contextlib.aclosing(self._serve(request)) as lines:
                async for line in lines:
                    writer.write(line + b"\n")
                    await writer.drain()

    async def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
        await self._tasks.cancel()


async def ask(path: Path, request: Json) -> AsyncGenerator[bytes]:
    """Raises OSError."""
    with _address(path) as address:
        reader, writer = await asyncio.open_unix_connection(address, limit=_LONGEST_LINE)
    with contextlib.closing(writer):
        writer.write(json.dumps(request).encode() + b"\n")
        while (line := await reader.readline()).endswith(b"\n"):
            yield line


async def targets(home: Home) -> list[Target]:
    """A process that is stopped or stuck isn't waited for."""

    async def of(path: Path) -> list[Target]:
        try:
            async with asyncio.timeout(patience(5)):
                listed = [one async for line in ask(path, {}) for one in json.loads(line)["targets"]]
            return [Target(**one | {"socket": str(path)}) for one in listed]
        except ConnectionRefusedError:  # its process was killed
            path.unlink(missing_ok=True)
        except (OSError, ValueError, TypeError) as error:
            log.info("%s doesn't answer. %s", path, error)
        return []

    return [one for found in await asyncio.gather(*map(of, home.path.glob("control/[!.]*"))) for one in found]
