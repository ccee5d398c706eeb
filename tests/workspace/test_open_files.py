"""Files that stay open across cells, and files that are written while no cell runs."""

import contextlib
import hashlib
import sqlite3
import uuid

import pytest
from notebook_kernel import NotebookKernel
from provisioner.client_messages import send, until_idle
from server.running import until
from workspace.plain_guest import files_under

from zeish_kernel import Sandbox
from zeish_kernel.workspace.rounds import Rounds

pytestmark = pytest.mark.full

SETUP = "import ctypes, mmap, os, sqlite3, threading, time, numpy as np; from pathlib import Path as P"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def out(root):
    return root / "zeish-out/console"


@pytest.fixture(scope="module")
def shared(template, root):
    settings = {"workspace": "copy", "autosnapshot": "off", "snapshot_scope": f"test-{uuid.uuid4().hex}"}
    kernel = NotebookKernel(root, None, {}, settings, {})
    try:
        kernel.start().run(SETUP)
        yield kernel
    finally:
        kernel.stop()
        kernel.remove_snapshots()


def text(path):
    return path.read_text() if path.exists() else None


def rows(path):
    """Of the file alone, whatever journal lies beside it."""
    with contextlib.closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return db.execute("SELECT count(*) FROM t").fetchone()[0]


def test_writes_through_a_memory_map_come_out(shared, root, out):
    (root / "a.bin").write_bytes(bytes(8192))
    shared.run("m = np.memmap('a.bin', mode='r+')")
    assert not (out / "a.bin").exists()
    shared.run("m[:] = 7; m.flush()")
    assert (out / "a.bin").read_bytes() == b"\7" * 8192
    for value in (8, 9):
        assert not shared.run(f"m[0] = {value}").stderr
        assert (out / "a.bin").read_bytes()[0] == value
    copied = (out / "a.bin").stat().st_ino, (out / "a.bin").stat().st_mtime_ns
    shared.run("m.sum()")
    assert ((out / "a.bin").stat().st_ino, (out / "a.bin").stat().st_mtime_ns) == copied
    shared.run("threading.Timer(0.5, m.fill, [3]).start()")
    until(lambda: (out / "a.bin").read_bytes() == b"\3" * 8192)
    shared.run("m[0] = 1; del m")
    assert (out / "a.bin").read_bytes()[0] == 1


def test_a_map_needs_no_descriptor_and_a_descriptor_may_be_mapped_later(shared, root, out):
    (root / "c.bin").write_bytes(bytes(4096))
    (root / "later.bin").write_bytes(bytes(2 << 20))  # so large that it arrives as a placeholder
    shared.run(
        "libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p\n"
        "with open('c.bin', 'r+b') as f: address = libc.mmap(None, 4096, 3, 1, f.fileno(), 0)\n"
        "later = open('later.bin', 'r+b')"
    )
    shared.run("pass")
    shared.run("view = mmap.mmap(later.fileno(), 0); os.rename('c.bin', 'moved.bin')")
    for value in (1, 2):
        shared.run(f"ctypes.memset(address, {value}, 1); view[0] = {value}")
        assert [(out / name).read_bytes()[0] for name in ("moved.bin", "later.bin")] == [value, value]
    shared.run("libc.munmap(ctypes.c_void_p(address), 4096); view.close(); later.close()")


FILL = "db.executemany('INSERT INTO t VALUES (?)', [(os.urandom(2000),) for _ in range(100)])"


@pytest.mark.parametrize("mode", ["wal", "delete", "persist", "memory"])
def test_an_open_sqlite_database_comes_out_as_one_whole_file(shared, out, mode):
    name = f"{mode}.db"
    shared.run(
        f"db = sqlite3.connect('{name}'); db.execute('PRAGMA journal_mode={mode}')\n"
        f"db.execute('PRAGMA cache_size=5'); db.execute('CREATE TABLE t (x)'); {FILL}; db.commit()"
    )
    assert rows(out / name) == 100
    shared.run(f"{FILL}; db.commit()")
    assert rows(out / name) == 200
    run = shared.run(FILL)  # too much for the cache, so it reaches the files uncommitted
    assert rows(out / name) == 200
    assert ("still being written" in run.stderr) == (mode != "wal")
    shared.run("db.commit()")
    assert rows(out / name) == 300
    shared.run(f"os.system('cp {name}* /tmp')\n%download /tmp/{name}")
    assert rows(out / "_downloads" / name) == 300
    shared.run("db.close()")
    assert [path.name for path in out.glob(f"{name}*")] == [name]


