"""What becomes of a killed session's folder, with plain files where its machine would be."""

import os
import queue
import threading
import time
from random import Random
from types import SimpleNamespace

import damage
import pytest
from store_model import DISK, PLATFORM, ModelMachine, flatten

from zeish_kernel.base.home import Home
from zeish_kernel.base.stamps import boot_id
from zeish_kernel.errors import HostError, StoreFull
from zeish_kernel.kernel import handover
from zeish_kernel.kernel.history import History
from zeish_kernel.machine import folders
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings
from zeish_kernel.store import gc, limit, names
from zeish_kernel.store.qcow2 import CLUSTER, Qcow2Writer
from zeish_kernel.store.records import Manifest, Moment
from zeish_kernel.store.store import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "RESERVE", 4096)
    with Store(Home(tmp_path / "home")) as store:
        yield store


@pytest.fixture
def killed(store):
    """The folder, and its disk's content. The snapshot that it started from has been collected."""
    machine, folder = ModelMachine(store), folders.parent(store.home) / "killed"
    for seed in range(9):
        machine.write(Random(seed))
    origin = machine.snapshot()
    (shared := folder / folders.WORK / "shared").mkdir(parents=True)
    layers = [f"shared/{name}" for name in store.link_disk(origin.disk, shared)]
    with Qcow2Writer(folder / folders.WORK / "top.qcow2", DISK) as top:
        top.add(0, b"w" * CLUSTER)
        top.finish()
    manifest = Manifest(PLATFORM, Moment("disk")).dumps()
    facts = "", "kernel", 1, "qemu", "default", 0, 0, origin.id, layers
    folders.Record(*facts, manifest=manifest, boot=boot_id()).write(folder)
    (folder / "restart-key").touch()
    machine.stop()
    gc.collect(store)
    return folder, b"w" * CLUSTER + machine.content[1][CLUSTER:]


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ((folders, "release"), HostError("It can't be unmounted")),
        ((Store, "publish"), StoreFull("It is full")),
    ],
)
def test_a_disk_that_cannot_be_stored_yet_stops_its_own_restart_only(store, killed, monkeypatch, step, error):
    def fail(*args, **options):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(*step, fail)
        assert handover.receive(store, "another") == (None, None)
        with pytest.raises(type(error), match="disk is safe"):
            handover.receive(store, "key")
    node, _ = handover.receive(store, "key")
    assert flatten(store, "disk", node.disk, DISK) == killed[1] and not killed[0].exists()


@pytest.mark.parametrize("part", ["vm/shared/*", "machine.json"])
def test_a_damaged_folder_is_set_aside_and_the_restart_says_where(store, killed, part):
    time.sleep(0.02)  # a ctime moves in ticks
    damage.cut(next(killed[0].glob(part)))
    node, note = handover.receive(store, "key")
    (top,) = store.home.path.glob("damaged/*/killed/vm/top.qcow2")
    assert node is None and "fresh machine" in note.last_words and str(top.parents[2]) in note.last_words


async def test_a_disk_that_a_restart_cannot_use_is_out_of_the_limits_reach(tmp_path):
    with Store(Home(tmp_path / "home"), lazy=True) as store:
        node = await store.call(ModelMachine(store).snapshot)
        runtime = Runtime(store, Settings(image="another"), tmp_path)
        assert not await handover.resume(runtime, None, node, handover.Note("", "default", ""), "scope")
        assert f"zeish snapshots files {node.id[:8]}" in runtime.notices[0]
        await store.call(store.unpin, node)
        assert await store.call(limit.enforce, store, 1)
        assert (await store.call(names.resolve, store, "scope", node.id[:8])).id == node.id


def test_a_step_does_not_wait_for_its_last_note_to_be_freed(tmp_path, monkeypatch):
    note, history, close = handover.LiveNote("key", "default"), History(), os.close
    note.move_to(SimpleNamespace(folder=tmp_path / "work"))
    old, disk_is_free, closed = (tmp_path / "restart-key").stat(), threading.Event(), queue.Queue()

    def slow_close(fd):
        if os.path.samestat(stat := os.fstat(fd), old):
            closed.put((disk_is_free.wait(30), stat.st_nlink))
        close(fd)

    monkeypatch.setattr(os, "close", slow_close)
    history.saved("abc")
    note.write(history)
    assert handover.Note.loads((tmp_path / "restart-key").read_text()).history == history.dumps()
    disk_is_free.set()
    assert closed.get(timeout=30) == (True, 0)
