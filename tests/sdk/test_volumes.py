"""Volumes, as a program uses them. tests/workspace/test_volumes.py has their rules at length, with no VM."""

import asyncio
import contextlib
import io
import os
import subprocess
import sys

import pytest
from server.running import Server, until

from zeish_kernel import (
    AsyncVolume,
    InvalidArgumentException,
    NotEnoughSpaceException,
    Sandbox,
    Volume,
    VolumeException,
    VolumeNotFoundException,
    VolumePathNotFoundException,
)

BIG = os.urandom(3 << 20)


@contextlib.contextmanager
def new_volume(**access):
    volume = Volume.create(f"test-{os.urandom(4).hex()}", **access)
    try:
        yield volume
    finally:
        Volume.destroy(volume.volume_id, **access)


@pytest.fixture
def volume(where):
    with new_volume() as volume:
        yield volume


def mounting(volume, template=None, **options):
    return Sandbox.create(template, timeout=0, volume_mounts={"/mnt/data": volume}, **options)


def sh(box, command, **options):
    return box.commands.run(command, cwd="/mnt/data", **options).stdout


def files(volume):
    return {one.path[1:]: volume.read_file(one.path) for one in volume.list("/", 9) if one.type == "file"}


def test_a_volume_is_used_with_no_sandbox(volume):
    assert Volume.get_info(volume.volume_id) in Volume.list()
    assert Volume.connect(volume.name).volume_id == volume.volume_id
    assert volume.write_file("a/b/big.bin", io.BytesIO(BIG), uid=7, mode=0o600).size == len(BIG)
    volume.write_file("/a/b/big.bin", BIG[::-1])
    assert b"".join(volume.read_file("/../../a//b/big.bin", "stream")) == BIG[::-1]
    changed = volume.update_metadata("a/b/big.bin", gid=0)
    assert changed == volume.get_info("a/b/big.bin")
    assert (changed.uid, changed.gid, changed.mode) == (7, 0, 0o600)
    volume.make_dir("a0")
    assert [one.path for one in volume.list("/", depth=2)] == ["/a", "/a/b", "/a0"]
    assert [one.name for one in volume.list("a")] == ["b"]
    for error, words, call in [
        (VolumeException, "already", lambda: Volume.create(volume.name)),
        (InvalidArgumentException, "name", lambda: Volume.create("../up")),
        (VolumeException, "force", lambda: volume.write_file("a/b/big.bin", "", force=False)),
        (VolumeException, "is a folder", lambda: volume.write_file("a", "")),
        (VolumeException, "is a file", lambda: volume.write_file("a/b/big.bin/c", "")),
        (VolumeException, "is a folder", lambda: volume.read_file("/")),
        (VolumePathNotFoundException, "nothing at /x", lambda: volume.make_dir("x/y")),
        (InvalidArgumentException, "mode", lambda: volume.write_file("s", "", mode=0o4755)),
        (InvalidArgumentException, "255 bytes", lambda: volume.write_file("x" * 256, "")),
        (InvalidArgumentException, "root", lambda: volume.remove("/")),
        (VolumeNotFoundException, "create it", lambda: mounting("no-such-volume")),
        (InvalidArgumentException, "absolute", lambda: Sandbox.create(volume_mounts={"data": volume})),
        (InvalidArgumentException, "needs", lambda: Sandbox.create(volume_mounts={"/mnt/../usr": volume})),
        (
            InvalidArgumentException,
            "overlaps",
            lambda: Sandbox.create(volume_mounts={"/a": volume, "/a/b": volume}),
        ),
    ]:
        with pytest.raises(error, match=words):
            call()

    def broken():
        yield b"half"
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        volume.write_file("a/b/big.bin", broken())

    async def read():
        return await (await AsyncVolume.connect(volume.volume_id)).read_file("a/b/big.bin", "bytes")

    assert asyncio.run(read()) == BIG[::-1]
    volume.remove("a")
    assert not volume.exists("a/b") and volume.exists("a0")
    assert Volume.destroy(volume.volume_id) and not Volume.destroy(volume.volume_id)
    with pytest.raises(VolumeNotFoundException):
        volume.exists("a0")


