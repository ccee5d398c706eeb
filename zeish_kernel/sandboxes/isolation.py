"""The settings of a front that runs strangers' code, which must not fall back to emulation unasked."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zeish_kernel import settings
from zeish_kernel.api.shared_settings import SDK_DEFAULTS
from zeish_kernel.base import drivers
from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import log
from zeish_kernel.errors import HostError
from zeish_kernel.machine import choice


async def settings_for(command: str, arguments: Mapping[str, Any]) -> settings.Settings:
    """Its `vmm` is never `auto`, so that no later snapshot or probe can change the isolation."""
    chosen = settings.load(Path.cwd(), arguments=arguments, defaults=SDK_DEFAULTS, warn=log.warning)
    vmm, reason = await choice.choose(Home(), chosen.vmm, log.info)
    if drivers.is_emulated(vmm.name):
        emulation = f"{drivers.title(vmm.name)}'s emulation, which is no security boundary"
        if chosen.vmm != vmm.name:
            raise HostError(
                f"`zeish {command}` would use {emulation}, because {reason}",
                f'use a host with KVM, or accept that with `--vmm {vmm.name}` or vmm = "{vmm.name}"',
            )
        log.warning("Machines run under %s.", emulation)
    chosen.vmm = vmm.name
    return chosen
