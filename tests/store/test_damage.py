"""Damaged layers and memory files are refused, never used, and never given a checksum that holds."""

import errno
import os
import resource
import time
from random import Random

import damage
import pytest
from store_model import ModelMachine, content_of

from zeish_kernel.base import stamps
from zeish_kernel.errors import SnapshotDamaged
from zeish_kernel.store import gc, layer_files, memory_files, names
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.check import check
from zeish_kernel.store.records import Ref
from zeish_kernel.store.repair import repair
from zeish_kernel.store.store import MAX_DISK_DEPTH, Store


def save(machine, name, writes=6):
    for seed in range(writes):
        machine.write(Random(f"{name}{seed}"))
    return machine.store.pin(machine.snapshot(Ref("scope", "name", name)).id), machine.content


@pytest.fixture
def reads(monkeypatch):
    """The files that have been read through for verification."""
    seen, checksum, equals = [], layer_files.checksum, Chain.equals_flat
    monkeypatch.setattr(
        layer_files, "checksum", lambda path, **how: seen.append(path) or checksum(path, **how)
    )
    monkeypatch.setattr(Chain, "equals_flat", lambda chain, fd: seen.append("flat") or equals(chain, fd))
    return seen


def start_and_stop(store, node):
    """What a machine does to the stored files."""
    (folder := store.scratch()).mkdir()
    store.verify(node)
    store.link_disk(node.disk, folder)
    os.close(memory_files.checkout(store, node, folder / "memory"))
    store.stamps.unlink_all(folder)


@pytest.mark.parametrize("kind", ["memory", "disk"])
@pytest.mark.parametrize("harm", [damage.flip, damage.cut, damage.remove])
def test_a_damaged_layer_is_refused_for_every_snapshot_that_rests_on_it(store, kind, harm):
    machine = ModelMachine(store)
    (first, content), (second, _), (third, _) = (save(machine, name) for name in "abc")
    time.sleep(0.02)  # a ctime moves in ticks
    harm(path := damage.top_layer(store, second, kind))

    for node in (second, third):
        with pytest.raises(
            SnapshotDamaged, match=f"{path.name} is (damaged|missing): `zeish check --repair`"
        ):
            store.verify(node)
        with pytest.raises(SnapshotDamaged):
            content_of(store, node)
    assert content_of(store, first) == content
    report = check(store)
    assert report.files == [path.name]
    assert [(one.names, one.parts) for one in report.snapshots] == [(["b"], [kind]), (["c"], [kind])]


def test_a_file_is_read_once_for_each_boot_and_again_when_it_is_touched(store, reads, monkeypatch):
    node, _ = save(ModelMachine(store), "a")
    store.sync()
    memory, disk = (damage.top_layer(store, node, kind) for kind in ("memory", "disk"))
    reads.clear()
    for _ in range(3):
        start_and_stop(store, node)
        gc.collect(store)
    assert reads == []

    time.sleep(0.02)
    disk.chmod(0o400)
    memory_files.cached_path(store, node.memory).chmod(0o600)
    for _ in range(2):
        start_and_stop(store, node)
    assert reads == [disk, "flat"]

    reads.clear()
    monkeypatch.setattr(stamps, "boot_id", lambda: "the next boot")
    with Store(store.home) as rebooted:
        for _ in range(2):
            rebooted.verify(node)
    assert reads == [memory, disk]


@pytest.mark.parametrize("harm", [damage.flip, damage.cut, lambda path: damage.flip(path, 0)])
def test_a_damaged_memory_file_is_neither_mapped_nor_patched(store, harm):
    machine = ModelMachine(store)
    (first, before), (second, after) = save(machine, "a", 30), save(machine, "b", 1)
    for node, content in ((first, before), (second, after)):
        memory_files.prepare(store, first)
        time.sleep(0.02)
        harm(memory_files.cached_path(store, first.memory))
        assert content_of(store, node) == content


def test_check_finds_decay_that_left_no_trace_in_the_times(store):
    node, content = save(ModelMachine(store), "a")
    memory_files.prepare(store, node)
    damage.flip(flat := memory_files.cached_path(store, node.memory))
    store.stamps.put(flat, node.memory)
    damage.flip(layer := damage.top_layer(store, node, "disk"))
    store.stamps.put(layer, layer_files.named_checksum(layer))

    report = check(store)
    assert (report.memory_files, report.files) == ([node.memory], [layer.name])
    damage.flip(layer)
    assert content_of(store, node) == content


