"""What a sandbox was made with."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from zeish_kernel.api.records import VolumeMount
from zeish_kernel.settings import Settings, secrets


@dataclass
class Branch:
    """The work of a notebook's clone."""

    scope: str
    """The notebook's."""
    name: str
    notebook: str
    """Its name, without the suffix."""


@dataclass
class Origin:
    """Its clones share it. A paused one's settings are worked out again from it."""

    scope: str
    folder: str
    settings: dict[str, Any]
    timeout: float
    is_fork: bool = False
    owner: str = ""
    """As for `CreateHere`."""
    branch: Branch | None = None
    public_ports: bool = False
    volume_mounts: list[VolumeMount] = field(default_factory=list)

    def take_secrets(self, chosen: Settings) -> None:
        """From then on the values are in `secrets` alone, which a pause leaves out."""
        if "secrets" in self.settings or chosen.masked_envs:
            self.settings["secrets"] = chosen.secrets
        if chosen.masked_envs:
            given = {
                entry.partition("=")[0]
                for entry in Settings(envs=self.settings.get("envs", chosen.envs)).envs
            }
            last = {entry.partition("=")[0]: entry for entry in chosen.envs}
            self.settings["envs"] = [
                one for name, one in last.items() if name in given or one in chosen.masked_envs
            ]

    def without_values(self) -> Origin:
        if "secrets" not in self.settings:
            return self
        stored = secrets.table(secrets.read(self.settings["secrets"]), values=False)
        return replace(self, settings=self.settings | {"secrets": stored})
