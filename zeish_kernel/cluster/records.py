"""What a kernel's process, its gateway and the nodes tell each other. All run the same release."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from zeish_kernel.errors import ZeishError
from zeish_kernel.store.records import Node


@dataclass(frozen=True)
class Job:
    """Opens a fork: all that its clones have in common. `Task`s and an `Interrupt` follow."""

    node: Node
    settings: dict[str, Any]
    env: dict[str, str]
    """The guest's variables, with the values that they have on the kernel's host."""
    label: str
    authority: str = field(repr=False)
    """The one that the snapshot's programs trust. With no secrets, only its certificate."""


@dataclass(frozen=True)
class Fetch:
    """Asks for a kept clone's snapshot to be brought home."""

    node_id: str
    host: str = ""
    """Ray's id of the node that has it, if that is known."""


@dataclass(frozen=True)
class Interrupt:
    pass


@dataclass(frozen=True)
class Ready:
    """The answer to a `Job`, or with no capacity to a `Fetch`."""

    capacity: int = 0


@dataclass(frozen=True)
class Refused:
    error: ZeishError


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Report:
    """News of one task. A guest shaped it, so the gateway passes it on unread."""

    index: int
    host: str
    messages: list[list[bytes]]
    """Jupyter messages, each as its parts."""
    outcome: bytes | None = None
    """An `Outcome`, pickled by a host, in the task's last report."""
    notices: tuple[str, ...] = ()
    """What the node has to tell the user, such as that it has no jail."""
    secret_uses: tuple[str, ...] = ()


@dataclass(frozen=True)
class Closed:
    """A fork's last message: its clones have ended."""

    moved: int
    """The bytes of snapshots and images that were sent to nodes, after compression."""
