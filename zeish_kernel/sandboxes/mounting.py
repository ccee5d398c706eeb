"""Gives a sandbox its volumes."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from zeish_guest.workspace.tree import within
from zeish_kernel.api.exceptions import InvalidArgumentException
from zeish_kernel.api.records import LogEntry, VolumeMount
from zeish_kernel.api.volumes import VolumeNotFoundException
from zeish_kernel.base.tasks import log
from zeish_kernel.runtime import Runtime
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.workspace import Workspace
from zeish_kernel.workspace.volumes.volumes import Volumes

_NOT_IN = ("/dev", "/proc", "/run", "/sys", "/var/lib/zeish", "/var/run")
_NOT_AT = (
    "/bin",
    "/etc",
    "/lib",
    "/lib64",
    "/sbin",
    "/usr/bin",
    "/usr/lib",
    "/usr/local/bin",
    "/usr/local/lib",
)


def _checked(given: str, others: list[str]) -> str:
    path = posixpath.normpath(f"/{given.lstrip('/')}").rstrip("/")
    if not given.startswith("/") or not given.isprintable() or len(given.encode()) > 1000:
        why = "it is no absolute path of up to 1,000 bytes"
    elif any(within(path, own) for own in _NOT_IN) or any(within(own, path) for own in (*_NOT_IN, *_NOT_AT)):
        why = "the machine needs what is there"
    elif other := next((one for one in others if within(path, one) or within(one, path)), None):
        why = f"it overlaps {other}"
    else:
        return path
    raise InvalidArgumentException(
        f"No volume can be mounted at {given[:200]!r}, as {why}", "choose a path such as /mnt/data"
    )


async def chosen(volumes: Volumes, asked: Mapping[str, str]) -> list[VolumeMount]:
    """`asked` has a volume's name for each path."""
    ids = {name: one for one, name in (await volumes.names()).items()} if asked else {}
    mounts: list[VolumeMount] = []
    for given, name in asked.items():
        path = _checked(given, [mount.path for mount in mounts])
        if name not in ids:
            raise VolumeNotFoundException(f"There is no volume called {name!r}", "create it first")
        mounts.append(VolumeMount(name, path, ids[name]))
    return mounts


def workspace(
    volumes: Volumes,
    last_logs: Mapping[str, list[LogEntry]],
    runtime: Runtime,
    origin: Origin,
    **options: Any,
) -> Workspace:
    """`options` are those of a `Workspace`."""
    if not origin.volume_mounts:
        return Workspace(runtime, **options)
    from zeish_kernel.workspace.volumes.mounts import WithVolumes

    def on_loss(text: str) -> None:
        log.warning("Sandbox %s: %s", runtime.identity, text)
        last_logs.get(runtime.identity, []).append(LogEntry(datetime.now(UTC), "state", text))

    mounted = {one.path: volumes.open(one.volume_id, one.name) for one in origin.volume_mounts}
    return WithVolumes(runtime, volumes, mounted, on_loss, **options)
