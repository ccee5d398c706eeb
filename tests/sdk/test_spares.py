"""A program that makes sandboxes keeps a machine ready for the next."""

import asyncio
import os
import time

import pytest
from server.running import Server

from zeish_kernel import Sandbox
from zeish_kernel.base.deadlines import patience
from zeish_kernel.kernel import spares
from zeish_kernel.machine import folders
from zeish_kernel.store.store import Store

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:This sandbox runs under")]
FETCH = "__import__('socket').create_connection(('127.0.0.1', {}), 60).recv(5)"


def ours(home, role, pid=0):
    return [name for name, one in folders.running(home) if (one.pid, one.role) == (pid or os.getpid(), role)]


def until(home, count, pid=0):
    deadline = time.monotonic() + patience(60)
    while len(found := ours(home, "spare", pid)) != count:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


async def test_each_spare_is_used_once_and_gets_its_claimers_variables_and_network(home, template):
    def use(port):
        Sandbox.create(spares=2, envs={"TOKEN": "first"}).kill()
        ready = until(home, 2)
        with Sandbox.create(spares=2, envs={"OTHER": "2"}, network=[f"127.0.0.1:{port}"]) as listed:
            with Sandbox.create(spares=2, network="none") as closed:
                assert set(ready) <= set(ours(home, "kernel"))
                assert "Refused" in closed.run_code(FETCH.format(port)).error.name
                draws = {box.run_code("import numpy; numpy.random.rand()").text for box in (listed, closed)}
            assert len(draws) == 2 and listed.run_code(FETCH.format(port)).text == "b'hello'"
            assert listed.commands.run("echo $TOKEN-$OTHER").stdout == "-2\n"
            assert "/bare" not in listed.commands.run("cat /proc/mounts").stdout
        assert not set(ready) & set(until(home, 2))

    async with await asyncio.start_server(
        lambda _, out: (out.write(b"hello"), out.close()), "127.0.0.1"
    ) as server:
        try:
            await asyncio.to_thread(use, server.sockets[0].getsockname()[1])
        finally:
            Sandbox.create(spares=0).kill()
            until(home, 0)


async def test_a_spare_that_nobody_claims_ends(home, template, monkeypatch):
    monkeypatch.setattr(spares, "IDLE_SECONDS", patience(1))
    with Store(home, lazy=True) as store:
        kept = spares.Spares(store)
        kept.keep(template.id, 1)
        try:
            for count in (1, 0):
                await asyncio.to_thread(until, home, count)
        finally:
            await kept.close()


async def test_a_claim_does_not_wait_for_ever_for_a_spare_that_has_stalled(home, template, monkeypatch):
    monkeypatch.setattr(spares, "_WARM_UP", ["__import__('time').sleep(3600)"])
    monkeypatch.setattr(spares, "_WARM_SECONDS", 0.1)
    with Store(home, lazy=True) as store:
        kept = spares.Spares(store)
        kept.keep(template.id, 1)
        try:
            assert await kept.claim(None, template) is None
        finally:
            await kept.close()
    assert not ours(home, "spare")


def test_a_server_keeps_one_and_takes_it_along_when_it_stops(home, template):
    with Server(env={"ZEISH_SPARES": "1"}) as server:
        pid = server.process.pid
        Sandbox.create(**server.access).kill()
        ready = until(home, 1, pid)
        with Sandbox.create(**server.access) as box:
            assert box.run_code("6 * 7").text == "42" and ours(home, "kernel", pid) == ready
            (following,) = until(home, 1, pid)
    assert not (folders.parent(home) / following).exists()
