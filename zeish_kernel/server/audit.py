"""Who did what on a server. Each tenant has its own files, so none can push another's history out."""

from __future__ import annotations

import json
import logging
from contextlib import closing
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

STRANGERS = "_refused"
"""In place of a tenant, for requests with no valid key or token."""
_FILE_BYTES, _OLD_FILES = 64 << 20, 15


def record(folder: Path, tenant: str, **facts: object) -> None:
    """`folder` is the server's. The file is opened each time, since `zeish keys` writes there too."""
    (folder / "audit").mkdir(0o700, exist_ok=True)
    line = json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **facts})
    path = folder / "audit" / f"{tenant}.jsonl"
    with closing(RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=_OLD_FILES, delay=True)) as file:
        file.emit(logging.makeLogRecord({"msg": line}))
