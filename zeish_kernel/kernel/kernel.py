"""A running kernel, as a context uses it. `connection.py` has the one that speaks over a link."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Protocol

from zeish_kernel.errors import MachineError
from zeish_kernel.kernel.message import Message

Listener = Callable[[str, Message], Awaitable[None]]
"""Takes a channel's name and a message. While it waits, the guest is slowed."""


class KernelExited(MachineError):
    """A kernel's process ended, in a machine that still runs."""


class KernelStopped(MachineError):
    """The host ended a kernel on purpose: for a restart, a removal or a restore."""


class KernelStartFailed(MachineError):
    """A kernel ended as it started, or never answered."""


class PendingRequest:
    """A request under way. It ends when its reply and its idle have both come, or when the host says so."""

    def __init__(self, message: Message) -> None:
        self.message = message
        self.reply: Message | None = None
        self.idle = False
        self.unread = False
        """Its kernel died, and certainly before any of it ran."""
        self.no_files = False
        """The guest said with the reply that its workspace has no changes."""
        self.printed: Counter[str] = Counter()
        """How many characters have come on each stream."""
        self.running = asyncio.Event()
        """The kernel has begun to execute it, and so would hear an interrupt."""
        self.replied = asyncio.Event()
        """Its reply has come, or never will."""
        self.ended = asyncio.Event()

    @property
    def asks_to_exit(self) -> bool:
        return bool(self.reply and self.reply.asks_to_exit)

    def end(self) -> None:
        self.running.set()
        self.replied.set()
        self.ended.set()


class Kernel(Protocol):
    listener: Listener
    """Takes each message but replies and idles, which go to their request."""
    ended: asyncio.Future[MachineError]
    """Why it is gone. Every request has ended by then."""

    def begin(self, channel: str, request: Message, *, sent_as: Message | None = None) -> PendingRequest:
        """Send a request, or a variant of it. If the kernel is gone, it ends with no reply."""

    def send(self, channel: str, message: Message) -> None: ...

    async def interrupt(self) -> None: ...

    async def caught_up(self) -> None:
        """Wait for the end of a cell that it was running when its machine was saved."""

    def expect_end(self, reason: MachineError) -> None:
        """If it exits from now on, this is why."""

    def abandon(self, reason: MachineError) -> None:
        """End it as far as the host is concerned: nothing more that it says reaches anyone."""


async def ask(kernel: Kernel, channel: str, request: Message) -> Message:
    """The reply to a request of the host's own."""
    pending = kernel.begin(channel, request)
    await pending.ended.wait()
    if pending.reply:
        return pending.reply
    raise (
        kernel.ended.result()
        if kernel.ended.done()
        else MachineError(f"The kernel ignored `{request.kind}`.")
    )
