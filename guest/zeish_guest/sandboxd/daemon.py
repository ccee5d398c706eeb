"""sandboxd's loop: the only thread that touches the stream, or the sockets of a kernel that has started."""

from __future__ import annotations

import fcntl
import os
import struct
import time
from typing import Any, NoReturn

import zmq

from zeish_guest import wire
from zeish_guest.sandboxd import bridge, contexts, workers
from zeish_guest.sandboxd.calls import ROOM, SERVICES, Call, hub
from zeish_guest.sandboxd.requests import requests
from zeish_guest.sandboxd.stream import Stream

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


class Daemon:
    def __init__(self) -> None:
        hub.poller.register(hub.bell, zmq.POLLIN)
        self._stream = Stream(hub.poller)
        self._random = os.open("/dev/urandom", os.O_WRONLY)

    def run(self) -> NoReturn:
        stream, link = self._stream, hub.link
        listener = stream.listener.fileno() if stream.listener else None
        while True:
            ready = hub.poller.poll()
            with hub.lock:
                for source, events in ready:
                    if source == hub.bell:
                        os.eventfd_read(hub.bell)
                    elif source == listener:
                        if stream.accept():
                            link.new_stream()
                    elif not isinstance(source, int):
                        if source in bridge.by_socket:
                            bridge.by_socket[source].to_host(source)
                    elif source == stream.fd and events != zmq.POLLOUT:
                        for kind, subject in link.receive(stream.read()):
                            self._handle(kind, subject)
                while hub.jobs:
                    hub.jobs.popleft()()
                while stream.flush() and (data := link.outgoing()):
                    stream.unsent = memoryview(data)
                bridge.signal_congestion()
                hub.wake(ROOM)

    def _handle(self, kind: int, subject: Any) -> None:
        if kind == wire.HELLO:
            self._greeted(subject)
        elif kind == wire.PAUSE:
            workers.stock()
            hub.link.pause()
        elif carrier := bridge.by_channel.get(subject):
            (carrier.detach if kind == wire.CLOSE else carrier.to_kernel)(subject)
        elif kind != wire.OPEN:
            hub.wake(subject)
        elif subject.name.startswith("jupyter."):
            contexts.attach(subject)
        elif subject.name == "requests":
            requests.attach(subject)
        else:
            workers.run(Call(subject).serve)

    def _greeted(self, greeting: dict[str, Any]) -> None:
        """The machine has been stopped for an unknown time, and may be one of many copies."""
        time.clock_settime(time.CLOCK_REALTIME, greeting["time"])
        seed = bytes.fromhex(greeting["seed"])
        fcntl.ioctl(self._random, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(self._random, _RNDRESEEDCRNG)
        jupyter = [f"jupyter.{name}" for name in wire.JUPYTER_CHANNELS]
        hub.link.hello({"abilities": [*SERVICES, *jupyter, "requests"]})


def serve() -> NoReturn:
    """Serve the host with the services that have been imported."""
    requests.start()
    Daemon().run()
