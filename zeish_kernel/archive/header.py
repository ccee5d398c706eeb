"""An archive's first record. Only sizes, labels and the guest's own settings are read from it."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from zeish_guest import wire
from zeish_kernel.archive.stream import BadArchive
from zeish_kernel.base import drivers
from zeish_kernel.base.fields import Fields
from zeish_kernel.errors import RequestRefused, SettingsError, SnapshotError, ZeishError
from zeish_kernel.settings import Settings
from zeish_kernel.store import names
from zeish_kernel.store.records import Hardware, Manifest, Moment, Platform, Vmm

LIMIT = 1 << 20
_DEVICES = {("image", "disk", "link"), ("image", "disk", "link", "net")}


@dataclass(frozen=True)
class ImageSettings:
    """How the image is run. All of it is used inside the guest alone."""

    python: str
    env: dict[str, str]
    workdir: str
    user: str


@dataclass(frozen=True)
class Header:
    name: str
    manifest: Manifest
    image: ImageSettings

    def dumps(self) -> bytes:
        return json.dumps(
            {"name": self.name, "image": asdict(self.image), **json.loads(self.manifest.dumps())}
        ).encode()

    @classmethod
    def loads(cls, record: bytes) -> Header:
        try:
            fields = Fields(wire.load_object(record))
            manifest = Manifest(_platform(fields.inner("platform")), _moment(fields.inner("moment")))
            return cls(names.check(fields.text("name")), manifest, _image(fields.inner("image")))
        except (wire.ProtocolError, RequestRefused, SettingsError, SnapshotError, ValueError) as error:
            cause = error.cause if isinstance(error, ZeishError) else error
            raise BadArchive(f"its header is wrong ({cause})") from None


def _word(fields: Fields, name: str, pattern: str) -> str:
    if not re.fullmatch(pattern, text := fields.text(name, 300)):
        raise ValueError(f"`{name}` can't be {text!r}")
    return text


def _platform(fields: Fields) -> Platform:
    vmm, hardware = fields.inner("vmm"), fields.inner("hardware")
    sizes = {name: hardware.whole(name) or 0 for name in ("memory", "vcpus", "disk")}
    checked = Settings(**sizes)
    devices = tuple(hardware.texts("devices", 8))
    if devices not in _DEVICES or any(getattr(checked, name) != size for name, size in sizes.items()):
        raise ValueError("no machine has such devices")
    version = r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}"
    identity = (
        _word(vmm, "name", "|".join(map(re.escape, drivers.declared()))),
        _word(vmm, "version", version),
        _word(vmm, "format", version),
    )
    platform = Platform(
        Vmm(*identity, _word(vmm, "cpu", "[ -~]+"), ""),
        Hardware(sizes["memory"], sizes["vcpus"], sizes["disk"], devices),
        _word(fields, "image", "[0-9a-f]{64}"),
        _word(fields, "image_name", r"\w[\w.-]*"),
        _word(fields, "linux", r"[\w.+~-]+"),
        fields.whole("link") or 0,
    )
    return replace(platform, imported=True)


def _moment(fields: Fields) -> Moment:
    taken: Any = _word(fields, "taken", "cell|idle|template|disk")
    pending = fields.texts("pending", 10_000, 256)
    return Moment(
        taken,
        fields.text("cell"),
        pending,
        fields.whole("count") or 0,
        fields.text("code"),
        fields.text("message"),
    )


def _image(fields: Fields) -> ImageSettings:
    env = fields.inner("env")
    variables = {name: env.text(name, 1 << 16) for name in env.names(10_000, 1 << 16)}
    return ImageSettings(fields.text("python"), variables, fields.text("workdir"), fields.text("user"))
