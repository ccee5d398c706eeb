"""Names, scopes and budgets."""

import time
from random import Random

import pytest
from store_model import ModelMachine

from zeish_kernel.errors import SnapshotError, SnapshotNotFound
from zeish_kernel.magics.views import tree
from zeish_kernel.store import gc, names, scopes
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store


def save(machine, name="", kind="name", scope="scope"):
    machine.write(Random(time.monotonic_ns()))
    return machine.snapshot(Ref(scope, kind, name)).id


def test_a_name_used_again_keeps_its_last_targets(store):
    machine = ModelMachine(store)
    ids = [save(machine, "clean") for _ in range(6)]
    found = [names.resolve(store, "scope", name).id for name in ("clean", "clean~1", "clean~3")]
    assert found == [ids[5], ids[4], ids[2]]
    with pytest.raises(SnapshotNotFound, match="no snapshot 'clean~4': the newest here are clean"):
        names.resolve(store, "scope", "clean~4")
    assert names.remove(store, "scope", "clean~1") == 1
    assert names.resolve(store, "scope", "clean~1").id == ids[3]
    assert names.remove(store, "scope", "clean") == 3 and not names.entries(store, "scope")


def test_each_kernel_sees_first_what_it_named(store):
    with Store(store.home) as other:
        mine = save(ModelMachine(store), "clean")
        theirs = [save(ModelMachine(other), "clean") for _ in range(6)][-1]
        assert names.resolve(store, "scope", "clean").id == mine
        assert names.resolve(other, "scope", "clean").id == theirs


def test_another_scope_is_out_of_reach_even_by_id(store):
    node = save(ModelMachine(store), "secret", scope="theirs")
    assert names.resolve(store, "theirs", node[:8]).id == node
    for text in ("secret", node):
        for action in (names.resolve, names.remove):
            with pytest.raises(SnapshotNotFound):
                action(store, "mine", text)


@pytest.mark.parametrize("name", ["", "a b", "../up", "a\n", "x" * 101, "a~1", "%"])
def test_bad_names_are_refused(name):
    with pytest.raises(SnapshotError, match="can't name a snapshot"):
        names.check(name)


def test_automatic_snapshots_are_thinned_out_and_named_ones_stay(store):
    machine = ModelMachine(store)
    named = save(machine, "named")
    automatic = [save(machine, kind="auto") for _ in range(8)]

    def left():
        return [entry.node.id for entry in names.entries(store, "scope")]

    gc.evict(store, "scope", gc.Budget(count=5, bytes=1 << 40))
    assert len(left()) == 6 and left()[:2] == [named, automatic[0]] and left()[-2:] == automatic[-2:]
    gc.evict(store, "scope", gc.Budget(count=5, bytes=1))
    assert left() == [named, *automatic[6:]]
    store.db.connection.execute("UPDATE refs SET used = 0")
    gc.collect(store)
    assert left() == [named, automatic[-1]]
    machine.stop()
    gc.collect(store)
    assert left() == [named]


def test_a_snapshot_that_will_replace_another_costs_no_third_its_place(store):
    machine, budget = ModelMachine(store), gc.Budget(count=3, bytes=1 << 40)
    oldest, last, current = (save(machine, kind="auto") for _ in range(3))
    as_of, again = time.time(), save(machine, kind="auto")
    gc.evict(store, "scope", budget, spared=[last, current], as_of=as_of)
    gc.evict(store, "scope", budget, spared=[last, again], replaced=[current])
    assert [entry.node.id for entry in names.entries(store, "scope")] == [oldest, last, again]


def test_the_budget_spares_the_snapshot_that_a_machine_stands_on(store):
    first = ModelMachine(store)
    automatic = [save(first, kind="auto") for _ in range(6)]
    first.stop()
    ModelMachine(store, store.pin(automatic[0]))
    gc.evict(store, "scope", gc.Budget(count=2, bytes=1 << 40))
    assert [entry.node.id for entry in names.entries(store, "scope")] == [automatic[0], *automatic[4:]]


def test_a_renamed_notebook_keeps_its_scope_and_a_new_untitled_one_gets_none(store, tmp_path):
    untitled, renamed = tmp_path / "Untitled.ipynb", tmp_path / "analysis.ipynb"
    untitled.write_text("{}")
    first = scopes.of_path(store, untitled)
    untitled.rename(renamed)
    untitled.write_text("{}")
    second = scopes.of_path(store, untitled)
    assert second != first == scopes.of_path(store, renamed)

    untitled.unlink()
    time.sleep(0.05)  # birth times are coarse
    untitled.write_text("{}")
    assert scopes.of_path(store, untitled) not in (first, second)


def test_a_notebook_that_git_replaced_keeps_its_scope(store, tmp_path):
    notebook, checkout = tmp_path / "analysis.ipynb", tmp_path / "new"
    notebook.write_text("{}")
    scope = scopes.of_path(store, notebook)
    checkout.write_text("{ }")
    checkout.replace(notebook)
    assert scopes.of_path(store, notebook) == scope


def test_the_tree_shows_branches(store):
    trunk = ModelMachine(store)
    save(trunk, "root")
    branch = ModelMachine(store, store.pin(trunk.node.id))
    save(branch, "side")
    save(branch, "side-2")
    here = save(trunk, "main")
    lines = tree.text(names.entries(store, "scope"), here).splitlines()[1:]
    assert [line.split("  ")[0] for line in lines] == [
        "● root",
        "├─● side",
        "│ ● side-2",
        "● main ← you are here",
    ]
