"""Snapshots and restores go on where a VMM can't be traced, or where a call that it makes for the host hangs."""

import asyncio
import errno

import pytest
import tracing

from zeish_kernel import magics, settings
from zeish_kernel.base.deadlines import patience
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine import space
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store
from zeish_kernel.vmm.pages.tracee import MADVISE, MMAP, USERFAULTFD


@pytest.fixture
async def session(home, template, tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "_may_trace", True)
    with Store(home, lazy=True) as store:
        given = settings.load(tmp_path, arguments={"memory": "2G", "vcpus": 1, "autosnapshot": "off"})
        session = Session(Runtime(store, given, tmp_path), magics.Magics(), scope=str(tmp_path))
        yield session
        await session.shutdown()


async def run(session, *cells):
    for cell in cells:
        assert not (await session.default.run(cell)).error, cell


async def saves_and_restores_without_an_overlay(session):
    await run(session, "data = bytearray(b'ab' * (16 << 20))", "%snapshot a", "data[9999] = 0", "%snapshot a")
    store = session.runtime.store
    assert (await store.call(store.layers, session.machine.node.memory))[-1].bytes < 16 << 20
    await run(
        session, "del data", "%restore a", "assert data.count(b'ab') + 1 == 16 << 20 and not data[9999]"
    )
    assert not session.machine.files.overlay
    await run(session, "%snapshots rm a")


async def test_tracing_is_forbidden(session, monkeypatch):
    tracing.forbid(monkeypatch, errno.ENOSYS)
    await session.start()
    await saves_and_restores_without_an_overlay(session)


@pytest.mark.full
@pytest.mark.parametrize(
    ("call", "interruptible"),
    [(USERFAULTFD, True), (USERFAULTFD, False), (MMAP, True)],
    ids=["marks", "marks for good", "overlay"],
)
async def test_a_call_hangs_as_a_vmm_starts(session, monkeypatch, call, interruptible):
    hung = tracing.hang(monkeypatch, call, interruptible=interruptible)
    await session.start()
    await saves_and_restores_without_an_overlay(session)
    assert len(hung) == 1


async def freed(session, monkeypatch, *, interruptible):
    """Returns once the call that would release that memory hangs."""
    monkeypatch.setattr(space, "_LOOK_SECONDS", 0.2)
    hung = tracing.hang(monkeypatch, MADVISE, interruptible=interruptible)
    await session.start()
    await run(session, "kept = 7", "%snapshot before", "len(b'x' * (160 << 20))")
    async with asyncio.timeout(patience(30)):
        while not hung:
            await asyncio.sleep(0.02)


async def test_a_release_of_memory_hangs(session, monkeypatch):
    await freed(session, monkeypatch, interruptible=True)
    await saves_and_restores_without_an_overlay(session)
    await run(session, "assert kept == 7", "%snapshots rm before")


@pytest.mark.full
async def test_a_release_that_hangs_for_good_ends_the_machine_and_says_why(session, monkeypatch):
    await freed(session, monkeypatch, interruptible=False)
    assert "stuck in the host's Linux" in str(await session.machine.died)