def test_a_database_whose_writer_was_killed_comes_out_as_it_was_committed(shared, out):
    script = (
        "import os, sqlite3; db = sqlite3.connect('killed.db'); db.execute('PRAGMA cache_size=5')\n"
        f"db.execute('CREATE TABLE t (x)'); {FILL}; db.commit(); {FILL}; os._exit(0)"
    )
    shared.run(f"import subprocess; subprocess.run(['python', '-Sc', {script!r}], check=True)")
    assert shared.value("os.path.exists('killed.db-journal')")
    assert rows(out / "killed.db") == 100


def test_an_open_database_follows_the_host_but_not_within_a_transaction(shared, root):
    with contextlib.closing(sqlite3.connect(root / "both.db")) as db:
        db.executescript("CREATE TABLE t (x)")
        shared.run(
            "db = sqlite3.connect('both.db'); db.execute('BEGIN'); db.execute('SELECT * FROM t').fetchall()"
        )
        db.executescript("INSERT INTO t VALUES (1)")
    count = "db.execute('SELECT count(*) FROM t').fetchone()[0]"
    assert shared.value(count) == 0
    shared.run("db.commit()")
    assert shared.value(count) == 1
    shared.run("db.close()")


def test_a_file_that_is_rewritten_never_comes_out_mixed(shared, out):
    shared.run(
        "stop = threading.Event(); f = open('busy.bin', 'w+b'); f.truncate(2 << 20); busy = mmap.mmap(f.fileno(), 0)\n"
        "def churn():\n"
        "    while not stop.wait(0.005): busy[0] = busy[-1] = (busy[0] + 1) % 256\n"
        "thread = threading.Thread(target=churn); thread.start()"
    )
    for _ in range(3):
        shared.run("pass")
        content = (out / "busy.bin").read_bytes() if (out / "busy.bin").exists() else b"\0"
        assert (content[0] - content[-1]) % 256 <= 1
    shared.run("stop.set(); thread.join(); busy[0] = busy[-1] = 5; busy.close(); f.close()")
    assert (out / "busy.bin").read_bytes()[:: (2 << 20) - 1] == b"\5\5"


def test_what_is_written_between_cells_comes_out_without_another(shared, out):
    run = shared.run(
        "import ipywidgets; button = ipywidgets.Button()\n"
        "button.on_click(lambda _: (P('click.txt').write_text('clicked'), os.mkfifo('pipe')))\n"
        "threading.Timer(0.5, P('thread.txt').write_text, ['late']).start()\n"
        "os.system('(sleep 2; mkdir -p new/deep; echo -n job > new/deep/job.txt) &')"
    )
    until(lambda: (text(out / "thread.txt"), text(out / "new/deep/job.txt")) == ("late", "job"))
    click = {
        "comm_id": run.of("comm_open")[-1]["comm_id"],
        "data": {"method": "custom", "content": {"event": "click"}},
    }
    until_idle(shared, send(shared, "comm_msg", click))
    until(lambda: text(out / "click.txt") == "clicked")
    assert "pipe" in shared.run("pass").stderr


