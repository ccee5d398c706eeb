"""The machine's code contexts. Each has one kernel at a time, and outlives it."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from zeish_guest import wire
from zeish_guest.sandboxd import bridge
from zeish_guest.sandboxd.cgroups import Cgroup
from zeish_guest.sandboxd.kernel import Kernel


@dataclass
class Context:
    language: str
    cwd: str
    """Where its kernels start. Empty for the machine's working folder."""
    cgroup: Cgroup = field(default_factory=lambda: Cgroup.new("context"))
    kernel: Kernel | None = None
    """The last that started, which may have ended."""
    changing: threading.Lock = field(default_factory=threading.Lock)
    """Held while its kernel is started or stopped."""

    @property
    def running(self) -> Kernel | None:
        return self.kernel if self.kernel and not self.kernel.exited.is_set() else None


by_id: dict[str, Context] = {}


def running(context: str = wire.DEFAULT_CONTEXT) -> Kernel | None:
    found = by_id.get(context)
    return found.running if found else None


def attach(channel: wire.Channel) -> None:
    """Join a Jupyter channel that the host has opened to its context's kernel."""
    context = by_id.get(channel.name.partition("@")[2] or wire.DEFAULT_CONTEXT)
    kernel = context.kernel if context else None
    if kernel and not kernel.closed.is_set():
        kernel.bridge.attach(channel)
    else:
        bridge.end_channel(channel, kernel.ending if kernel else {})
