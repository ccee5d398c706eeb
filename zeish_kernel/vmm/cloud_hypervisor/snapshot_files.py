"""The files of Cloud Hypervisor's snapshots, in the machine's folder.

It has no snapshot of changes: each writes all of the memory, after the devices' state. It also never
overwrites a file. So an empty one under the memory's name ends a snapshot after the part that we want.
"""

import json
from pathlib import Path

from zeish_kernel.errors import SnapshotError
from zeish_kernel.vmm import driver

URL = "file://."
MEMORY_REFUSED = "(os error 17)"
"""EEXIST. The words around it differ between releases."""
_CONFIG, _STATE, _MEMORY = "config.json", "state.json", "memory-ranges"


def write(folder: Path, config: dict[str, object], state: bytes) -> None:
    """For a load. The VMM hasn't started yet."""
    (folder / _CONFIG).write_text(json.dumps(config))
    (folder / _STATE).write_bytes(state)


def clear(folder: Path) -> None:
    """For a snapshot."""
    for name in (_CONFIG, _STATE, _MEMORY):
        (folder / name).unlink(missing_ok=True)
    (folder / _MEMORY).touch(exist_ok=False)


def read_state(folder: Path) -> bytes:
    """With no memory listed in it, so that a load copies none, and pages come from the mapped file on demand."""
    try:
        state = json.loads(driver.read_state(folder / _STATE))
        part = state["snapshots"]["memory-manager"]["snapshot_data"]
        memory = json.loads(part["state"])
        memory["memory_ranges"]["data"].clear()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SnapshotError(
            "Cloud Hypervisor saved its devices in an unknown form",
            "upgrade zeish-kernel, or use another `vmm`",
        ) from error
    part["state"] = json.dumps(memory)
    return json.dumps(state).encode()
