"""Names and keys from outside are only ever text in a terminal."""

import os
import subprocess

import pytest
from server.running import ZEISH

from zeish_kernel import cli
from zeish_kernel.store import names, scopes
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store

HOSTILE = "\x1b]52;c;eA==\x07\n● forged\u2028\u202e"


def is_plain(text):
    return all(line.isprintable() and not line.startswith("● forged") for line in text.split("\n"))


def test_a_notebooks_name_forges_no_row(template, home, tmp_path, capsys):
    (notebook := tmp_path / f"{HOSTILE}.ipynb").touch()
    with Store(home) as store:
        names.add(store, Ref(scope := scopes.of_path(store, notebook), "name", "odd"), template.id)
        try:
            assert [cli.main([command]) for command in ("snapshots", "du")] == [0, 0]
        finally:
            names.drop_scope(store, scope)
    said = capsys.readouterr().out
    assert is_plain(said) and r"\x1b]52;c;eA==\x07\n● forged" in said


def test_nor_does_a_key_or_a_folder(tmp_path, capsys):
    (folder := tmp_path / HOSTILE).mkdir()
    (folder / "zeish.toml").write_text(r'"\u001b[2J\n● forged" = 1')
    (folder / "run.py").touch()
    assert cli.main(["run", str(folder / "run.py")]) == 1
    assert is_plain(said := capsys.readouterr().err) and "is no setting" in said


@pytest.mark.parametrize("name", ["large.ipynb", "large.py"])
def test_a_huge_file_is_refused_unread(tmp_path, capsys, name):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 1 << 36)
    assert cli.main(["run", str(tmp_path / name)]) == 1
    assert "the limit is 256 MiB" in capsys.readouterr().err


def test_a_reader_that_has_had_enough_causes_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([*ZEISH, "--version"], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
