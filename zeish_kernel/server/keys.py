"""A server's tenants, their quotas and their keys: one file, which `zeish keys` changes while the server runs."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

from zeish_kernel.api.operations import adapter
from zeish_kernel.base.files import publish
from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import locked
from zeish_kernel.errors import SettingsError

FORMAT = 1
DEFAULT_TENANT = "default"
"""Whose `ZEISH_API_KEY` is."""
ID_LENGTH = 8


def folder_of(home: Home, server: str) -> Path:
    return home.folder("servers", server)


def digest(secret: str) -> str:
    """A key is random, so no slow hash is needed."""
    return sha256(secret.encode(errors="replace")).hexdigest()


@dataclass
class Quota:
    """None leaves it to the server."""

    machines: int | None = None
    memory: int | None = None
    storage: int | None = None


@dataclass(frozen=True)
class Key:
    tenant: str
    sha256: str
    created: datetime


@dataclass
class Roster:
    format: int = FORMAT
    tenants: dict[str, Quota] = field(default_factory=dict)
    keys: dict[str, Key] = field(default_factory=dict)
    """By id, which is the start of the digest."""

    def add_key(self, tenant: str) -> tuple[str, str]:
        """Its id, and the key itself. That has the only form that E2B's older clients take."""
        while (key_id := digest(secret := f"e2b_{os.urandom(24).hex()}")[:ID_LENGTH]) in self.keys:
            pass
        self.tenants.setdefault(tenant, Quota())
        self.keys[key_id] = Key(tenant, digest(secret), datetime.now(UTC))
        return key_id, secret


class KeyFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "keys.json"

    def version(self) -> object:
        """It changes with the file."""
        with contextlib.suppress(FileNotFoundError):
            status = self._path.stat()
            return status.st_ino, status.st_ctime_ns, status.st_size
        return None

    def read(self) -> Roster:
        try:
            data = json.loads(self._path.read_bytes())
            if data["format"] != FORMAT:
                raise SettingsError(f"A newer zeish-kernel wrote {self._path}", "upgrade this one")
            roster: Roster = adapter(Roster).validate_python(data)
        except FileNotFoundError:
            return Roster()
        except (ValueError, KeyError, TypeError):
            raise SettingsError(
                f"{self._path} is damaged", "bring it back from a backup, or delete it and add the keys again"
            ) from None
        return roster

    @contextlib.contextmanager
    def changing(self) -> Iterator[Roster]:
        with locked(self._path.with_suffix(".lock")):
            yield (roster := self.read())
            publish(self._path, adapter(Roster).dump_json(roster, indent=1))
