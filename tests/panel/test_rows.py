from types import SimpleNamespace

from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.steps import Step
from zeish_kernel.panel import rows
from zeish_kernel.store.names import Entry
from zeish_kernel.store.records import Moment


def entry(snapshot, created, parent=None, names=()):
    node = SimpleNamespace(id=snapshot, created=created, manifest=SimpleNamespace(moment=Moment()))
    return Entry(node, list(names), parent=parent)


def test_an_earlier_kernels_snapshots_keep_their_tree_when_one_is_restored():
    history, entries = History(), [entry("old", 1), entry("newer", 2, "old", ["mine"])]
    history.restored(entries[1].node)
    history.add(cell := Step("cell"))
    listed, here = rows.build(history, entries, {"old", "newer"})
    restored = listed[cell.parent]
    assert (here, restored.names, restored.parent, len(listed)) == (cell.id, ["mine"], "old", 4)


def test_two_names_of_one_step_restore_their_own_snapshots():
    history = History()
    history.add(cell := Step("cell", began=1, snapshots=["auto", "a", "b"]))
    history.saved("b")
    entries = [entry("auto", 2), entry("a", 3, "auto", ["first"]), entry("b", 4, "a", ["second"])]
    listed, here = rows.build(history, entries, {"auto", "a", "b"})
    assert (listed[cell.id].snapshot, listed[cell.id].names) == ("a", ["first"])
    assert (here, listed["b"].parent, listed["b"].names) == ("b", cell.id, ["second"])
