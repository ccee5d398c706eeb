"""A snapshot that has lain for a day is compressed, and a template is kept once."""

import threading
import time
from random import Random

import pytest
from store_model import PAGE, ModelMachine, content_of

from zeish_kernel.errors import SnapshotDamaged
from zeish_kernel.store import check, cold, compressed, endings, gc, limit, memory_files, names, pages, usage
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store


@pytest.fixture
def later(monkeypatch):
    monkeypatch.setattr(cold, "_LEAST_BYTES", 0)
    monkeypatch.setattr(compressed, "FRAME", 3 * PAGE)
    now = time.time
    return lambda days: monkeypatch.setattr(time, "time", lambda: now() + days * 86_400 + 60)


def saved(store, random, refs, origin=None):
    """The nodes' ids, each with its content."""
    machine, found = ModelMachine(store, origin and store.pin(origin)), {}
    for ref in refs:
        for _ in range(6):
            machine.write(random)
        found[machine.snapshot(ref).id] = machine.content
    machine.stop()
    return found


def is_compressed(store, node):
    return pages.is_compressed(store.files / store.layers(store.node(node).memory)[-1].file)


@pytest.mark.parametrize("seed", range(12))
def test_every_snapshot_is_whole_through_flattening_compression_and_folding(store, later, seed):
    random = Random(seed)
    (template,) = found = saved(store, random, [Ref("", "template", "t")])
    for day in range(1, 5):
        refs = [Ref("s", "name", f"{day}-{n}") for n in range(3)]
        found |= saved(store, random, refs, random.choice(list(found)))
        later(2 * day)
        assert cold.compress(store) and not cold.compress(store)
        names.remove(store, "s", f"{day}-0")
        del found[list(found)[-3]]
        if day == 3:
            names.drop_kinds(store, ["template"])
            del found[template]
        gc.collect(store, thorough=random.random() < 0.5)
        for node, content in found.items():
            with store.pinned(node) as pinned:
                assert content_of(store, pinned) == content
    assert not check.check(store).files


def test_what_is_in_use_or_was_today_stays_plain(store, later):
    (old,), (used,), (running,) = (saved(store, Random(n), [Ref("s", "name", f"n{n}")]) for n in range(3))
    store.pin(running)
    later(1)
    store.unpin(store.pin(used))
    (stop := threading.Event()).set()
    assert not cold.compress(store, stop)
    assert cold.compress(store)
    assert [is_compressed(store, node) for node in (old, used, running)] == [True, False, False]


def test_a_template_is_one_file_in_which_even_a_hole_is_checked(store):
    ((template, content),) = saved(store, Random(1), [Ref("", "template", "t")]).items()
    with store.pinned(template) as node:
        assert content_of(store, node) == content
        gc.collect(store)
        assert not memory_files.layers(store) and len(list(store.files.iterdir())) == 2
        time.sleep(0.02)  # a ctime moves in ticks
        with (store.files / store.layers(node.memory)[0].file).open("r+b") as file:
            file.seek(content[0].index(bytes(2 * PAGE)) + PAGE)
            file.write(b"x")
        with pytest.raises(SnapshotDamaged):
            content_of(store, node)


def test_where_a_kernel_ended_is_kept_for_30_days_and_is_the_last_to_make_room(store, later):
    def end(name):
        (node,) = saved(ended, Random(name), [Ref(name, "auto")])
        endings.keep(ended, name, endings.Ending(name, time.time(), "{}"), [node])
        return node

    with Store(store.home) as ended:
        older, newer = end("older"), end("newer")
        (latest,) = saved(ended, Random(0), [Ref("other", "auto")])
    gc.collect(store)
    for kept in ({older, newer}, {newer}):
        assert limit.enforce(store, usage.limited_bytes(usage.items(store)) - 1)
        assert {item.id for item in usage.items(store)} == kept and latest not in kept
    for days, kept in ((29, {newer}), (30, set())):
        later(days)
        gc.collect(store)
        assert names.reachable(store, "newer") == kept and endings.last(store, "newer", "")