def test_a_file_that_cannot_be_read_counts_as_damaged(store, monkeypatch):
    node, _ = save(ModelMachine(store), "a")
    bad, checksum = damage.top_layer(store, node, "disk"), layer_files.checksum

    def read(path, **how):
        if path == bad:
            raise OSError(errno.EIO, "Input/output error")
        return checksum(path, **how)

    monkeypatch.setattr(layer_files, "checksum", read)
    assert check(store).files == [bad.name]


def test_no_merge_hides_damage(store):
    machine = ModelMachine(store)
    nodes = [save(machine, f"s{n}")[0] for n in range(MAX_DISK_DEPTH)]
    time.sleep(0.02)
    for kind in ("memory", "disk"):
        damage.flip(damage.top_layer(store, nodes[-1 if kind == "disk" else 3], kind))
    with pytest.raises(SnapshotDamaged):
        save(machine, "too deep")
    for n, node in enumerate(nodes[:-1]):
        store.unpin(node)
        names.remove(store, "scope", f"s{n}")
    gc.collect(store, thorough=True)
    assert len(check(store).files) == 2


def test_a_damaged_attachment_is_refused(store):
    node, _ = save(ModelMachine(store), "a")
    before = set(store.files.iterdir())
    store.attach([node], b"results" * 9)
    (path,) = set(store.files.iterdir()) - before
    time.sleep(0.02)
    damage.flip(path)
    with pytest.raises(SnapshotDamaged):
        store.attachment(node)


def test_repair_rebuilds_a_layer_from_its_cached_memory_file(store):
    machine = ModelMachine(store)
    saved = [save(machine, name) for name in "abc"]
    memory_files.prepare(store, saved[0][0])
    damage.remove(damage.top_layer(store, saved[0][0], "memory"))

    done, report = repair(store)
    assert "Rebuilt the memory layer" in done[0] and not report.files
    gc.collect(store, thorough=True)
    assert [content_of(store, node) for node, _ in saved] == [content for _, content in saved]


def strip_checksums(store):
    """Name the files as they were before 0.1.0."""
    for path in list(store.files.iterdir()):
        path.rename(path.with_suffix(""))
        for table, column in (("layers", "file"), ("nodes", "attachment")):
            query = f"UPDATE {table} SET {column} = ? WHERE {column} = ?"
            store.db.connection.execute(query, (path.stem, path.name))


def test_files_from_before_0_1_0_get_checksums_at_open_even_after_a_failed_try(store, monkeypatch):
    node, content = save(ModelMachine(store), "a")
    store.attach([node], b"results")
    strip_checksums(store)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("zeish_kernel.store.store.fsync", lambda path: 1 / 0)
        Store(store.home)
    with Store(store.home) as upgraded:
        gc.collect(upgraded)
        assert [bool(path.suffix) for path in store.files.iterdir()] == [True] * 3 and check(upgraded).clean
        assert (content_of(upgraded, node), upgraded.attachment(node)) == (content, b"results")
        time.sleep(0.02)
        damage.flip(damage.top_layer(upgraded, node, "disk"))
        with pytest.raises(SnapshotDamaged):
            upgraded.verify(node)


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 10), os.unlink], ids=["cut", "missing"])
def test_a_broken_file_from_before_0_1_0_gets_no_checksum_and_harms_no_other(store, harm):
    (broken, _), (whole, content) = (save(ModelMachine(store), name) for name in "ab")
    strip_checksums(store)
    (path := damage.top_layer(store, broken, "memory")).chmod(0o600)
    harm(path)
    with Store(store.home) as upgraded:
        assert check(upgraded).files == [path.name] and content_of(upgraded, whole) == content


def test_a_chain_may_be_longer_than_the_limit_on_open_files(store):
    machine = ModelMachine(store)
    for n in range(60):
        node, content = save(machine, f"s{n}", 1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 12, limits[1]))
    try:
        assert content_of(store, node) == content
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
