"""`data_folders`: what the host answers, and reading them in a real machine."""

import errno
import hashlib
import os
import re

import pytest

from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.base.sizes import parse_size
from zeish_kernel.errors import SettingsError
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store
from zeish_kernel.workspace.data_folders import DataFolders


@pytest.fixture
def disk(tmp_path, root):
    (disk := tmp_path / "disk").mkdir()
    for path in (disk / "a.csv", disk / ".secret", tmp_path / "outside/a.csv"):
        path.write_text(path.parent.name)
    for name, target in (("inner", "a.csv"), ("hidden", ".secret"), ("outer", "../outside")):
        (disk / name).symlink_to(target)
    os.mkfifo(disk / "pipe")
    (root / "data").symlink_to(disk)
    (root / "stray").symlink_to(tmp_path / "outside")
    return disk


def folders(root, *paths):
    with Store(Home(root.parent / "disk/state"), lazy=True) as store:
        return DataFolders(Runtime(store, settings.load(root, arguments={"data_folders": paths}), root))


def test_a_guest_reads_only_what_lies_openly_within(root, disk, tmp_path):
    (disk / "state").mkdir(exist_ok=True)
    (disk / "state/key").touch()
    data = folders(root, disk)
    assert data.answer({"op": "read", "path": f"{disk}/a.csv", "offset": 1, "size": 2}) == ({}, b"is")
    assert sorted(data.answer({"op": "list", "path": str(disk)})[1].split(b"\0")) == [
        b"",
        b"fa.csv",
        b"linner",
    ]
    inside = [
        ".secret",
        "hidden",
        "outer",
        "outer/a.csv",
        "../outside/a.csv",
        "/etc/passwd",
        "pipe",
        "state/key",
        "\0",
    ]
    for path in [*(f"{disk}/{name}" for name in inside), f"{tmp_path}/outside/a.csv", f"{disk}x", "", None]:
        for op in ("stat", "read", "list"):
            answer, content = data.answer({"op": op, "path": path, "size": 9})
            assert answer.keys() == {"errno"} and not content, (op, path)


def test_a_home_or_system_folder_is_refused(root, tmp_path):
    (tmp_path / "innocent").symlink_to("/etc")
    for folder in ("~", "/", "/proc/self", tmp_path / "innocent", "relative"):
        with pytest.raises(SettingsError, match="data_folders"):
            folders(root, folder)


@pytest.mark.full
def test_a_folder_larger_than_the_disk_is_read_in_place(launch, root, disk):
    content = os.urandom(48 << 20)
    (disk / "many").mkdir()
    for number in range(300):
        (disk / f"many/é{number}").touch()
    (disk / "random.bin").write_bytes(content)
    with (disk / "huge.bin").open("wb") as file:
        file.seek(100 << 30)
        file.write(b"end")
    kernel = launch(cwd=root, data_folders=f"{disk},{disk}-unplugged")
    told = kernel.run("import hashlib, mmap, os, numpy; from pathlib import Path as P").stderr
    assert "stray" in told and "`data_folders`" in told and "-unplugged" in told
    assert kernel.value("sorted(os.listdir('data'))") == ["a.csv", "huge.bin", "inner", "many", "random.bin"]
    assert kernel.value(f"P('data/inner').read_text(), len(os.listdir('{disk}/many'))") == ("disk", 300)
    kernel.run("huge = open('data/huge.bin', 'rb'); huge.seek(-3, 2)\n%snapshot open")

    kernel.run("digest = hashlib.file_digest(open('data/random.bin', 'rb'), 'md5').hexdigest()")
    assert kernel.value("digest") == hashlib.md5(content).hexdigest()
    grown = re.search(r"\((.*) of changes", kernel.run("%snapshot after").shown)[1]
    assert parse_size(grown) < len(content) / 2
    assert kernel.value("bytes(numpy.memmap('data/random.bin', mode='r')[-9:])") == content[-9:]
    pieces = "[(f.seek(at), f.read(size))[1] for at, size in ((5, 70_000), (70_005, 3), (70_008, 3 << 20), (1, 2))]"
    kernel.run(f"f = open('data/random.bin', 'rb', 0); pieces = {pieces}")
    expected = content[5 : 70_008 + (3 << 20)] + content[1:3]
    assert kernel.value("hashlib.md5(b''.join(pieces)).hexdigest()") == hashlib.md5(expected).hexdigest()

    run = kernel.attempt("P('data/new.csv').touch()")
    assert f"Errno {errno.EROFS}" in run.error and "data_folders" in run.stderr
    kernel.run("%restore open")
    kernel.run("%%fork\nhuge.read()")
    assert kernel.value("forks[0].value, huge.read()") == (b"end", b"end")

    scope = kernel.settings["snapshot_scope"]
    refused = launch(cwd=root, snapshot_scope=scope)
    refused.run("%restore open")
    assert "PermissionError" in refused.attempt("huge.read()").error
    assert not refused.value(f"os.path.exists('{disk}/a.csv')")
