"""A database that is missing, new or damaged: nothing is deleted on its word, and it can be rebuilt."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from random import Random

import damage
import pytest
from store_model import ModelMachine, content_of

from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import OwnedFolder
from zeish_kernel.cli import main
from zeish_kernel.errors import HostError, SnapshotError, StoreDamaged
from zeish_kernel.store import gc, names, scopes
from zeish_kernel.store.check import check
from zeish_kernel.store.records import Ref
from zeish_kernel.store.repair import repair
from zeish_kernel.store.store import Store


class Filled:
    """A home with a notebook's snapshots, some of them removed and folded, that no process has open."""

    def __init__(self, store, notebook):
        notebook.touch()
        self.home, self.notebook, self.path = store.home, notebook, store.db.path
        scope, machine, self.saved = scopes.of_path(store, notebook), ModelMachine(store), {}
        for name in "abcdea":
            machine.write(Random(name))
            machine.snapshot(Ref(scope, "name", name))
            self.saved["a~1" if name == "a" and not self.saved else name] = machine.content
            if name == "b":
                store.db.connection.execute("VACUUM INTO ?", (str(notebook.with_name("backup")),))
        machine.stop()
        names.remove(store, scope, "c")
        del self.saved["c"]
        gc.collect(store, thorough=True)
        store.db.connection.close()
        store.close()
        self.files = set(os.listdir(store.files))

    def sql(self, script):
        with closing(sqlite3.connect(self.path)) as db:
            db.executescript(script)

    def contents(self):
        with Store(self.home) as store:
            scope = scopes.of_path(store, self.notebook)
            listed = [name for entry in names.entries(store, scope) for name in entry.names]
            found = {name: content_of(store, names.resolve(store, scope, name)) for name in listed}
            store.db.connection.close()
        return found


@pytest.fixture
def filled(store, tmp_path, monkeypatch):
    monkeypatch.setenv("ZEISH_HOME", str(store.home.path))
    return Filled(store, tmp_path / "work.ipynb")


HARMS = {
    "deleted": lambda filled: filled.path.unlink(),
    "emptied": lambda filled: os.truncate(filled.path, 0),
    "cut short": lambda filled: damage.cut(filled.path),
    "overwritten": lambda filled: filled.path.write_bytes(b"no database" * 999),
    "a new one": lambda filled: (filled.path.unlink(), filled.sql("CREATE TABLE other (n)")),
    "no rows": lambda filled: filled.sql("DELETE FROM refs; DELETE FROM nodes; DELETE FROM layers"),
    "no names": lambda filled: filled.sql("DELETE FROM refs"),
    "a wrong format": lambda filled: damage.flip(filled.path, 60),
    "a table gone": lambda filled: filled.sql("DROP TABLE refs"),
    "a wrong link": lambda filled: filled.sql("UPDATE nodes SET memory = 'other' WHERE parent IS NULL"),
    "an old backup": lambda filled: shutil.copyfile(filled.notebook.with_name("backup"), filled.path),
}


@pytest.mark.parametrize("harm", HARMS)
def test_gc_deletes_nothing_and_repair_brings_every_name_back(filled, harm, capsys):
    HARMS[harm](filled)
    for words in (["gc"], ["gc", "--automatic", "--templates"], ["check"]):
        assert main(words) == 1
        said = "".join(capsys.readouterr())
        assert "store.db is damaged" in said and "zeish check --repair" in said
    assert set(os.listdir(filled.home.path / "store/layers")) == filled.files

    assert main(["check", "--repair"]) == 0
    assert "Nothing is damaged" in capsys.readouterr().out
    assert main(["gc"]) == 0
    assert filled.contents() == filled.saved


def test_no_changed_byte_in_the_database_gives_a_wrong_state_or_costs_a_snapshot(filled, tmp_path):
    pristine, home = shutil.copytree(filled.home.path, tmp_path / "pristine"), filled.home
    content, random = filled.path.read_bytes(), Random(1)
    with Store(home) as store:
        true = {id: (store.node(id), store.state(store.node(id))) for id in store.mirror.keys("nodes")}
        store.db.connection.close()
    places = [at for at in range(100, len(content)) if content[at]]
    for at in [content.index(b"devices"), content.index(b"2000 MHz"), *random.sample(places, 60)]:
        shutil.rmtree(home.path)
        shutil.copytree(pristine, home.path)
        damage.flip(filled.path, at)
        with Store(home, lazy=True) as store:
            for id, saved in true.items():
                try:
                    store.verify(node := store.node(id))
                    assert (node, store.state(node)) == saved, at
                except SnapshotError:
                    pass
            try:
                gc.collect(store, thorough=True)
            except SnapshotError:
                assert not check(store).clean, at
            assert repair(store)[1].clean, at
            store.db.connection.close()
        assert filled.contents() == filled.saved, at


def test_a_running_process_moves_to_the_rebuilt_database_and_keeps_what_it_stands_on(store):
    machine = ModelMachine(store)
    machine.write(Random(0))
    machine.snapshot()
    store.sync()
    os.truncate(store.db.path, 0)
    with pytest.raises(StoreDamaged):
        machine.snapshot(Ref("scope", "name", "refused"))

    env = {**os.environ, "ZEISH_HOME": str(store.home.path)}
    for words in (["check", "--repair"], ["gc"]):
        subprocess.run([sys.executable, "-m", "zeish_kernel", *words], env=env, check=True)
    machine.write(Random(1))
    assert content_of(store, machine.snapshot(Ref("scope", "name", "after"))) == machine.content


