"""The host's end of the link, against a guest's end in this process."""

import asyncio
import json
import socket

import pytest

from zeish_guest import wire
from zeish_kernel.base.tasks import Tasks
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


@pytest.mark.parametrize("ending", ["closed", "silent until written to"])
async def test_a_stream_that_is_reset_just_after_its_hello_is_replaced(ending):
    loop, guest, streams, tasks = asyncio.get_running_loop(), wire.Link(host=False), [], Tasks()

    async def serve(stream):
        with stream:
            guest.new_stream()
            while data := await loop.sock_recv(stream, 1 << 16):
                if wire.HELLO in [kind for kind, _ in guest.receive(data)]:
                    guest.hello({"abilities": []})
                if len(streams) == 1:
                    stream.send(guest.outgoing())
                    return ending == "closed" or await loop.sock_recv(stream, 1)
                for channel in guest.channels.values():
                    channel.send(wire.encode({"answer": 1}))
                stream.send(guest.outgoing())

    async def connect():
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(False)
        streams.append(tasks.spawn(serve(theirs)))
        return ours

    link = Link(connect, resets=True, on_trouble=lambda error: tasks.spawn(link.connect(60)))
    with link.open("wake") as call:
        await call.send({})
        await link.connect(60)
        assert (await asyncio.wait_for(call.receive(), 30)).data == {"answer": 1}
    assert len(streams) == 2
    link.close(MachineError("The test has ended."))
    await tasks.cancel()
