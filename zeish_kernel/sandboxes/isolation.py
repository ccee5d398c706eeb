"""The settings of a front that runs strangers' code, which must not fall back to emulation unasked."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zeish_kernel import settings
from zeish_kernel.api.shared_settings import SDK_DEFAULTS
from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import log
from zeish_kernel.errors import HostError
from zeish_kernel.machine import choice


async def settings_for(command: str, arguments: Mapping[str, Any]) -> settings.Settings:
    """Its `vmm` is never `auto`, so that no later snapshot or probe can change the isolation."""
    chosen = settings.load(Path.cwd(), arguments=arguments, defaults=SDK_DEFAULTS, warn=log.warning)
    vmm, reason = await choice.choose(Home(), chosen.vmm, log.info)
    if vmm.name == "qemu":
        if chosen.vmm != "qemu":
            raise HostError(
                f"`zeish {command}` would use QEMU's emulation, which is no security boundary, because {reason}",
                'use a host with KVM, or accept that with `--vmm qemu` or vmm = "qemu"',
            )
        log.warning("Machines run under QEMU's emulation, which is no security boundary.")
    chosen.vmm = vmm.name
    return chosen