def test_after_a_rebuild_a_running_process_keeps_only_what_it_uses_and_only_while_it_does(store):
    machine = ModelMachine(store)
    unused, used = machine.snapshot(), machine.snapshot()
    store.pin(used.id), store.pin(used.id)
    last = [machine.snapshot() for _ in range(3)][-1]
    store.sync()
    os.truncate(store.db.path, 0)
    env = {**os.environ, "ZEISH_HOME": str(store.home.path)}
    subprocess.run([sys.executable, "-m", "zeish_kernel", "check", "--repair"], env=env, check=True)

    def kept():
        gc.collect(store)
        nodes = {node for (node,) in store.db.connection.execute("SELECT id FROM nodes")}
        return nodes & {unused.id, used.id, last.id}

    assert kept() == {used.id, last.id}
    store.unpin(used)
    assert kept() == {used.id, last.id}
    store.unpin(used)
    assert kept() == {last.id}


def test_files_that_no_snapshot_is_found_for_are_set_aside_and_not_deleted(filled, capsys):
    shutil.rmtree(filled.home.path / "store/mirror")
    filled.path.unlink()
    assert main(["gc"]) == 1
    assert main(["check", "--repair"]) == main(["gc"]) == 0
    (aside,) = (filled.home.path / "damaged").iterdir()
    assert str(aside) in capsys.readouterr().out and set(os.listdir(aside)) == filled.files


def test_a_damaged_or_missing_mirror_is_written_again(filled, capsys):
    mirror = filled.home.path / "store/mirror"
    damage.flip(copy := next((mirror / "nodes").iterdir()))
    shutil.rmtree(mirror / "refs")
    assert filled.contents() == filled.saved
    assert main(["check", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["copies"] == [f"nodes/{copy.name}"]
    assert main(["check", "--repair"]) == 0
    filled.path.unlink()
    assert main(["check", "--repair"]) == 0
    assert filled.contents() == filled.saved


def test_a_database_of_the_first_format_gets_a_mirror(filled):
    shutil.rmtree(filled.home.path / "store/mirror")
    filled.sql("DROP TABLE unmirrored; PRAGMA user_version = 1")
    assert main(["gc"]) == 0
    filled.path.unlink()
    assert main(["check", "--repair"]) == 0
    assert filled.contents() == filled.saved


def test_a_database_of_the_first_format_that_has_been_emptied_is_no_new_one(filled):
    shutil.rmtree(filled.home.path / "store/mirror")
    HARMS["no rows"](filled)
    filled.sql("DROP TABLE unmirrored; PRAGMA user_version = 1")
    assert main(["gc"]) == 1
    assert set(os.listdir(filled.home.path / "store/layers")) == filled.files


def test_a_database_of_the_second_format_whose_mirror_was_never_begun_gets_one(filled):
    """0.1.0 began none while a process that used the first format ran beside it."""
    shutil.rmtree(filled.home.path / "store/mirror")
    filled.sql("PRAGMA user_version = 2")
    assert main(["gc"]) == 0
    filled.path.unlink()
    assert main(["check", "--repair"]) == 0
    assert filled.contents() == filled.saved


def test_a_file_that_a_killed_collection_left_is_no_damage_at_an_upgrade(store):
    (store.files / "left").touch()
    store.db.connection.execute("PRAGMA user_version = 2")
    with Store(store.home) as upgraded:
        gc.collect(upgraded)
    assert not os.listdir(store.files)


def test_no_database_is_upgraded_or_rebuilt_under_another_version(filled, capsys):
    filled.sql("PRAGMA user_version = 2")
    with Store(filled.home, lazy=True) as waiting:
        other = OwnedFolder(waiting.owners, "-l-m")
        with pytest.raises(HostError, match=f"Another version .*process {os.getpid()}"):
            waiting.db.open()
    with closing(sqlite3.connect(filled.path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)

    filled.path.unlink()
    assert main(["check", "--repair"]) == 1 and "Another version" in capsys.readouterr().err
    other.abandon()
    assert main(["check", "--repair"]) == 0
    assert filled.contents() == filled.saved


def test_a_layer_that_the_mirror_saw_on_disk_is_not_taken_for_a_power_cuts(filled):
    filled.sql("UPDATE layers SET boot = 'an earlier one'")
    assert main(["gc"]) == 0
    assert filled.contents() == filled.saved


def test_a_changed_value_is_not_copied_to_the_mirror_when_a_parent_is_collected(filled):
    filled.sql("""UPDATE nodes SET manifest = replace(manifest, '"vcpus": 1', '"vcpus": 3')""")
    assert main(["snapshots", "rm", "b"]) == 0
    assert main(["gc"]) == 1
    assert main(["check", "--repair"]) == 0
    with Store(filled.home) as store:
        assert {store.node(id).manifest.platform.hardware.vcpus for id in store.mirror.keys("nodes")} == {1}


def test_a_new_home_is_clean(tmp_path):
    with Store(Home(tmp_path / "new"), lazy=True) as store:
        assert check(store).clean
