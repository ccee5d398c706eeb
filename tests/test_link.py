"""The host's end of the link, against a guest's end in this process."""

import asyncio
import json
import socket

import pytest

from zeish_guest import wire
from zeish_kernel.errors import MachineError
from zeish_kernel.link import Link


@pytest.mark.parametrize("version", [wire.VERSION - 1, wire.VERSION + 1])
async def test_a_guest_of_another_version_is_taken_by_its_abilities(version):
    loop, troubles = asyncio.get_running_loop(), []
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    theirs.setblocking(False)
    link = Link(lambda: asyncio.sleep(0, ours), resets=False, on_trouble=troubles.append)
    with theirs:
        connecting = asyncio.create_task(link.connect(60))
        hello = json.loads((await loop.sock_recv(theirs, 1 << 16))[wire.HEADER.size :])
        body = json.dumps(
            {"version": version, "epoch": hello["epoch"], "abilities": ["sync", "later"]}
        ).encode()
        theirs.send(wire.HEADER.pack(wire.HELLO, 0, len(body), 0, 0) + body)
        await connecting
        assert (link.abilities, troubles) == ({"sync", "later"}, [])
        link.close(MachineError("The test has ended."))
