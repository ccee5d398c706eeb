"""What a copy must not share with its original: the ids by which programs tell machines apart, and workers' seeds."""

from __future__ import annotations

import contextlib
import json
import os
import signal
from typing import Any

from zeish_guest import linux, local
from zeish_guest.sandboxd.calls import on_wake

_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_OUR_BOOT_ID = f"{local.RUN}/boot_id"
_identity = ""


def _write(path: str, line: str) -> None:
    with contextlib.suppress(OSError), open(path, "w") as file:
        file.write(f"{line}\n")


@on_wake
def take(args: dict[str, Any]) -> None:
    global _identity
    if args.get("identity", _identity) == _identity:
        return
    is_first, _identity = not _identity, args["identity"]
    _write("/etc/machine-id", _identity)
    if os.path.exists(dbus := "/var/lib/dbus/machine-id"):
        _write(dbus, _identity)
    with open("/proc/sys/kernel/random/uuid") as fresh:
        _write(_OUR_BOOT_ID, fresh.read().strip())
    if is_first:
        linux.bind(_OUR_BOOT_ID, _BOOT_ID)


@on_wake
def tell_workers(args: dict[str, Any]) -> None:
    if args["reason"] not in ("restore", "wake"):
        _write(local.LATEST_COPY, json.dumps({"id": os.urandom(16).hex(), "stream": args.get("stream")}))
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGURG)
