"""The drivers that exist, as each declares itself in `vmm/FOLDER/driver.json`.

The declaration is data, so that the settings and a remote client know the drivers and import none.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent / "vmm"


class Declaration(NamedTuple):
    """What is known of a driver without its code."""

    folder: str
    name: str
    """Its value of the `vmm` setting. Snapshots record it, so it never changes."""
    title: str
    """What messages call it."""
    emulated: bool
    """Its guests run without KVM, and so behind no security boundary."""
    rank: int
    """Lower isolates better."""


@cache
def declared() -> dict[str, Declaration]:
    """By name, in the order that `auto` tries them. Whatever their ranks, emulation comes last."""
    files = ROOT.glob("*/driver.json")
    found = [Declaration(file.parent.name, **json.loads(file.read_bytes())) for file in files]
    return {each.name: each for each in sorted(found, key=lambda each: (each.emulated, each.rank, each.name))}


def strictest() -> Declaration:
    return next(iter(declared().values()))


def title(name: str) -> str:
    """A name from a later release stands for itself."""
    return declared()[name].title if name in declared() else name


def is_emulated(name: str) -> bool:
    return name in declared() and declared()[name].emulated


def demands_kvm(setting: str) -> bool:
    """Whether this value of the `vmm` setting rules emulation out. `auto` doesn't."""
    return setting in declared() and not declared()[setting].emulated
