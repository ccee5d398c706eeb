"""What the store knows of a snapshot."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from zeish_kernel.errors import SnapshotError

MANIFEST_FORMAT = 1


@dataclass(frozen=True)
class Hardware:
    """A machine's size and devices. They are fixed once it is saved."""

    memory: int
    vcpus: int
    disk: int
    devices: tuple[str, ...]
    """Of `image` (vda), `disk` (vdb), `link` and `net`."""


@dataclass(frozen=True)
class Vmm:
    """A VMM on this host, and what a snapshot must record to know where it loads."""

    name: str
    version: str
    format: str
    """The version of its saved device state."""
    cpu: str
    """The CPU that its guests see."""
    program: str
    """Where it is. This is never read back from a snapshot."""


@dataclass(frozen=True)
class Platform:
    """What a machine is made of. Its snapshots keep it, whatever the settings say later."""

    vmm: Vmm
    hardware: Hardware
    image: str
    """The image's id."""
    image_name: str
    linux: str
    """The kernel's release. The kernel itself is in the machine's memory."""
    link: int
    imported: bool = False
    """It came from an archive, or descends from one that did."""


@dataclass(frozen=True)
class Moment:
    """Where the Jupyter kernel was when a snapshot was taken."""

    taken: Literal["cell", "idle", "template", "disk", "busy"] = "idle"
    """A `busy` machine has a cell that ignores interrupts, and wakes with that still running."""
    """`disk` is a disk alone, to be booted."""
    cell: str = ""
    """For `cell`, the request inside which a copy wakes."""
    pending: list[str] = field(default_factory=list)
    """Requests under way. A copy's answers to them go to nobody."""
    count: int = 0
    """The execution count of the last cell."""
    code: str = ""
    """The start of that cell."""
    message: str = ""
    hung: bool = False
    """Its cell had ignored an interrupt."""


@dataclass(frozen=True)
class Manifest:
    platform: Platform
    moment: Moment

    def dumps(self) -> str:
        platform = replace(self.platform, vmm=replace(self.platform.vmm, program=""))
        return json.dumps({"format": MANIFEST_FORMAT, **asdict(replace(self, platform=platform))})

    @classmethod
    def loads(cls, text: str) -> Manifest:
        data = json.loads(text)
        if data["format"] != MANIFEST_FORMAT:
            raise SnapshotError(f"A snapshot has manifest format {data['format']}", "upgrade zeish-kernel")
        platform = data["platform"]
        hardware = Hardware(**{**platform["hardware"], "devices": tuple(platform["hardware"]["devices"])})
        platform = Platform(**{**platform, "vmm": Vmm(**platform["vmm"]), "hardware": hardware})
        return cls(platform, Moment(**data["moment"]))


@dataclass(frozen=True)
class Node:
    """A snapshot. `memory` and `disk` name layers, and stand for the content of the chain that ends there."""

    id: str
    parent: str | None
    created: float
    memory: str | None
    disk: str
    manifest: Manifest


RefKind = Literal["name", "auto", "kept", "ended", "held", "template", "restart"]


@dataclass(frozen=True)
class Ref:
    """A reason to keep a node.

    `name` is a user's, and stays until it is removed. `auto`, `kept` and `ended` age out. `held` is a program's,
    such as a kernelspec's. `template` and `restart` are the package's own.
    """

    scope: str
    kind: RefKind
    name: str = ""
