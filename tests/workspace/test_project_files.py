"""The default mode on real machines, in a project as a data scientist has it."""

import os
import sqlite3

import pytest

PRELUDE = "import os, sqlite3; from pathlib import Path as P"


@pytest.fixture
def start(launch, root):
    for folder in ("notebooks", "data", "models"):
        (root / folder).mkdir()

    def start(name="study", **settings):
        (root / f"notebooks/{name}.ipynb").touch()
        kernel = launch(cwd=root / "notebooks", notebook=f"{name}.ipynb", **settings)
        kernel.first = kernel.run(PRELUDE)
        return kernel

    return start


def read(kernel, path):
    return kernel.value(f"P({path!r}).read_text()")


def earlier(root, name="study"):
    folder = root / f"notebooks/zeish-out/{name}/_earlier"
    return sorted(path.read_text()[:9] for path in folder.rglob("*") if path.is_file())


def test_two_notebooks_share_outputs_and_the_users_files_stay(start, root):
    database = sqlite3.connect(root / "data/own.db")
    database.executescript("pragma journal_mode = wal; create table t (n)")
    database.close()
    original = (root / "data/own.db").read_bytes()
    first, second = start("Untitled"), start("report")
    run = first.run("P('plot.png').write_text('plot'); P('../data/clean.parquet').write_text('clean')")
    assert not run.stderr
    assert (root / "notebooks/plot.png").read_text() == "plot"
    run = first.run("P('../models/m.pkl').write_bytes(b'model'.ljust(2 << 20))")
    assert "zeish-out/Untitled/_root/models/m.pkl" in run.stderr and run.stderr.count("\n") == 1

    (root / "notebooks/Untitled.ipynb").rename(root / "notebooks/study.ipynb")
    run = first.run(
        "db = sqlite3.connect('../data/own.db'); db.execute('insert into t values (7)'); db.commit()"
    )
    assert "zeish-out/study/_root/data/own.db" in run.stderr and "sync" in run.stderr
    assert sorted(os.listdir(root / "data")) == ["clean.parquet", "own.db"]
    assert sorted(os.listdir(root / "notebooks/zeish-out/study/_root/data")) == ["clean.parquet", "own.db"]
    assert (root / "data/own.db").read_bytes() == original and not os.listdir(root / "models")

    assert "zeish-out/study/_root/data/own.db" in second.run("pass").stderr
    assert second.value("P('../models/m.pkl').read_text().strip()") == "model"
    assert read(second, "../data/clean.parquet") == read(second, "zeish-out/study/_root/data/clean.parquet")
    assert second.value("sqlite3.connect('../data/own.db').execute('select n from t').fetchall()") == [(7,)]


def test_undo_puts_outputs_back_and_deletes_none(start, root):
    (root / "data/own.csv").write_text("hers")
    here, kernel = root / "notebooks", start(autosnapshot="every")
    kernel.run("for name in ('a.csv', 'edited.csv', 'm.pkl'): P(name).write_text('1')")
    kernel.run(
        "for name in ('a.csv', 'edited.csv', 'm.pkl', 'new.csv', '../data/own.csv'): P(name).write_text('2')"
    )
    (here / "edited.csv").write_text("edit")

    def on_host():
        return [
            (here / name).read_text() for name in ("a.csv", "zeish-out/study/m.pkl", "edited.csv", "new.csv")
        ]

    for _ in range(2):
        run = kernel.run("%undo")
        assert (
            "Put back: ../data/own.csv, a.csv, m.pkl" in run.stderr
            and "zeish-out/study/_earlier/" in run.stderr
        )
        assert on_host() == ["1", "1", "edit", "2"]
        kernel.run("%redo")
        assert on_host() == ["2", "2", "edit", "2"]
        assert (
            read(kernel, "../data/own.csv")
            == (here / "zeish-out/study/_root/data/own.csv").read_text()
            == "2"
        )
    assert earlier(root) == ["1", "1", "2", "2", "2"]
    kernel.run("%undo")
    kernel.stop()
    tomorrow = start()
    paths = "a.csv", "m.pkl", "edited.csv", "../data/own.csv"
    assert [read(tomorrow, path) for path in paths] == ["1", "1", "edit", "hers"]


@pytest.mark.full
def test_a_kept_clones_files_and_a_large_output_come_back(start, root):
    kernel, model = start(), root / "notebooks/weights.npy"
    kernel.run("%%fork --keep 2\nP('weights.npy').write_bytes(str(fork_index).encode() * (2 << 20))")
    assert not model.exists()
    for index, name in enumerate(kernel.value("[clone.snapshot for clone in forks]")):
        kernel.run(f"%restore {name}")
        assert model.read_text() == str(index) * (2 << 20)
    assert earlier(root) == ["0" * 9]
    kernel.stop()

    (root / "notebooks/study.ipynb").rename(root / "notebooks/renamed.ipynb")
    tomorrow = start("renamed")
    tomorrow.run("assert os.stat('weights.npy').st_blocks < 100\n%snapshot before")
    tomorrow.run("P('weights.npy').write_text('worse')")
    tomorrow.run("%restore before")
    assert model.read_text() == "1" * (2 << 20)
    assert earlier(root, "renamed") == ["0" * 9, "worse"]
    tomorrow.stop()
    assert sorted(os.listdir(root / "notebooks/zeish-out/renamed")) == ["_earlier", "weights.npy"]
