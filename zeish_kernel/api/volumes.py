"""The operations on volumes, with their records and exceptions."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Generic, TypeVar

from pydantic import Field

from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import NotFoundException, SandboxException
from zeish_kernel.api.operations import Listing, Name, Operation, Page, Path, at

T = TypeVar("T")
Id = Annotated[int, Field(ge=0, lt=(1 << 32) - 1)]


class VolumeException(SandboxException):
    """A volume's name or a path in it is taken, or that path is of another kind."""

    code = "volume_error"


class VolumeNotFoundException(NotFoundException):
    """There is no such volume."""

    code = "volume_not_found"


class VolumePathNotFoundException(NotFoundException):
    """The volume has nothing at that path."""

    code = "volume_path_not_found"


@dataclass
class VolumeInfo:
    volume_id: str
    name: str


class VolumeFileType(StrEnum):
    FILE = "file"
    DIRECTORY = "directory"
    SYMLINK = "symlink"


@dataclass
class VolumeEntryStat:
    """What lies at a path of a volume. It keeps one time, which is all three."""

    name: str
    type: VolumeFileType
    path: str
    size: int
    mode: int
    uid: int
    gid: int
    atime: datetime
    mtime: datetime
    ctime: datetime
    target: str | None = None


@at("POST /volumes", VolumeInfo)
class CreateVolume(Operation[VolumeInfo]):
    """Make an empty volume, which stays until it is destroyed."""

    name: str = Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=200)


@at("GET /volumes", Page[VolumeInfo])
class ListVolumes(Listing[VolumeInfo]):
    """List the volumes, by name."""


class OnVolume(Operation[T], Generic[T]):
    volume_id: Name


@at("GET /volumes/{volume_id}", VolumeInfo)
class GetVolume(OnVolume[VolumeInfo]):
    """Describe a volume, by its id or its name."""


@at("DELETE /volumes/{volume_id}", r.Done)
class DestroyVolume(OnVolume[r.Done]):
    """Delete a volume with all its files, even if sandboxes mount it."""


class InVolume(OnVolume[T], Generic[T]):
    """`path` starts at the volume's root, and no link on it is followed."""

    path: Path


class WithRights(InVolume[VolumeEntryStat]):
    """What is left out stays as it is. A new entry belongs to 1000:1000, and anyone may write to it."""

    uid: Id | None = None
    gid: Id | None = None
    mode: int | None = Field(default=None, ge=0, le=0o777)


@at("GET /volumes/{volume_id}/files/content", bytes, "stream")
class ReadVolumeFile(InVolume[bytes]):
    """Read a volume's file."""


@at("PUT /volumes/{volume_id}/files/content", VolumeEntryStat, "upload")
class WriteVolumeFile(WithRights):
    """Write a volume's file and any missing folders, whole or not at all. Without `force` it must be new."""

    force: bool = True


@at("GET /volumes/{volume_id}/files", list[VolumeEntryStat])
class ListVolumeFiles(InVolume[list[VolumeEntryStat]]):
    """List a volume's folder."""

    depth: int = Field(default=1, ge=1, le=100)


@at("DELETE /volumes/{volume_id}/files", r.Done)
class RemoveVolumeFile(InVolume[r.Done]):
    """Remove a volume's file, or a folder with all in it."""


@at("GET /volumes/{volume_id}/files/info", VolumeEntryStat)
class GetVolumeFile(InVolume[VolumeEntryStat]):
    """Describe a volume's file, folder or link."""


@at("PATCH /volumes/{volume_id}/files/info", VolumeEntryStat)
class UpdateVolumeFile(WithRights):
    """Change the owner or the mode of what lies in a volume."""


@at("POST /volumes/{volume_id}/files/folders", VolumeEntryStat)
class MakeVolumeFolder(WithRights):
    """Make a folder in a volume. With `force` those above it are made too, and it may be there already."""

    force: bool = False
