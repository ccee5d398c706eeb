"""What a machine's template has set, as the guest tells it."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

from zeish_kernel.errors import GuestError, RequestRefused
from zeish_kernel.machine.machine import Machine


class Defaults(NamedTuple):
    has_user: bool = False
    has_workdir: bool = False


_known: WeakKeyDictionary[Machine, Defaults] = WeakKeyDictionary()


async def of(machine: Machine) -> Defaults:
    if machine not in _known:
        try:
            told = (await machine.call("template.get")).data
        except (GuestError, RequestRefused) as error:
            if isinstance(error, GuestError) and error.kind != "Unsupported":
                raise
            told = {}  # its sandboxd is older than templates
        _known[machine] = Defaults(bool(told.get("user")), bool(told.get("workdir")))
    return _known[machine]