def test_only_the_present_machines_files_come_out_and_all_by_shutdown(launch):
    kernel = launch(workspace="copy")
    out = kernel.cwd / "zeish-out/console"
    kernel.run(
        f"{SETUP}\nimport atexit, comm; who = 'early'\n"
        "atexit.register(lambda: P('exit.txt').write_text(who))\n"
        "comm.get_comm_manager().register_target('write', lambda _, m: P(m['content']['data']['to']).write_text(who))\n"
        "%snapshot early"
    )

    def write(name):
        content = {"comm_id": uuid.uuid4().hex, "target_name": "write", "data": {"to": name}}
        until_idle(kernel, send(kernel, "comm_open", content))

    kernel.run("%%fork 1\nP('clone.txt').touch(); time.sleep(2)")
    kernel.run(
        "who = 'replaced'; log = open('log.txt', 'w', buffering=1)\n"
        "def keep_writing():\n"
        "    while True: print('line', file=log); time.sleep(0.05)\n"
        "threading.Thread(target=keep_writing, daemon=True).start(); time.sleep(0.2)"
    )
    until(lambda: text(out / "log.txt"))  # caught in the middle of a write, it follows the reply
    logged = len(text(out / "log.txt"))
    until(lambda: len(text(out / "log.txt")) > logged)
    write("last.txt")
    kernel.run("%restore early")
    assert text(out / "last.txt") == "replaced"
    logged = text(out / "log.txt")
    write("restored.txt")
    until(lambda: text(out / "restored.txt") == "early")
    kernel.machine()
    assert text(out / "log.txt") == logged

    kernel.run(
        "db = sqlite3.connect('a.db'); db.executescript('PRAGMA journal_mode=wal; CREATE TABLE t (x)')"
    )
    kernel.run(
        "import json; json.unclosed = open('unclosed.txt', 'w'); json.unclosed.write('flushed')\n"
        "class Last:\n    def __del__(self, path=P('del.txt')): path.write_text('finalized')\n"
        "last = Last(); last.cycle = last"
    )
    write("final.txt")
    kernel.stop()
    assert (text(out / "unclosed.txt"), text(out / "del.txt")) == ("flushed", "finalized")
    assert (text(out / "final.txt"), text(out / "exit.txt"), rows(out / "a.db")) == ("early", "early", 0)
    assert not (out / "clone.txt").exists()


@pytest.mark.filterwarnings("ignore::zeish_kernel.api.exceptions.EmulationWarning")
def test_open_files_cost_a_cell_no_call_and_a_transfer_outlasts_a_snapshot(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out, calls, changes = tmp_path / "zeish-out/console", [], Rounds.run
    monkeypatch.setattr(
        Rounds, "run", lambda *given, **options: calls.append(1) or changes(*given, **options)
    )
    with Sandbox.create(timeout=0, workspace="copy") as box:
        assert not box.run_code(
            f"{SETUP}\nm = np.memmap('m.bin', mode='w+', shape=9); log = open('log', 'w')\n"
            "db = sqlite3.connect('a.db'); db.executescript('PRAGMA journal_mode=wal; CREATE TABLE t (x)')"
        ).error

        def cells_ask_for_nothing():
            calls.clear()
            return [box.run_code("m[0]").error for _ in range(5)] == [None] * 5 and not calls

        until(cells_ask_for_nothing)

        box.commands.run("head -c 24M /dev/urandom > /tmp/big")
        digest = box.commands.run("md5sum /tmp/big").stdout[:32]
        calls.clear()
        box.commands.run("mv /tmp/big .; sleep 60", background=True)
        until(lambda: calls)
        saved = box.create_snapshot()
        Sandbox.delete_snapshot(saved.snapshot_id)
        box.run_code("pass")
        assert hashlib.md5((out / "big").read_bytes()).hexdigest() == digest
        assert files_under(out) == {"a.db", "big", "log", "m.bin"}


def test_a_boot_keeps_a_database_that_changed_only_in_its_log(launch):
    kernel = launch()
    kernel.run(
        f"{SETUP}\ndb = sqlite3.connect('a.db'); db.executescript('PRAGMA journal_mode=wal; CREATE TABLE t (x)')"
    )
    request = kernel.send(f"{FILL}; db.commit(); os.sync(); print('committed'); time.sleep(600)")
    kernel.until_printed(request, "committed")
    kernel.restart(now=True)
    kernel.run("pass")
    assert rows(kernel.cwd / "a.db") == 100
