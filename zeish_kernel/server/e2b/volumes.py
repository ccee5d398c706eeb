"""E2B's volumes: the routes that take the key, and those for one volume's files, which take its token."""

from __future__ import annotations

import asyncio
import contextlib
import json
from typing import Any

from pydantic import ValidationError

from zeish_kernel.api import operations as ops
from zeish_kernel.api import volumes as v
from zeish_kernel.api.exceptions import AuthenticationException
from zeish_kernel.kernel.message import Json
from zeish_kernel.server.api import NoSuchMethod
from zeish_kernel.server.bodies import as_object
from zeish_kernel.server.e2b.base import Route
from zeish_kernel.server.e2b.control import Control

_PURPOSE = "volume"
_AT_ONCE = 500
_KINDS: dict[tuple[str, str], type[v.InVolume[Any]]] = {
    ("path", "GET"): v.GetVolumeFile,
    ("path", "PATCH"): v.UpdateVolumeFile,
    ("path", "DELETE"): v.RemoveVolumeFile,
    ("dir", "GET"): v.ListVolumeFiles,
    ("dir", "POST"): v.MakeVolumeFolder,
    ("file", "GET"): v.ReadVolumeFile,
    ("file", "PUT"): v.WriteVolumeFile,
}


def _summary(info: v.VolumeInfo) -> Json:
    return {"volumeID": info.volume_id, "name": info.name}


def _access(request: Control, info: v.VolumeInfo) -> Json:
    """Without the domain, a client that has no E2B_VOLUME_API_URL would send the token and the files to E2B."""
    request.ids = (info.volume_id,)
    return {**_summary(info), "token": request.lasting(_PURPOSE, info.volume_id), "domain": request.domain}


async def create_volume(request: Control) -> None:
    request.reply(
        _access(request, await request.host.call(v.CreateVolume(name=request.given.get("name", "")))), 201
    )


async def list_volumes(request: Control) -> None:
    request.reply([*map(_summary, (await request.host.call(v.ListVolumes(limit=1000))).items)])


async def get_volume(request: Control) -> None:
    request.reply(_access(request, await request.host.call(v.GetVolume(volume_id=request.path_kwargs["id"]))))


async def destroy_volume(request: Control) -> None:
    if not (await request.host.call(v.DestroyVolume(volume_id=request.path_kwargs["id"]))).done:
        raise v.VolumeNotFoundException("There is no such volume", "list the volumes to see theirs")
    request.reply(None, 204)


def _entry(stat: v.VolumeEntryStat) -> Any:
    return ops.adapter(v.VolumeEntryStat).dump_python(stat, mode="json", exclude_none=True)


class Content(Route):
    label = "E2BVolumeContent"

    def authenticate(self) -> object:
        token = self.request.headers.get("Authorization", "").partition(" ")[2].strip()
        if not self.is_opened_by(token, _PURPOSE, self.path_kwargs["id"]):
            raise AuthenticationException(
                "The token is missing, or is not this volume's", "get it from `Volume.connect`"
            )
        return self.path_kwargs["id"]

    async def _operation(self) -> v.InVolume[Any]:
        if not (kind := _KINDS.get((self.path_kwargs["part"], self.request.method or ""))):
            raise NoSuchMethod("This path doesn't take that method", "see E2B's description of it")
        given: Json = as_object(await self.whole_body()) if kind is v.UpdateVolumeFile else {}
        given |= {name: values[0] for name, values in self.request.query_arguments.items()}
        known = {name: given[name] for name in kind.model_fields if name in given}
        try:
            return kind.model_validate({**known, "volume_id": self.path_kwargs["id"]})
        except ValidationError as error:
            raise ops.refusal(error) from None

    async def answer(self) -> None:
        operation = await self._operation()
        if operation.shape == "stream":
            self.set_header("Content-Type", "application/octet-stream")
            async with contextlib.aclosing(self.host.stream(operation)) as chunks:
                async for chunk in chunks:
                    self.write(chunk)
                    await self.flush()
            return
        operation.feed(self.inflow.chunks())
        answer = await self.host.call(operation)
        if isinstance(answer, list):
            await self._reply_in_parts(answer)
        elif isinstance(answer, v.VolumeEntryStat):
            self.reply(_entry(answer), 201 if self.request.method in ("POST", "PUT") else 200)
        else:
            self.reply(None, 204)

    async def _reply_in_parts(self, entries: list[v.VolumeEntryStat]) -> None:
        self.write("[")
        for at in range(0, len(entries), _AT_ONCE):
            some = json.dumps([*map(_entry, entries[at : at + _AT_ONCE])]).encode()
            self.gather(b"," * bool(at) + some[1:-1])
            await asyncio.sleep(0)
        self.write("]")


RULES: list[Any] = [
    ("/volumes", Control, {"actions": {"POST": create_volume, "GET": list_volumes}}),
    ("/volumes/(?P<id>[^/]+)", Control, {"actions": {"GET": get_volume, "DELETE": destroy_volume}}),
    ("/volumecontent/(?P<id>[^/]+)/(?P<part>path|dir|file)", Content),
]
