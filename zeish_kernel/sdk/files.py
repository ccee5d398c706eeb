"""A sandbox's files. A relative path starts at its working folder, and transfers run beside any cell."""

from __future__ import annotations

import asyncio
import builtins
import os
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from typing import IO, Any, Literal

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import FileNotFoundException, InvalidArgumentException
from zeish_kernel.api.records import EntryInfo, FilesystemEvent
from zeish_kernel.sdk import engine
from zeish_kernel.sdk.handle import Callback, Handle
from zeish_kernel.sdk.watching import AsyncWatchHandle

Data = str | bytes | bytearray | memoryview | IO[Any] | Iterable[bytes] | AsyncIterable[bytes]
GuestPath = str | os.PathLike[str]
MAX_WHOLE = 1 << 30
"""The most that `read` gathers in memory, since a guest can send without end."""
_CHUNK = 1 << 20


def encoded(text: str) -> bytes:
    """UTF-8, in which a byte that Python had escaped, as in a file's name, is that byte again."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidArgumentException(
            f"The text has half a surrogate pair at index {error.start}", "mend it, or give bytes"
        ) from None


async def _pieces(data: Any, caller: asyncio.AbstractEventLoop | None) -> AsyncIterator[Any]:
    """Runs on the engine's thread, which a slow source must not hold up."""
    if isinstance(data, str | bytes | bytearray | memoryview):
        yield data
    elif caller and isinstance(data, AsyncIterable):
        source = aiter(data)

        async def take() -> Any:
            return await anext(source, None)

        while (
            piece := await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(take(), caller))
        ) is not None:
            yield piece
    elif hasattr(data, "read"):
        while piece := await asyncio.to_thread(data.read, _CHUNK):
            yield piece
    elif isinstance(data, Iterable):
        pieces = iter(data)
        while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
            yield piece
    else:
        yield data


async def _chunks(data: Data, caller: asyncio.AbstractEventLoop | None) -> AsyncIterator[bytes]:
    async for piece in _pieces(data, caller):
        if not isinstance(piece, str | bytes | bytearray | memoryview):
            raise InvalidArgumentException(
                f"A {type(piece).__name__} can't be written",
                "give text, bytes, an open file or chunks of bytes",
            )
        view = memoryview(encoded(piece) if isinstance(piece, str) else piece).cast("B")
        for start in range(0, len(view), _CHUNK):
            yield bytes(view[start : start + _CHUNK])


def chunks_of(data: Data) -> AsyncIterator[bytes]:
    return _chunks(data, None if engine.is_blocking.get() else asyncio.get_running_loop())


async def _compressed(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    deflater = zlib.compressobj(wbits=zlib.MAX_WBITS | 16)
    async for chunk in chunks:
        if piece := await asyncio.to_thread(deflater.compress, chunk):
            yield piece
    yield deflater.flush()


async def whole(chunks: engine.Stream[bytes]) -> bytearray:
    data = bytearray()
    async with chunks:
        async for chunk in chunks:
            data += chunk
            if len(data) > MAX_WHOLE:
                raise InvalidArgumentException("That is over 1 GiB", 'read it with format="stream"')
    return data


async def read_as(format: str, chunks: engine.Stream[bytes]) -> Any:
    if format not in ("text", "bytes", "stream"):
        raise InvalidArgumentException(f"`format` can't be {format!r}", "use text, bytes or stream")
    if format == "stream":
        return await chunks.begin()
    data = await whole(chunks)
    return data.decode(errors="replace") if format == "text" else data


class AsyncFiles:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    async def read(
        self, path: GuestPath, format: Literal["text", "bytes", "stream"] = "text", user: str | None = None
    ) -> Any:
        """By `format`: a `str` or a `bytearray` of up to 1 GiB, or a `stream` of `bytes` in bounded memory."""
        return await read_as(format, self._handle.stream(ops.ReadFile, path=os.fspath(path), user=user))

    async def write(
        self,
        path: GuestPath,
        data: Data,
        user: str | None = None,
        *,
        metadata: Mapping[str, str] | None = None,
        gzip: bool = False,
        use_octet_stream: bool | None = None,
    ) -> EntryInfo:
        """Write a file, with any missing folders. Until all has arrived, the old file stays.

        `data` is text, bytes, an open file or an iterator of chunks. `metadata` is up to 4 KiB of ASCII texts.
        `gzip` compresses it on its way. Every upload is an octet stream.
        """
        if any("=" in name for name in metadata or ()):
            raise InvalidArgumentException("A name in `metadata` has a `=`", "leave that out")
        pairs = [f"{name}={value}" for name, value in (metadata or {}).items()]
        operation = self._handle.make(
            ops.WriteFile, path=os.fspath(path), user=user, metadata=pairs, gzip=gzip
        )
        chunks = chunks_of(data)
        operation.feed(_compressed(chunks) if gzip else chunks)
        return await engine.run(self._handle.backend.call(operation))

    async def write_files(
        self, /, files: Iterable[Mapping[str, Any]], user: str | None = None, **options: Any
    ) -> builtins.list[EntryInfo]:
        """Write each `{"path": ..., "data": ...}`, with the options of `write`."""
        return [await self.write(file["path"], file["data"], user, **options) for file in files]

    async def list(
        self, path: GuestPath = ".", depth: int = 1, user: str | None = None
    ) -> builtins.list[EntryInfo]:
        """A folder's entries, down to `depth`."""
        return await self._handle.call(ops.ListFiles, path=os.fspath(path), depth=depth, user=user)

    async def get_info(self, path: GuestPath, user: str | None = None) -> EntryInfo:
        """A file's or a folder's entry."""
        return await self._handle.call(ops.GetFile, path=os.fspath(path), user=user)

    async def exists(self, path: GuestPath, user: str | None = None) -> bool:
        """Whether anything has that path."""
        try:
            await self.get_info(path, user)
        except FileNotFoundException:
            return False
        return True

    async def remove(self, path: GuestPath, user: str | None = None) -> None:
        """Remove a file, or a folder with all in it. It need not exist."""
        await self._handle.call(ops.RemoveFile, path=os.fspath(path), user=user)

    async def rename(self, old_path: GuestPath, new_path: GuestPath, user: str | None = None) -> EntryInfo:
        """Move a file or a folder."""
        return await self._handle.call(
            ops.RenameFile, old_path=os.fspath(old_path), new_path=os.fspath(new_path), user=user
        )

    async def make_dir(self, path: GuestPath, user: str | None = None) -> bool:
        """Make a folder and those above it. False if it was already there."""
        return (await self._handle.call(ops.MakeFolder, path=os.fspath(path), user=user)).done

    async def watch_dir(
        self,
        path: GuestPath,
        on_event: Callback[FilesystemEvent] = None,
        on_exit: Callback[Exception] = None,
        *,
        user: str | None = None,
        recursive: bool = False,
        include_entry: bool = False,
    ) -> AsyncWatchHandle:
        """Note what changes in a folder, for the handle's `get_new_events`, or for `on_event`."""
        if on_event and engine.is_blocking.get():
            raise InvalidArgumentException(
                "`on_event` needs `AsyncSandbox`", "call the handle's `get_new_events`"
            )
        watcher = await self._handle.call(
            ops.CreateWatcher,
            path=os.fspath(path),
            user=user,
            recursive=recursive,
            include_entry=include_entry,
        )
        return AsyncWatchHandle(self._handle, watcher.watcher_id, on_event, on_exit)
