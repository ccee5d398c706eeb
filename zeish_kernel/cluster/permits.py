"""A fork's permit on a node: the file through which the node agent steers the workers that run its clones.

A worker locks it, shared, while its clone lives. Content means an interrupt, and removal means stop.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zeish_kernel.store import names
from zeish_kernel.store.store import Store

KEPT = "cluster:kept:"
"""Starts the scopes in which a node holds kept clones, so that they can't meet its own kernels' names."""


def passing_scope(permit: Path) -> str:
    """The scope of the snapshots that last only as long as their fork."""
    return f"cluster:passing:{permit.name}"


class Held:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    @property
    def interrupted(self) -> bool:
        return os.fstat(self._fd).st_size > 0

    @property
    def revoked(self) -> bool:
        return os.fstat(self._fd).st_nlink == 0


@contextmanager
def hold(permit: Path) -> Iterator[Held]:
    with permit.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield Held(file.fileno())


def interrupt(permit: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.truncate(permit, 1)


def revoke(store: Store, permit: Path) -> None:
    """End the fork's clones, wait for them, and let go of its passing snapshots."""
    with contextlib.suppress(FileNotFoundError), permit.open("rb") as file:
        permit.unlink()
        fcntl.flock(file, fcntl.LOCK_EX)
    names.drop_scope(store, passing_scope(permit))
