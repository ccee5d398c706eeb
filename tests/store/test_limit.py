"""`store_limit`, and the account of the space that it rests on."""

import os
from pathlib import Path
from random import Random

import pytest
from store_model import MEMORY, ModelMachine, content_of

from zeish_kernel.machine import home_usage
from zeish_kernel.store import gc, limit, memory_files, names, saved, undo_notes, usage
from zeish_kernel.store import store as store_module
from zeish_kernel.store.pages import PAGE
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store


def save(store, *refs, machine=None):
    """A snapshot of new memory, and its content."""
    own = machine or ModelMachine(store)
    own.write(Random(0))
    own.memory[:] = os.urandom(MEMORY)
    own._dirty[PAGE] = set(range(MEMORY // PAGE))
    made = own.snapshot(*refs), own.content
    if not machine:
        own.stop()
    return made


def enforce(store, most):
    gc.collect(store)
    limit.enforce(store, most)
    return {node for (node,) in store.db.connection.execute("SELECT id FROM nodes")}


@pytest.fixture
def ended(store):
    """Saves as a kernel that has ended since."""

    def run(*refs):
        with Store(store.home) as other:
            return save(other, *refs)

    return run


def test_the_oldest_of_all_notebooks_go_until_the_rest_fit(store, ended):
    nodes = [ended(Ref(scope, "auto"))[0].id for scope in "abcabc"]
    each = usage.limited_bytes(usage.items(store)) // 6
    assert enforce(store, 6 * each) == set(nodes)
    assert enforce(store, 4 * each + 1) == set(nodes[2:])
    assert usage.limited_bytes(usage.items(store)) == 4 * each


def test_memory_files_go_first_and_then_templates(store, ended):
    automatic, _ = ended(Ref("a", "auto"))
    old, newest = (ended(Ref("", "template", key))[0] for key in ("old", "new"))
    memory_files.prepare(store, automatic)
    for left in ([old, newest, automatic], [newest, automatic], [newest], [newest]):
        assert enforce(store, usage.limited_bytes(usage.items(store)) - 1) == {node.id for node in left}
        assert not memory_files.layers(store)
    assert not limit.enforce(store, 1)


def on_a_template(store, key, *refs):
    """The template, and a snapshot that rests on it."""
    with Store(store.home) as other:
        machine = ModelMachine(other)
        template, _ = save(other, Ref("", "template", key), machine=machine)
        return template.id, save(other, *refs, machine=machine)[0].id


def test_a_tenant_pushes_out_only_its_own_history(store, ended):
    others = {ended(Ref(scope, "auto"))[0].id for scope in ("notebook", "remote@api:quiet@-1")}
    each = usage.limited_bytes(usage.items(store))
    held = [on_a_template(store, f"held-{size}", Ref("api@api:loud@-1", "held")) for size in range(4)]
    odd = [on_a_template(store, f"odd-{size}", Ref(f"remote@api:loud@-{size}", "auto")) for size in range(4)]
    assert usage.limited_bytes(usage.items(store)) == each
    left = enforce(store, 3 * each)
    assert left >= others.union(*held) and left.isdisjoint(odd[0])
    assert all(usage.limited_bytes(usage.items(store), one) <= 3 * each for one in ("", "api:loud"))


def test_only_the_tenant_that_is_over_the_limit_hears_so(store):
    save(store, Ref("remote@api:loud@-1", "auto"))
    assert limit.enforce(store, 1, "remote@api:quiet@-1") and not limit.enforce(
        store, 1, "remote@api:loud@-2"
    )


def test_a_quota_counts_restarts_and_templates_past_the_first_four(store, ended):
    def stored():
        return sum(saved.sizes(store, ["api-*", "remote-*"]).values())

    ended(Ref("", "restart", "remote@other@-1"))
    assert stored() == 0
    ended(Ref("", "restart", "remote-1"))
    steps = [each := stored()]
    for size in range(6):
        on_a_template(store, str(size), Ref("api-1", "held"))
        steps.append(stored())
    assert [round(step / each) for step in steps] == [1, 2, 3, 4, 5, 7, 9]


def test_a_limit_that_one_kernel_raises_holds_for_those_that_set_none(store):
    automatic = usage.limit(store, None)
    for setting, expected in ((1, automatic), (2 * automatic, 2 * automatic)):
        limit.enforce(store, setting)
        assert (usage.limit(store, None), usage.limit(store, 5)) == (expected, 5)


def test_what_a_user_has_kept_is_neither_taken_nor_counted(store, ended):
    refs = (
        Ref("a", "name", "n"),
        Ref("a", "kept", "k"),
        Ref("s", "held", "pause-0"),
        Ref("", "restart", "r"),
    )
    kept = [ended(ref) for ref in refs]
    assert usage.limited_bytes(usage.items(store)) == 0
    ended(Ref("a", "auto"))
    assert enforce(store, 1) == {node.id for node, _ in kept}
    assert all(content_of(store, node) == content for node, content in kept)


def test_a_named_snapshot_keeps_its_template_and_what_it_has_of_automatic_ones(store, ended):
    with Store(store.home) as other:
        machine = ModelMachine(other)
        template, _ = save(other, Ref("", "template", "old"), machine=machine)
        save(other, Ref("a", "auto"), machine=machine)
        machine.write(Random(1))
        named, content = machine.snapshot(Ref("a", "name", "n")), machine.content
    newest, _ = ended(Ref("", "template", "new"))
    assert enforce(store, 1) == {template.id, named.id, newest.id}
    assert content_of(store, named) == content


def test_a_live_kernel_keeps_its_last_undo_step_and_what_it_runs_on(store):
    with Store(store.home) as kernel:
        nodes = [save(kernel, Ref("a", "auto"))[0] for _ in range(6)]
        undo_notes.write(kernel, "a", [nodes[1].id])
        running = ModelMachine(kernel, kernel.pin(nodes[2].id))
        assert enforce(store, 1) == {nodes[place].id for place in (1, 2, 4, 5)}
        assert memory_files.layers(store) == {nodes[2].memory}
        running.stop()
    assert enforce(store, 1) == set()


def test_automatic_snapshots_from_before_0_1_0_count_like_any_other(store, ended, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "_OURS", "")
        earlier, _ = ended(Ref("a", "auto"))
    assert enforce(store, 1 << 40) == {earlier.id} and enforce(store, 1) == set()


def test_the_kinds_add_up_to_what_is_on_the_disk(store, ended):
    ended(Ref("a", "name", "n"), Ref("b", "auto"))
    node, _ = ended(Ref("b", "auto"))
    memory_files.prepare(store, node)
    os.link(store.files / store.layers(node.disk)[0].file, store.home.folder("machines", "m") / "layer")
    found = home_usage.measure(store, 5 << 20)
    files = {
        path.stat().st_ino: path.stat().st_blocks * 512
        for path in store.home.path.rglob("*")
        if path.is_file()
    }
    assert found.total == sum(files.values()) == sum(found.kinds.values())
    sizes = {scope: sum(entry.bytes for entry in names.entries(store, scope)) for scope in "ab"}
    assert found.notebooks == {"a": {"named": sizes["a"]}, "b": {"automatic": sizes["b"] - sizes["a"]}}
    assert (found.limited, found.limit) == (found.kinds["automatic"] + found.kinds["memory files"], 5 << 20)
    assert "running" not in found.kinds


def test_a_collection_passes_a_machine_that_ends_meanwhile(store, monkeypatch):
    folder, scandir = store.home.folder("machines", "ending"), os.scandir

    def too_late(path):
        if isinstance(path, str | os.PathLike) and folder == Path(path):
            folder.rmdir()
        return scandir(path)

    monkeypatch.setattr(os, "scandir", too_late)
    gc.collect(store)
    assert not folder.exists()
