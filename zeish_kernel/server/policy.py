"""What a server lets its clients choose."""

from __future__ import annotations

from dataclasses import dataclass

from zeish_kernel.api.shared_settings import DEFAULT_SERVER, SHARED
from zeish_kernel.base.home import Home
from zeish_kernel.base.sizes import format_size
from zeish_kernel.errors import SettingsError
from zeish_kernel.sandboxes import Host
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.settings import Settings

MAX_JSON = 16 << 20


@dataclass(frozen=True)
class Limits:
    machines: int
    memory: int
    vcpus: int
    requests_per_second: int
    token_seconds: int
    kernel_seconds: float
    """How long a remote kernel waits for its client."""


class ServerHost(Host):
    """Its clients hold the key, but may reach nothing of the server's host that its settings don't give."""

    trusts_caller = False

    def __init__(
        self, home: Home, base: Settings, limits: Limits, key: str, name: str = DEFAULT_SERVER
    ) -> None:
        # A name has no `@`, so no realm's glob takes in another's scopes.
        self.suffix = "" if name == DEFAULT_SERVER else f"@{name}@"
        """What sets its stored names apart from those of a server with another name."""
        super().__init__(home, limits.machines, "api" + self.suffix)
        self._base, self._limits, self._key = base, limits, key
        self.hidden = (key,)

    def settings(self, origin: Origin) -> Settings:
        base, limits = self._base, self._limits
        chosen = Settings(**base.trait_values())
        chosen.envs, chosen.secrets, chosen.env_file, chosen.data_folders = (), (), "", ()
        for name, value in origin.settings.items():
            if name not in SHARED and (name, value) != ("workspace", "none"):
                raise SettingsError(
                    f"A client can't set `{name[:80]}` on a server", f"use {', '.join(SHARED)}"
                )
            setattr(chosen, name, value)
        chosen.workspace, chosen.workspace_root, chosen.snapshot, chosen.snapshot_scope = "none", "", "", ""
        chosen.memory, chosen.vcpus = chosen.memory or base.memory, chosen.vcpus or base.vcpus
        chosen.max_clones = min(base.max_clones, limits.machines)
        for name, most in (("memory", limits.memory), ("vcpus", limits.vcpus), ("disk", base.disk)):
            if (getattr(chosen, name) or 0) > most:
                shown = most if name == "vcpus" else format_size(most)
                raise SettingsError(f"This server allows `{name}` up to {shown}", "ask for less")
        for entry in chosen.envs:
            if "=" not in entry:
                raise SettingsError(
                    "A server reads none of its own variables for `envs`", f"send {entry}=value"
                )
            if self._key in entry:
                raise SettingsError(
                    "`envs` holds the server's key, which must not enter a guest", "leave it out"
                )
        for secret in chosen.secrets:
            if not secret.value:
                raise SettingsError(
                    "A server reads none of its own variables for `secrets`",
                    f"send the value of {secret.name}",
                )
        # A listed name or range is admitted even if it is private, so "internet" covers no other entry.
        if beyond := set(chosen.network) - {*base.network, "none"}:
            raise SettingsError(
                f"This server's `network` setting doesn't list {min(beyond)[:100]!r}",
                f"choose from none, {', '.join(base.network)}, or have it added there",
            )
        chosen.mask_envs()
        return chosen
