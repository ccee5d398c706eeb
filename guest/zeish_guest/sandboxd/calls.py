"""Services: what the host can call. Each call is a channel, served on a thread of its own."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import zmq

from zeish_guest import wire
from zeish_guest.local import Message


class Ended(Exception):
    """The host closed the channel, or this machine is a copy whose host never opened it."""


class Refused(Exception):
    """A call fails with this message and kind."""

    def __init__(self, message: str, kind: str = "Refused") -> None:
        super().__init__(message)
        self.kind = kind


class Hub:
    """What sandboxd's loop shares with the threads. `lock` guards the link and its channels."""

    def __init__(self) -> None:
        self.link = wire.Link(host=False)
        self.lock = threading.Lock()
        self.bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.no_files_to_send: Callable[[], bool] = lambda: False
        """Whether it is certain that the workspace has no changes. It must not wait."""
        self.poller = zmq.Poller()
        """What the loop waits for. No other thread may touch it."""
        self.jobs: deque[Callable[[], object]] = deque()
        self._asleep: dict[object, list[threading.Lock]] = {}

    def wait(self, topic: object, until: Callable[[], object]) -> None:
        """Call with `lock` held. Only news of its topic wakes a thread, since each wake slows a cell."""
        while not until():
            gate = threading.Lock()
            gate.acquire()
            self._asleep.setdefault(topic, []).append(gate)
            self.lock.release()
            gate.acquire()
            self.lock.acquire()

    def wake(self, topic: object) -> None:
        """Call with `lock` held."""
        for gate in self._asleep.pop(topic, ()):
            gate.release()

    def in_loop(self, job: Callable[[], object]) -> None:
        """Have the loop do something, with `lock` held."""
        self.jobs.append(job)
        self.ring()

    def ring(self) -> None:
        """Have the loop look for something to send."""
        os.eventfd_write(self.bell, 1)


hub = Hub()
ROOM = "room"
"""The topic of threads that wait to send."""


class Call:
    """`args` and `blobs` are the first message. The methods block, and raise `Ended`."""

    def __init__(self, channel: wire.Channel) -> None:
        self._channel = channel
        self.args: dict[str, Any] = {}
        self.blobs: list[bytes] = []

    @property
    def ended(self) -> bool:
        return self._channel.closed

    def receive(self) -> Message:
        return wire.decode(self._take())

    def receive_uncopied(self) -> tuple[dict[str, Any], list[memoryview]]:
        first, *blobs = wire.unpack(memoryview(self._take()))
        return wire.load_object(bytes(first)), blobs

    def pieces(self) -> Iterator[memoryview]:
        """The blobs that follow, uncopied, until a message with none."""
        while blobs := wire.unpack(memoryview(self._take()))[1:]:
            yield from blobs

    def _take(self) -> bytes:
        channel = self._channel
        with hub.lock:
            hub.wait(channel, lambda: channel.inbox or channel.closed)
            if not channel.inbox:
                raise Ended
            message = channel.take()
            if channel.number in hub.link.due:
                hub.ring()
        return message

    def send(self, data: dict[str, Any], *blobs: bytes) -> None:
        channel, message = self._channel, wire.encode(data, *blobs)
        with hub.lock:
            hub.wait(ROOM, lambda: channel.backlog <= wire.WINDOW or channel.closed)
            if channel.closed:
                raise Ended
            channel.send(message)
        hub.ring()

    def serve(self) -> None:
        error, answer = None, None
        try:
            if self._channel.name not in SERVICES:
                raise Refused(f"This machine's sandboxd has no `{self._channel.name}`.", "Unsupported")
            self.args, self.blobs = self.receive()
            result = SERVICES[self._channel.name](self)
            answer = None if result is None else wire.encode(result)
        except Ended:
            pass
        except Exception as failure:
            kind = failure.kind if isinstance(failure, Refused) else type(failure).__name__
            error = {"kind": kind, "message": str(failure)[:4000]}
        with hub.lock:
            if answer:
                self._channel.send(answer)
            self._channel.close(error)
            hub.wake(self._channel)
        hub.ring()


Service = Callable[[Call], "dict[str, Any] | None"]
SERVICES: dict[str, Service] = {}
WAKE_HOOKS: list[Callable[[dict[str, Any]], None]] = []


def service(name: str) -> Callable[[Service], Service]:
    """Offer a function to the host. What it returns is the last message; what it raises, the error.

    Snapshots keep their sandboxd, so a released service's name and messages keep their meaning.
    """

    def register(function: Service) -> Service:
        SERVICES[name] = function
        return function

    return register


def on_wake(hook: Callable[[dict[str, Any]], None]) -> Callable[[dict[str, Any]], None]:
    """Run a function with the arguments of each `wake`, before the kernels hear of it."""
    WAKE_HOOKS.append(hook)
    return hook
