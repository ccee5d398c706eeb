"""The network's local ends: a name server and some ports, whose traffic goes to the host over the link.

Nothing here enforces anything. The host judges every name and every connection.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import socket
import struct
import threading
from typing import Any

from zeish_guest.sandboxd.calls import Call, Ended, service
from zeish_guest.services import network_setup as setup

Address = tuple[str, int]

_RTMGRP_NEIGH = 4
_RTM_GETNEIGH = struct.pack("H", 30)
_MAX_WAITING = 128


class LocalEndpoints:
    """It outlives snapshots. `host` is the call of whoever runs this machine now."""

    def __init__(self) -> None:
        self.host: Call | None = None
        self.digest = ""
        self.listeners: dict[Address, socket.socket] = {}
        self.waiting: dict[int, socket.socket] = {}
        self.used = False
        self.told = 0
        """How many events the host has had."""
        self.has_card = os.path.exists(f"/sys/class/net/{setup.CARD}")
        self._routed: bool | None = None
        self._numbers = itertools.count()
        self._poller = select.epoll()
        self.names = socket.socket(type=socket.SOCK_DGRAM)
        self.names.bind(("127.0.0.53", 53))
        self._netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._netlink.bind((0, _RTMGRP_NEIGH))
        for source in (self.names, self._netlink):
            self._watch(source)
        if self.has_card:
            setup.raise_card()
        threading.Thread(target=self._listen, daemon=True).start()

    def _watch(self, source: socket.socket) -> None:
        source.setblocking(False)
        self._poller.register(source, select.EPOLLIN)

    def adopt(self, host: Call) -> None:
        self.host = host
        while self.waiting:
            self.waiting.popitem()[1].close()
        self.route(host.args["routed"])
        if self.used:  # that gateway was the last owner's
            self.used = False
            setup.forget_gateway(self._netlink)
        self.listen_at(host.args["doors"])

    def listen_at(self, doors: list[Address]) -> None:
        wanted = {(address, port) for address, port in doors}
        for address_port in self.listeners.keys() - wanted:
            self.listeners.pop(address_port).close()
        for address_port in wanted - self.listeners.keys():
            with contextlib.suppress(OSError):  # the user's own server has the port
                family = socket.AF_INET6 if ":" in address_port[0] else socket.AF_INET
                self.listeners[address_port] = socket.create_server(address_port, family=family)
                self._watch(self.listeners[address_port])

    def route(self, routed: bool) -> None:
        if self.has_card and routed != self._routed:
            self._routed = routed
            setup.await_gateway(routed)

    def _listen(self) -> None:
        while True:
            for fd, _ in self._poller.poll():
                with contextlib.suppress(OSError, Ended):
                    self._hear(fd)

    def _hear(self, fd: int) -> None:
        if fd == self.names.fileno():
            query, client = self.names.recvfrom(1024)
            self._tell({"op": "lookup", "client": client}, query)
        elif fd == self._netlink.fileno() and self._netlink.recv(4096)[4:6] == _RTM_GETNEIGH:
            self.used = True
            self._tell({"op": "gateway"})
        for address_port, listener in list(self.listeners.items()):
            if listener.fileno() == fd:
                number = next(self._numbers)
                self.waiting[number] = listener.accept()[0]
                if (stale := self.waiting.pop(number - _MAX_WAITING, None)) is not None:
                    stale.close()
                self._tell({"op": "connection", "number": number, "door": address_port})

    def _tell(self, event: dict[str, Any], *blobs: bytes) -> None:
        self.told += 1
        if self.host:
            self.host.send(event, *blobs)


_endpoints: LocalEndpoints | None = None


def uses() -> tuple[int, int]:
    """Two counts, of which one rises whenever a program turns to the network, if only in vain.

    Packets count only once the gateway is in use, since a card announces itself after each restore.
    """
    if not _endpoints or not _endpoints.used:
        return _endpoints.told if _endpoints else 0, 0
    with open(f"/sys/class/net/{setup.CARD}/statistics/tx_packets") as packets:
        return _endpoints.told, int(packets.read())


@service("network")
def attach(call: Call) -> None:
    """Open for as long as one host runs the machine. It is told of lookups, connections and first packets."""
    global _endpoints
    endpoints = _endpoints = _endpoints or LocalEndpoints()
    used = endpoints.used
    endpoints.adopt(call)
    call.send({"op": "ready", "digest": endpoints.digest, "used": used})
    while True:
        order, blobs = call.receive()
        if order["op"] == "answer":
            with contextlib.suppress(OSError):
                endpoints.names.sendto(blobs[0], tuple(order["client"]))
        elif order["op"] == "busy":
            if (connection := endpoints.waiting.pop(order["number"], None)) is not None:
                connection.close()
        elif order["op"] == "unrouted":
            endpoints.route(False)


@service("network.configure")
def configure(call: Call) -> dict[str, Any]:
    assert _endpoints
    setup.trust(call.args["own"])
    setup.configure(call.args["files"], call.args["authorities"], call.args["mirrors"])
    _endpoints.digest = call.args["digest"]
    return {}


@service("network.listen")
def listen(call: Call) -> dict[str, Any]:
    """The policy has changed, and with it the host's ports that the guest may reach."""
    assert _endpoints
    _endpoints.listen_at(call.args["doors"])
    return {}


@service("network.connection")
def carry(call: Call) -> None:
    """One accepted connection. Each message is a piece of it, and an empty piece ends that direction."""
    assert _endpoints
    with _endpoints.waiting.pop(call.args["number"]) as connection:

        def upward() -> None:
            with contextlib.suppress(Ended):
                with contextlib.suppress(OSError):
                    while piece := connection.recv(1 << 16):
                        call.send({}, piece)
                call.send({}, b"")

        reader = threading.Thread(target=upward, daemon=True)
        reader.start()
        try:
            while True:
                if piece := call.receive()[1][0]:
                    connection.sendall(piece)
                else:
                    connection.shutdown(socket.SHUT_WR)
        finally:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
