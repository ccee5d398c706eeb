"""A volume: named storage that outlives sandboxes, here or on a server."""

from __future__ import annotations

import builtins
import os
from typing import Any, Literal, TypeVar

from zeish_kernel.api import volumes as v
from zeish_kernel.api.operations import Backend
from zeish_kernel.sdk import engine, files
from zeish_kernel.sdk.files import Data, GuestPath
from zeish_kernel.sdk.handle import AsyncPaginator, backend_for

T = TypeVar("T")


class AsyncVolume:
    """Get one from `create` or `connect`. A path starts at its root."""

    def __init__(self, backend: Backend, info: v.VolumeInfo) -> None:
        self._backend = backend
        self.volume_id, self.name = info.volume_id, info.name
        vars(self).update(
            list=self.list_files, get_info=self.get_file_info
        )  # as in E2B, each has two meanings

    def __repr__(self) -> str:
        return f"<volume {self.name}>"

    @classmethod
    async def create(
        cls, name: str, *, api_url: str | None = None, api_key: str | None = None
    ) -> AsyncVolume:
        """An empty volume. Its name is letters, digits, `_` and `-`, and no other volume's."""
        backend = backend_for(api_url, api_key)
        return cls(backend, await engine.run(backend.call(v.CreateVolume(name=name))))

    @classmethod
    async def connect(
        cls, volume_id: str, *, api_url: str | None = None, api_key: str | None = None
    ) -> AsyncVolume:
        """A volume by its id or its name."""
        info = await AsyncVolume.get_info(volume_id, api_url=api_url, api_key=api_key)
        return cls(backend_for(api_url, api_key), info)

    @staticmethod
    async def get_info(volume_id: str, *, api_url: str | None = None, api_key: str | None = None) -> Any:
        """A volume's `VolumeInfo`. On a volume, this is `get_file_info`."""
        return await engine.run(backend_for(api_url, api_key).call(v.GetVolume(volume_id=volume_id)))

    @staticmethod
    async def list(*, api_url: str | None = None, api_key: str | None = None) -> builtins.list[Any]:
        """The `VolumeInfo` of each volume, by name. On a volume, this is `list_files`."""
        pages, found = AsyncPaginator(backend_for(api_url, api_key), v.ListVolumes(limit=1000)), []
        while pages.has_next:
            found += await pages.next_items()
        return found

    @staticmethod
    async def destroy(volume_id: str, *, api_url: str | None = None, api_key: str | None = None) -> bool:
        """Delete a volume with all its files. False if there is none with that id."""
        operation = v.DestroyVolume(volume_id=volume_id)
        return (await engine.run(backend_for(api_url, api_key).call(operation))).done

    def _make(self, kind: type[v.InVolume[T]], path: GuestPath, **arguments: Any) -> v.InVolume[T]:
        given = {name: value for name, value in arguments.items() if value is not None}
        return kind(volume_id=self.volume_id, path=os.fspath(path), **given)

    async def _call(self, kind: type[v.InVolume[T]], path: GuestPath, **arguments: Any) -> T:
        return await engine.run(self._backend.call(self._make(kind, path, **arguments)))

    async def read_file(self, path: GuestPath, format: Literal["text", "bytes", "stream"] = "text") -> Any:
        """As a sandbox's `files.read`."""
        return await files.read_as(
            format, engine.Stream(self._backend.stream(self._make(v.ReadVolumeFile, path)))
        )

    async def write_file(
        self,
        path: GuestPath,
        data: Data,
        uid: int | None = None,
        gid: int | None = None,
        mode: int | None = None,
        force: bool | None = None,
    ) -> v.VolumeEntryStat:
        """Write a file, with any missing folders. `data` is as for `files.write`. With `force=False` it must be new."""
        operation = self._make(v.WriteVolumeFile, path, uid=uid, gid=gid, mode=mode, force=force)
        operation.feed(files.chunks_of(data))
        return await engine.run(self._backend.call(operation))

    async def list_files(
        self, path: GuestPath = "/", depth: int | None = None
    ) -> builtins.list[v.VolumeEntryStat]:
        """A folder's entries, down to `depth`."""
        return await self._call(v.ListVolumeFiles, path, depth=depth)

    async def get_file_info(self, path: GuestPath) -> v.VolumeEntryStat:
        """The entry of a file, a folder or a link."""
        return await self._call(v.GetVolumeFile, path)

    async def exists(self, path: GuestPath) -> bool:
        """Whether anything has that path."""
        try:
            await self.get_file_info(path)
        except v.VolumePathNotFoundException:
            return False
        return True

    async def make_dir(
        self,
        path: GuestPath,
        uid: int | None = None,
        gid: int | None = None,
        mode: int | None = None,
        force: bool | None = None,
    ) -> v.VolumeEntryStat:
        """Make a folder. With `force` those above it are made too, and it may be there already."""
        return await self._call(v.MakeVolumeFolder, path, uid=uid, gid=gid, mode=mode, force=force)

    async def update_metadata(
        self, path: GuestPath, uid: int | None = None, gid: int | None = None, mode: int | None = None
    ) -> v.VolumeEntryStat:
        """Change an entry's owner, group or mode."""
        return await self._call(v.UpdateVolumeFile, path, uid=uid, gid=gid, mode=mode)

    async def remove(self, path: GuestPath) -> None:
        """Remove a file, or a folder with all in it."""
        await self._call(v.RemoveVolumeFile, path)
