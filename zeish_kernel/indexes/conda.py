"""The conda channels that the user has configured, for conda, mamba or pixi."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from zeish_kernel.base import toml
from zeish_kernel.base.programs import which
from zeish_kernel.base.text import host_setting
from zeish_kernel.indexes.host import HostIndexes

FORGE = "conda-forge"
_FILES = (
    *(
        "/etc/conda/.condarc",
        "/etc/conda/condarc",
        "$CONDA_EXE/../../.condarc",
        "$MAMBA_ROOT_PREFIX/.condarc",
    ),
    *("~/.config/conda/.condarc", "~/.config/conda/condarc", "~/.conda/.condarc", "~/.condarc", "~/.mambarc"),
    *("$CONDA_PREFIX/.condarc", "$CONDARC", "$MAMBARC"),
)
"""The strongest last."""


@dataclass(frozen=True, repr=False)
class Channels:
    """Each is a name, or a URL that may hold a secret."""

    own: tuple[str, ...] = ()
    defaults: tuple[str, ...] = (FORGE,)
    """What `defaults` stands for. Anaconda's own channel has terms of use, so only the user can ask for it."""
    alias: str = ""
    """What goes before a name, if not the tool's default."""
    mirrors: dict[str, str] = field(default_factory=dict)
    """By a channel's name or URL."""

    def indexes(self) -> list[tuple[str, str]]:
        named = [
            ("conda", url)
            for url in (*self.own, *self.defaults, self.alias, *self.mirrors.values())
            if "://" in url
        ]
        return [*named, *([] if self.alias else [("files", _default_alias())])]

    def chosen(self, projects: Sequence[str]) -> list[str]:
        """As conda does it: a project's channels, and then the user's."""
        listed = [name for name in projects if name != "nodefaults"]
        if not listed or "nodefaults" not in projects:
            listed += self.own or ["defaults"]
        return list(
            dict.fromkeys(
                each for name in listed for each in (self.defaults if name == "defaults" else [name])
            )
        )

    def address(self, channel: str, host: HostIndexes) -> str:
        """What a build calls a channel, given its name or its URL. A lock's URL follows the mirror of its name."""
        url = channel.rstrip("/")
        name = urlsplit(url).path.strip("/")
        by_name = {own.rpartition("/")[2]: own for own in self.own if "://" in own} | self.mirrors
        if mirror := self.mirrors.get(url) or by_name.get(name):
            url = mirror
        elif self.alias and name in (url, FORGE):
            url = f"{self.alias}/{name}"
        return host.disguised(url) if "://" in url else url


def read() -> Channels:
    settings: dict[str, Any] = {}
    for file in _FILES:
        path = Path(os.path.normpath(os.path.expanduser(os.path.expandvars(file))))
        with contextlib.suppress(yaml.YAMLError, TypeError, ValueError):
            settings.update(
                yaml.safe_load(os.path.expandvars(host_setting(path)) if path.is_absolute() else "")
            )
    mirrors = {
        name: f"{url.rstrip('/')}/{name}" for name, url in _table(settings.get("custom_channels")).items()
    }
    mirrors |= _table(settings.get("mirrored_channels"))
    with contextlib.suppress(OSError, ValueError):
        pixi = Path(os.environ.get("PIXI_HOME") or Path.home() / ".pixi", "config.toml")
        mirrors |= _table(toml.read(pixi, 1 << 20).get("mirrors"))
    listed = os.environ.get("CONDA_CHANNELS", "").split(",") + _texts(settings.get("channels"))
    alias = os.environ.get("CONDA_CHANNEL_ALIAS") or "".join(_texts(settings.get("channel_alias")))
    own = tuple(name.strip().rstrip("/") for name in listed if name not in ("", "nodefaults"))
    return Channels(
        own, tuple(_texts(settings.get("default_channels"))) or (FORGE,), alias.rstrip("/"), mirrors
    )


def _texts(value: object) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]


def _table(value: object) -> dict[str, str]:
    pairs = value.items() if isinstance(value, dict) else ()
    return {str(key).rstrip("/"): _texts(urls)[0].rstrip("/") for key, urls in pairs if _texts(urls)}


def _default_alias() -> str:
    """A company's DNS may give it a private address, which a build reaches only if the host names it."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, subprocess.SubprocessError):
        if program := which("micromamba"):
            command = [program, "config", "list", "--no-rc", "--all", "--json"]
            return str(json.loads(subprocess.check_output(command, cwd="/", timeout=30))["channel_alias"])
    return ""
