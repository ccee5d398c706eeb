"""Gives a machine from a snapshot made before 0.2.0 today's workspace: see the guest's `standalone.py`."""

from __future__ import annotations

import asyncio
import contextlib
import io
import shlex
import zipfile
from collections.abc import Callable
from typing import Any

from zeish_guest import wire
from zeish_kernel.errors import GuestError
from zeish_kernel.images.records import Image
from zeish_kernel.link import Channel, Link
from zeish_kernel.machine import initramfs

_CODE = "/tmp/.zeish-standalone.zip"


class Standalone:
    def __init__(self, link: Link, image: Callable[[], Image]) -> None:
        self._link, self._image = link, image
        self._starting = asyncio.Lock()
        self._is_running = False

    def open(self, service: str, limit: int) -> Channel:
        return _Call(self._link.open("ports.connect"), self, service, limit)

    async def start(self) -> None:
        """A snapshot of this machine may hold it already."""
        async with self._starting:
            if not self._is_running:
                try:
                    await self._call("ports.connect", {"port": wire.STANDALONE_PORT}, b"")
                except GuestError:
                    await self._install()
                self._is_running = True

    async def _install(self) -> None:
        with zipfile.ZipFile(code := io.BytesIO(), "w") as archive:
            for name, source in initramfs.sources().items():
                archive.writestr(name, source)
        await self._call("files.write", {"path": _CODE}, code.getvalue())
        image = self._image()
        main = f"import sys; sys.path[0] = {_CODE!r}; from zeish_guest.standalone import main; main({image.user!r})"
        line = f"{shlex.join([image.python, '-c', main])}; status=$?; rm {_CODE}; exit $status"
        if (await self._call("commands.run", {"cmd": line, "user": "0", "cwd": "/"})).get("exit_code") != 0:
            raise GuestError("This snapshot's machine can't run today's workspace", cure="restart the kernel")

    async def _call(self, service: str, args: dict[str, Any], body: bytes | None = None) -> dict[str, Any]:
        """Its last message."""
        last: dict[str, Any] = {}
        with self._link.open(service) as channel:
            await channel.send(args)
            if body:
                await channel.send({}, body)
            if body is not None:
                await channel.send({})
            async for last, _ in channel:  # noqa: B007
                pass
        return last


class _Call(Channel):
    """Its messages travel on a connection to a port, each after its length."""

    def __init__(self, port: Channel, standalone: Standalone, service: str, limit: int) -> None:
        vars(self).update(vars(port))
        self._port, self._standalone, self._service, self._limit = port, standalone, service, limit
        self._buffer = bytearray()

    async def send(self, data: dict[str, Any], *blobs: bytes, ahead: int = wire.WINDOW) -> None:
        if service := self._service:
            self._service = ""
            await self._standalone.start()
            await self._port.send({"port": wire.STANDALONE_PORT})
            await self.send({"name": service})
        message = wire.encode(data, *blobs)
        await self._port.send({}, len(message).to_bytes(8) + message)

    async def read(self) -> bytes | None:
        buffer = self._buffer
        while len(buffer) < 8 or len(buffer) < (end := 8 + int.from_bytes(buffer[:8])):
            if len(buffer) > self._limit:
                raise GuestError("The guest's answer is too long.")
            if not (blobs := (await self._port.receive()).blobs):
                return None
            buffer += blobs[0]
        message = bytes(buffer[8:end])
        del buffer[:end]
        if message[8:18] == b'{"error": ':
            with contextlib.suppress(wire.ProtocolError):
                raise GuestError(str(wire.decode(message)[0].get("error")))
        return message
