"""Small JSON records on disk, each with a format version."""

import json
from pathlib import Path
from typing import Any

from zeish_kernel.base.files import publish
from zeish_kernel.errors import ImageError

FORMAT = 1


def load(path: Path) -> dict[str, Any] | None:
    """The record at `path`, or None if there is none."""
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        record = None
    if not isinstance(record, dict):
        raise ImageError(f"{path} is damaged", "delete it, and build the image again")
    if record.pop("format", None) != FORMAT:
        raise ImageError(f"{path} comes from another version of zeish-kernel", "upgrade, or delete the file")
    return record


def save(path: Path, record: dict[str, Any]) -> None:
    """Callers hold a lock."""
    publish(path, json.dumps({"format": FORMAT, **record}, indent=1).encode())
