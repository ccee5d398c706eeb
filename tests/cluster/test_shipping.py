"""Snapshots between two real stores, with no Ray and no machine."""

import asyncio
import os
from asyncio import to_thread

import pytest

from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.cluster import placement
from zeish_kernel.cluster.transfer_endpoint import RECENT, LocalPort, Transfer, TransferEndpoint
from zeish_kernel.errors import RequestRefused, SettingsError, SnapshotError
from zeish_kernel.images import catalog
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import gc, names, qcow2, transfer
from zeish_kernel.store.pages import PAGE, PageWriter
from zeish_kernel.store.records import Hardware, Manifest, Moment, Platform, Ref, Vmm
from zeish_kernel.store.store import Store

SIZE = 64 << 20


@pytest.fixture
def here(tmp_path):
    with Store(Home(tmp_path / "here")) as store:
        (file := store.scratch()).write_bytes(b"hsqs" + os.urandom(transfer.CHUNK + 5))
        catalog.adopt(
            store.home, file, python="/bin/python", env={"A": "b"}, workdir="", user="", name="tiny"
        )
        yield TransferEndpoint(store)


@pytest.fixture
def there(tmp_path):
    with Store(Home(tmp_path / "there")) as store:
        yield TransferEndpoint(store)


async def publish(store, parent, page, count):
    memory, disk = store.scratch(), store.scratch()
    with PageWriter(memory) as pages:
        pages.add(page, os.urandom(count * PAGE))
        pages.finish()
    qcow2.create_empty(disk, SIZE)
    if parent:
        manifest = parent.manifest
    else:
        image = catalog.find(store.home, "tiny").id
        platform = Platform(
            Vmm("qemu", "7.2.0", "7.2", "cpu", ""), Hardware(SIZE, 1, SIZE, ()), image, "tiny", "6", 1
        )
        manifest = Manifest(platform, Moment())
    return await store.call(
        store.publish, manifest, parent=parent, memory=memory, disk=disk, state=b"devices"
    )


def content(store, node_id):
    node = store.node(node_id)
    with store.chain("memory", node.memory) as chain, (flat := store.scratch()).open("wb") as file:
        chain.write_flat(file.fileno())
    data = flat.read_bytes()
    flat.unlink()
    return data, store.state(node), catalog.by_id(store.home, node.manifest.platform.image).env


async def move(source, sink, node):
    shipment = Transfer(LocalPort(source), LocalPort(sink))
    await shipment.move(node.id)
    assert await to_thread(content, sink.store, node.id) == await to_thread(content, source.store, node.id)
    return shipment.moved


def staged(endpoint):
    return [path for path in endpoint.store.owners.glob("*/*") if path.suffix != ".pin"]


async def test_only_new_layers_move_however_either_store_has_folded(here, there):
    base = await publish(here.store, None, 0, 1500)
    middle = await publish(here.store, base, 10, 20)
    assert await move(here, there, middle) > 1520 * PAGE + transfer.CHUNK
    assert await move(here, there, middle) == 0
    await to_thread(here.store.unpin, base)
    await to_thread(gc.collect, here.store, thorough=True)
    assert (
        len(await to_thread(here.store.layers, middle.memory))
        == 1
        < len(await to_thread(there.store.layers, middle.memory))
    )
    assert 3 * PAGE < await move(here, there, await publish(here.store, middle, 15, 3)) < 4 * PAGE
    assert not staged(here) and not staged(there)


async def test_a_file_that_is_there_under_another_id_is_not_sent(here, there):
    base = await publish(here.store, None, 0, 4)
    one = await publish(here.store, base, 0, 100)
    await move(here, there, one)
    (copy := here.store.scratch()).write_bytes(
        (here.store.files / (await to_thread(here.store.layers, one.memory))[-1].file).read_bytes()
    )
    twin = await to_thread(
        here.store.publish, one.manifest, parent=base, memory=copy, disk=None, state=b"devices"
    )
    assert await move(here, there, twin) == len(b"devices")


async def test_a_damaged_layer_is_refused(here, there):
    node = await publish(here.store, None, 0, 4)
    damage = "UPDATE layers SET digest = ? WHERE id = ?", ("0" * 64, node.memory)
    await to_thread(lambda: here.store.db.connection.execute(*damage))
    with pytest.raises(SnapshotError, match="arrived damaged"):
        await move(here, there, node)
    assert (
        not await to_thread(there.has, node.id)
        and not staged(there)
        and not list(there.store.files.iterdir())
    )


async def test_a_cancelled_transfer_leaves_nothing(here, there):
    node = await publish(here.store, None, 0, 4000)
    moving = asyncio.create_task(
        Transfer(LocalPort(here), LocalPort(there), lambda size: moving.cancel()).move(node.id)
    )
    with pytest.raises(asyncio.CancelledError):
        await moving
    assert not await to_thread(there.has, node.id) and not staged(here) and not staged(there)


async def test_a_node_that_is_away_has_its_name_and_gets_its_content(here, there):
    source = await publish(here.store, None, 0, 500)
    await move(here, there, source)
    kept = await publish(there.store, await to_thread(there.store.node, source.id), 7, 2)
    assert transfer.is_away(
        await to_thread(transfer.note_away, here.store, kept, source, [Ref("s", "kept", "best")])
    )
    await to_thread(here.store.unpin, source)
    await to_thread(gc.collect, here.store, thorough=True)
    assert [entry.names for entry in await to_thread(names.entries, here.store, "s")] == [["best"]]
    assert await move(there, here, kept) < 50 * PAGE
    assert not transfer.is_away(await to_thread(names.resolve, here.store, "s", "best"))


async def test_an_endpoint_holds_only_the_recent_snapshots(here, there):
    nodes = [await publish(here.store, None, 0, 1)]
    nodes += [await publish(here.store, nodes[0], page, 1) for page in range(RECENT)]
    for node in nodes:
        await move(here, there, node)
    await to_thread(gc.collect, there.store)
    assert [await to_thread(there.has, node.id) for node in nodes] == [False] + [True] * RECENT


@pytest.mark.parametrize(
    ("place", "address", "error", "words"),
    [
        ("ray", "", SettingsError, "set `ray_address`"),
        ("ray", "ray://127.0.0.1:10001", SettingsError, "Ray Client"),
        ("127.0.0.1:6379", "", RequestRefused, "use ray"),
    ],
)
async def test_the_address_comes_only_from_the_settings(here, place, address, error, words):
    runtime = Runtime(here.store, settings.Settings(ray_address=address), here.store.folder)
    with pytest.raises(error, match=words):
        async with placement.runner_on(place, runtime, None, await publish(here.store, None, 0, 1)):
            pass
