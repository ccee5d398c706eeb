"""An empty file for each pin, in its owner's folder, so that a rebuilt database pins what is in use and no more.

A file is made before its row and deleted after it, so a rebuild errs toward keeping a node.
"""

import contextlib
import os
from pathlib import Path


def add(owner: Path, node_id: str) -> None:
    (owner / f"{node_id}.{os.urandom(8).hex()}.pin").touch(0o600)


def remove(owner: Path, node_id: str) -> None:
    for path in owner.glob(f"{node_id}.*.pin"):
        with contextlib.suppress(FileNotFoundError):  # another thread took that one
            path.unlink()
            return


def nodes(owner: Path) -> list[str]:
    """A node's id for each of the owner's pins."""
    return [path.name.partition(".")[0] for path in owner.glob("*.pin")]