def test_sandboxes_share_a_volume_and_no_restore_takes_a_write_back(volume):
    volume.write_file("big.bin", BIG)
    with mounting(volume) as one, mounting(volume.name) as two:
        sh(
            one,
            "mkdir .git node_modules; echo 1 | tee .env .git/HEAD node_modules/x zeish.toml > f; mkfifo pipe",
        )
        sh(one, "ln -s /etc/passwd link; chown 12:34 f .git; chmod 4750 f")
        assert (
            sh(two, "cat .env .git/HEAD node_modules/x zeish.toml; readlink link")
            == "1\n" * 4 + "/etc/passwd\n"
        )
        assert (
            sh(two, "stat -c '%a %u:%g' f .git; ls")
            == "750 12:34\n755 12:34\nbig.bin\nf\nlink\nnode_modules\nzeish.toml\n"
        )
        with pytest.raises(VolumeException, match="is a link to /etc/passwd"):
            volume.read_file("link")
        sh(two, "mv big.bin /tmp/; rm -r .git .env node_modules zeish.toml link")
        assert two.files.read("/tmp/big.bin", "bytes") == BIG
        saved = one.create_snapshot()
        one.run_code("open('/mnt/data/mine', 'w').write('cell')")
        sh(two, "echo 2 > f")
        one.restore(saved)
        Sandbox.delete_snapshot(saved.snapshot_id)
        assert sh(one, "cat f mine") == "2\ncell"
        assert files(volume) == {"f": "2\n", "mine": "cell"}
        one.commands.run("while :; do echo $((++n)) >> /mnt/data/log; done", background=True, timeout=0)
        seen = until(lambda: one.files.exists("/mnt/data/log") and one.files.read("/mnt/data/log"))
    lines = volume.read_file("log").split()
    assert len(lines) >= len(seen.split()) and lines == [str(n + 1) for n in range(len(lines))]


@pytest.mark.full
def test_copies_and_pauses_follow_the_volume(volume):
    for number in range(600):
        volume.write_file(f"many/{number}", str(number))
    volume.write_file("big.bin", BIG)
    with (
        new_volume() as other,
        Sandbox.create(timeout=0, volume_mounts={"/mnt/data": volume, "/home/user": other}) as box,
    ):
        box.run_code("open('here', 'w').write('cwd')")
        assert files(other) == {"here": "cwd"}
        sh(box, "echo old > f; echo gone > g")
        saved = box.create_snapshot()
        sh(box, "echo new > f; rm g")
        with box.fork()[0] as clone:
            sh(clone, "echo clone > c; mv many lots")
            assert clone.get_info().volume_mounts[0].name == volume.name
        done = box.map("open(f'/mnt/data/{item}', 'w').write(open('/mnt/data/lots/2').read())", "xy")
        assert [one.error for one in done] == [None, None]
        for keep_memory in (True, False):
            box.pause(keep_memory)
            volume.write_file("f", f"{keep_memory}\n")
            assert sh(box.resume(), "cat f c x y; ls lots | wc -l") == f"{keep_memory}\nclone\n22600\n"
        assert box.files.read("/mnt/data/big.bin", "bytes") == BIG
        with mounting(volume, saved.snapshot_id) as later:
            assert (
                sh(later, "cat f; ls . /home/user") == "False\n.:\nbig.bin\nc\nf\nlots\nx\ny\n\n/home/user:\n"
            )
        with Sandbox.create(saved.snapshot_id, timeout=0) as without:
            assert sh(without, "ls -A; echo mine > f") == ""
        Sandbox.delete_snapshot(saved.snapshot_id)
        assert volume.read_file("f") == "False\n" and files(other) == {"here": "cwd"}
        Volume.destroy(other.volume_id)
        assert "has been destroyed" in box.commands.run("echo more > here").stderr
    assert "aren't in its volume" in Sandbox.get_logs(box.sandbox_id)[-1].text


