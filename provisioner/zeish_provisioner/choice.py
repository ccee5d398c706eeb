"""Chooses the kernel behind a relay: one on this host, one on a server, or one that says why there is none."""

from __future__ import annotations

import json
import os
import socket
import sys
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeish_kernel import settings
from zeish_kernel.api.shared_settings import server_address
from zeish_kernel.base.text import read_text
from zeish_kernel.errors import HostError, SettingsError, ZeishError
from zeish_provisioner.backend import Backend, Unusable

if TYPE_CHECKING:
    from zeish_kernel.kernel.spares import Spares


def _notebook(folder: Path) -> Path | None:
    """jupyter_server gives a whole path, and older ones a path from their own root."""
    name = os.environ.get("JPY_SESSION_NAME")
    if not name:
        return None
    return Path(name) if os.path.isabs(name) else folder / Path(name).name


def _spec_settings(config: str | None, spec_file: Path | None) -> dict[str, Any]:
    """From the provisioner if there was one, else from the kernelspec's own file."""
    try:
        if config is not None:
            return dict(json.loads(config))
        if spec_file:
            spec = json.loads(read_text(spec_file))
            return dict(spec.get("metadata", {}).get("kernel_provisioner", {}).get("config", {}))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise SettingsError(
            f"The kernelspec's settings can't be read ({error})", "run `zeish install`"
        ) from None
    return {}


def create(
    connection_file: Path,
    secret: bytes,
    config: str | None,
    spec_file: Path | None,
    spares: Spares | None = None,
    orders: socket.socket | None = None,
) -> Backend:
    # Jupyter keeps both across a restart.
    key = sha256(os.fsencode(connection_file.resolve()) + b"\0" + secret).hexdigest()[:32]

    def load_settings(notices: list[str]) -> settings.Settings:
        chosen = settings.load(Path.cwd(), spec=_spec_settings(config, spec_file), warn=notices.append)
        if chosen.resume == "always" and not (notebook or chosen.snapshot_scope):
            chosen.resume = "ask"  # the folder's last kernel may have been another notebook's
        return chosen

    notebook = _notebook(Path.cwd())
    try:
        if address := server_address():
            from zeish_provisioner.remote import Remote

            if spares:
                spares.clear()
            notices: list[str] = []
            return Remote(address, load_settings(notices), notices, key, notebook)
        if sys.platform != "linux":
            raise HostError(
                "Machines run only on Linux on x86-64",
                "run `zeish serve` on such a host, and set ZEISH_API_URL and ZEISH_API_KEY here",
            )
        from zeish_provisioner.local import Local

        return Local(load_settings, key, notebook, spares, orders)
    except ZeishError as error:
        if spares:
            spares.clear()
        return Unusable(error)
