"""Tells whether packages have been installed or removed, from what the machine's own disk has over its image."""

from __future__ import annotations

import contextlib
import glob
import os
import sys
from hashlib import sha256
from typing import Any

from zeish_guest import local
from zeish_guest.sandboxd.calls import Call, service

_PYTHON = os.path.dirname(os.path.dirname(sys.executable))
_PREFIXES = {"/usr", "/usr/local", "/root/.local", "/home/*/.local", glob.escape(_PYTHON)}
_RECORDS = ("lib/python*/*-packages/*-info", "conda-meta/*.json", "lib/R/*library/*/DESCRIPTION")
_PATTERNS = ["/var/lib/dpkg/status", *(f"{prefix}/{record}" for prefix in _PREFIXES for record in _RECORDS)]


@service("installed")
def installed(call: Call) -> dict[str, Any]:
    """A removed package's record is there too, as the overlay's whiteout."""
    found = {}
    for pattern in _PATTERNS:
        for path in glob.glob(local.WRITTEN + pattern):
            with contextlib.suppress(OSError):
                found[path] = os.lstat(path).st_mtime_ns
    return {"digest": sha256(ascii(sorted(found.items())).encode()).hexdigest()[:32]}