@pytest.mark.full
def test_no_volume_hides_the_folder_of_a_running_process(volume):
    with Sandbox.create() as box:
        box.commands.run("mkdir /srv/data; cd /srv/data; exec sleep 7777", background=True, timeout=0)
        box.commands.run("until pgrep -x sleep; do :; done")
        saved = box.create_snapshot().snapshot_id
    with pytest.raises(InvalidArgumentException, match="`sleep` is running there"):
        Sandbox.create(saved, volume_mounts={"/srv/data": volume})
    assert Sandbox.delete_snapshot(saved)


@pytest.mark.full
def test_a_timeout_takes_a_background_writers_last_files_out(volume):
    box = mounting(volume)
    box.run_code("kept = open('/mnt/data/buffered', 'w'); kept.write('at exit')")
    script = (
        "import sqlite3; db = sqlite3.connect('db'); db.execute('create table t (x)'); db.execute('begin')"
    )
    script += "; db.execute('insert into t values (zeroblob(9000000))'); open('ready', 'w'); input()"
    box.commands.run(f'python -c "{script}"', cwd="/mnt/data", background=True, stdin=True, timeout=0)
    until(lambda: volume.exists("ready"))
    box.set_timeout(0.1)
    until(lambda: volume.read_file("buffered") == "at exit")
    until(lambda: volume.exists("db") and volume.get_info("db").size == 8192)


@pytest.mark.full
def test_a_server_that_is_killed_or_stopped_loses_no_finished_write(template):
    flags = "--name", f"volumes-{os.urandom(4).hex()}", "--pause-on-stop"
    with Server(*flags) as server:
        volume = Volume.create("data", **server.access)
        box = mounting(volume, **server.access)
        sh(box, "echo 1 > f")
    with Server(*flags) as server:
        sh(Sandbox.connect(box.sandbox_id, **server.access), "echo 2 >> f")
        server.kill()
    with Server(*flags) as server, pytest.warns(match="went back"):
        with Sandbox.connect(box.sandbox_id, **server.access) as box:
            assert sh(box, "cat *") == "1\n2\n"
        assert Volume.destroy(volume.volume_id, **server.access)


@pytest.mark.full
def test_a_volume_lies_beside_a_workspace_and_another_program_shares_it(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("host")
    with new_volume() as volume:
        with pytest.raises(InvalidArgumentException, match="overlap"):
            Sandbox.create(workspace="add", volume_mounts={tmp_path / "data": volume})
        with pytest.raises(InvalidArgumentException, match="No volume can be mounted at /etc/passwd"):
            Sandbox.create(volume_mounts={"/etc/passwd": volume})
        with mounting(volume, workspace="add") as box:
            box.run_code("import shutil; shutil.copy('in.csv', '/mnt/data/')")
            code = f"from zeish_kernel import Volume; v = Volume.connect({volume.name!r})"
            code += "; v.write_file('out.csv', v.read_file('in.csv') + '!')"
            subprocess.run([sys.executable, "-c", code], check=True)
            box.commands.run("cp /mnt/data/out.csv .")
    assert (tmp_path / "out.csv").read_text() == "host!"


@pytest.mark.full
def test_the_volumes_of_a_sandbox_share_one_bound_on_files(template, monkeypatch):
    monkeypatch.setattr("zeish_kernel.workspace.volumes.volume.MOST_ENTRIES", 3)
    with new_volume() as one, new_volume() as other:
        mounts = {"/mnt/data": one, "/mnt/other": other}
        with Sandbox.create(timeout=0, volume_mounts=mounts) as box:
            sh(box, "touch a b ../other/c")
            assert "Not copied out" in box.commands.run("touch /mnt/other/d").stderr
            with pytest.raises(NotEnoughSpaceException):
                other.write_file("e", "")
            sh(box, "rm a")
            assert (set(files(one)), set(files(other))) == ({"b"}, {"c", "d"})
            box.pause()
            other.write_file("e", "")
            with pytest.raises(InvalidArgumentException, match="these have 4"):
                box.connect()
            one.remove("b")
            assert box.connect() and sh(box, "ls . ../other").split() == [".:", "../other:", "c", "d", "e"]
