"""The default mode on real machines: a project's files behave as on a local kernel."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time

import nbformat
import pyarrow.dataset
import pytest
from server.running import ZEISH, until
from workspace.plain_guest import files_under, tree_of

from zeish_kernel import Sandbox
from zeish_kernel.store import names, scopes
from zeish_kernel.store.store import Store

PRELUDE = "import os, shutil, sqlite3, time; from pathlib import Path as P"
DATASET = (
    "import pandas as pd; pd.DataFrame({'g': [1, 1, 2], 'x': [1, 2, 3]})"
    ".to_parquet('ds', partition_cols=['g'], existing_data_behavior='delete_matching')"
)


@pytest.fixture
def start(launch, root):
    def start(name="study", **settings):
        (root / f"{name}.ipynb").open("a").close()
        kernel = launch(cwd=root, notebook=f"{name}.ipynb", **settings)
        kernel.first = kernel.run(PRELUDE)
        return kernel

    return start


def zeish(*words, cwd):
    return subprocess.run([*ZEISH, *words], cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def rows(folder):
    return pyarrow.dataset.dataset(folder).count_rows()


def text(path):
    return path.read_text() if path.is_file() else None


def test_deletions_renames_and_kinds_reach_the_host_and_the_next_kernel(start, root):
    """Cases 29 to 32, and 37."""
    (root / "in.zarr").mkdir()
    for name in (".zarray", "0.0"):
        (root / "in.zarr" / name).write_text(name)
    kernel = start()
    assert not kernel.first.stderr
    kernel.run("%snapshot s")
    for _ in range(2):
        assert not kernel.run(DATASET).stderr
        assert rows(root / "ds") == 3
    kernel.run("%restore s")
    assert not (root / "ds").exists()
    kernel.run(DATASET)
    assert rows(root / "ds") == 3

    kernel.run(
        "P('draft.csv').write_text('d'); P('job.lock').touch(); os.mkdir('u.csv'); P('u.csv/0').touch()"
    )
    run = kernel.run(
        "os.rename('draft.csv', 'final.csv'); os.remove('job.lock'); shutil.rmtree('u.csv')\n"
        "P('u.csv').write_text('u'); shutil.copytree('in.zarr', 'two')\n"
        "os.makedirs('three/c/0'); P('three/c/0/0').touch(); P('three/zarr.json').touch()"
    )
    assert not run.stderr
    stores = {f"{store}/{name}" for store in ("in.zarr", "two") for name in (".zarray", "0.0")}
    others = {"three/c/0/0", "three/zarr.json", "final.csv", "u.csv", "study.ipynb"}
    assert {path for path in files_under(root) if not path.startswith("ds/")} == stores | others

    kernel.run(
        "os.mkdir('empty'); os.symlink('u.csv', 'latest'); os.chmod('u.csv', 0o750); os.utime('u.csv', (5, 5))"
    )
    listing = "{str(p): (p.lstat().st_mode, p.is_file() and p.stat().st_mtime_ns) for p in P().rglob('*')}"
    seen = kernel.value(listing)
    kernel.stop()
    assert start().value(listing) == seen
    assert (root / "u.csv").stat().st_mode & 0o777 == 0o640 and (root / "u.csv").stat().st_mtime == 5


@pytest.mark.full
def test_a_batch_run_replaces_the_last_ones_dataset(template, root):
    cells = [DATASET, "print(len(pd.read_parquet('ds')), 'rows')"]
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), root / "job.ipynb"
    )
    for _ in range(2):
        command = [
            sys.executable,
            "-m",
            "papermill",
            "-k",
            "zeish",
            "-l",
            "python",
            "job.ipynb",
            "done.ipynb",
        ]
        subprocess.run(command, cwd=root, check=True)
        assert "3 rows" in text(root / "done.ipynb") and rows(root / "ds") == 3
    assert not json.loads(zeish("changes", "--json", cwd=root).stdout)


def test_files_cross_while_a_cell_runs_and_open_ones_stay_the_same(start, root):
    """Cases 33 to 36."""
    kernel = start()
    kernel.run(
        "log = open('run.log', 'a', buffering=1); log.write('1\\n')\n"
        "db = sqlite3.connect('a.db'); db.executescript('create table t (n)')\n"
        "wal = sqlite3.connect('w.db'); wal.executescript('pragma journal_mode = wal; create table t (n)')"
    )
    with (root / "run.log").open() as reader, contextlib.closing(sqlite3.connect(root / "w.db")) as mine:
        assert (reader.read(), mine.execute("select * from t").fetchall()) == ("1\n", [])
        kernel.run("log.write('2\\n'); wal.executescript('insert into t values (0)')")
        assert (reader.read(), mine.execute("select * from t").fetchall()) == ("2\n", [(0,)])
        mine.executescript("insert into t values (1)")
        assert kernel.value("wal.execute('select * from t').fetchall()") == [(0,), (1,)]
    with contextlib.closing(sqlite3.connect(root / "a.db")) as mine:
        mine.executescript("insert into t values (1)")
    kernel.run("db.executescript('insert into t values (2)')")
    assert kernel.value("db.execute('select * from t').fetchall()") == [(1,), (2,)]
    for line in "35":
        with (root / "run.log").open("a") as log:
            log.write(f"{line}\n")
        kernel.run(f"log.write('{int(line) + 1}\\n')")
    assert kernel.value("P('run.log').read_text().split()") == list("123456")

    with contextlib.closing(sqlite3.connect(root / "a.db")) as mine:
        mine.executescript("insert into t values (3)")
    run = kernel.run("db.executescript('insert into t values (4)')")
    assert "Changed both here and on the host: a.db" in run.stderr and "a.guest-1.db" in run.stderr
    found = (
        "[sqlite3.connect(name).execute('select * from t').fetchall() for name in ('a.db', 'a.guest-1.db')]"
    )
    assert kernel.value(found) == [[(1,), (3,), (4,)], [(1,), (2,)]]

    request = kernel.send(
        "P('step.npy').write_text('saved')\nwhile not os.path.exists('go.txt'): time.sleep(0.1)\n"
        "print('going', flush=True); time.sleep(600)"
    )
    until(lambda: text(root / "step.npy") == "saved")
    (root / "go.txt").touch()
    kernel.until_printed(request, "going")
    kernel.manager.interrupt_kernel()


def test_code_is_held_until_the_user_applies_it_and_undo_spares_their_edits(start, root):
    (root / "src").mkdir()
    (root / "src/model.py").write_text("N = 1\n")
    (root / "own.csv").write_text("mine")
    (root / "credentials.json").write_text("secret")
    kernel, other = start(autosnapshot="every"), start("other")
    run = kernel.run("%%writefile src/model.py\nN = 2")
    assert "zeish-out/study/: src/model.py (it changes a file of yours)" in run.stderr
    assert other.value("P('src/model.py').read_text()") == "N = 2\n"
    assert "+N = 2" in kernel.run("%changes --diff").shown
    assert "only list" in kernel.attempt("%changes apply").error
    assert "no list has shown src/model.py" in zeish("changes", "apply", cwd=root).stderr
    assert "-N = 1" in zeish("changes", "--diff", cwd=root).stdout
    kernel.run("%%writefile src/model.py\nN = 3")
    assert "no list has shown src/model.py" in zeish("changes", "apply", cwd=root).stderr
    (listed,) = json.loads(zeish("changes", "--json", cwd=root).stdout)
    assert (listed["path"], listed["verb"], text(root / "src/model.py")) == (
        "src/model.py",
        "change",
        "N = 1\n",
    )
    assert zeish("changes", "apply", "model.py", cwd=root / "src").returncode == 0
    assert (text(root / "src/model.py"), kernel.run("%changes").shown) == ("N = 3\n", "No change is held.")

    kernel.run("for name in ('a.csv', 'edited.csv', 'gone.csv'): P(name).write_text('1')")
    kernel.run(
        "for name in ('a.csv', 'edited.csv', 'new.csv'): P(name).write_text('2')\n!rm gone.csv own.csv"
    )
    (root / "edited.csv").write_text("edit")
    files = "a.csv", "edited.csv", "gone.csv", "new.csv", "own.csv"
    inside = f"[P(name).read_text() if P(name).exists() else None for name in {files}]"
    for _ in range(2):
        assert "zeish-out/study/_earlier/ for 7 days" in kernel.run("%undo").stderr
        assert (
            [text(root / name) for name in files] == kernel.value(inside) == ["1", "edit", "1", None, "mine"]
        )
        kernel.run("%redo")
        assert kernel.value(inside) == other.value(inside) == ["2", "edit", None, "2", None]
    assert zeish("changes", "discard", cwd=root).returncode == 0
    assert kernel.value("P('own.csv').read_text()") == "mine"

    assert "`workspace_admit`" in kernel.attempt("open('credentials.json')").stderr
    assert "`git = true`" in kernel.run("!git status").stderr
    assert kernel.run("P('~/a.csv').expanduser().touch()").stderr.count("~/a.csv is outside the project") == 1
    assert not kernel.run("P('~/b.csv').expanduser().touch(); P('/tmp/c.csv').touch()").stderr


def test_no_program_can_tell_that_a_folder_has_not_arrived(start, root):
    """Case 38."""
    for folder in ("removed", "renamed", "moved", "above/inner", "seen"):
        (root / folder).mkdir(parents=True)
        for number in range(420):
            (root / folder / f"{number}.txt").write_text(str(number))
    before, kernel = tree_of(root), start(workspace="direct", autosnapshot="every")
    kernel.run(
        "assert open('/proc/mounts').read().count('zeish /') == 5\n"
        "assert not os.path.ismount('seen') and os.stat('seen').st_dev == os.stat('.').st_dev\n"
        "shutil.rmtree('removed'); os.rename('renamed', 'new'); os.rename('above', 'below')\n"
        "!mv moved far\n"
        "assert P('new/7.txt').read_text() == P('far/7.txt').read_text() == '7'"
    )
    assert sorted(path.name for path in root.iterdir() if path.is_dir()) == [
        ".git",
        "below",
        "far",
        "new",
        "seen",
        "zeish-out",
    ]
    assert len(files_under(root / "below")) == 420
    for cell in ("%undo", "x = 1", "x = 2", "%undo"):  # the second finds the folders back, and behind gates
        kernel.run(cell)
    assert tree_of(root) == {**before, "study.ipynb": b""}
    assert "420 files" in kernel.run("%download renamed").shown
    assert kernel.value("len(os.listdir('removed')), P('above/inner/7.txt').read_text()") == (420, "7")


@pytest.mark.full
def test_a_kernel_follows_its_folder_while_one_in_it_has_not_arrived(launch, root):
    (root / "a/many").mkdir(parents=True)
    for name in ("nb.ipynb", *(f"many/{number}.txt" for number in range(900))):
        (root / "a" / name).write_text(name * (name != "nb.ipynb"))
    kernel = launch(cwd=root / "a", notebook="nb.ipynb", workspace="direct")
    request = kernel.send(
        f"{PRELUDE}; import time; print('zeish /' in open('/proc/mounts').read(), flush=True)\n"
        "while os.getcwd().endswith('a'): time.sleep(0.1)"
    )
    kernel.until_printed(request, "True")
    (root / "a").rename(root / "b")
    assert kernel.wait(request).status == "ok"
    seen = kernel.value("os.getcwd(), len(os.listdir('many')), open('many/7.txt').read()")
    assert seen == (str(root / "b"), 900, "many/7.txt") and not (root / "a").exists()


def test_a_kernel_follows_its_folder_and_an_undo_says_what_neither_side_has(launch, root):
    (root / "a").mkdir()
    for name in ("a/nb.ipynb", "a/lazy.csv"):
        (root / name).write_bytes(b"good" * (5 << 20) * (name != "a/nb.ipynb"))
    kernel = launch(cwd=root / "a", notebook="nb.ipynb", workspace="direct")
    kernel.run(f"{PRELUDE}; log = open('run.log', 'a', buffering=1)")
    (root / "a").rename(root / "b")
    assert kernel.value("os.getcwd(), open('lazy.csv').read(4), log.write('1\\n')") == (
        str(root / "b"),
        "good",
        2,
    )
    assert text(root / "b/run.log") == "1\n" and not (root / "a").exists()

    (root / "b/new.csv").write_bytes(b"good" * (5 << 20))
    kernel.run("%snapshot s\nos.remove('new.csv')")
    shutil.rmtree(root / "b/zeish-out")
    assert "Not taken back: new.csv (its earlier version" in kernel.run("%restore s").stderr
    assert not kernel.value("P('new.csv').exists()")


def test_direct_lands_everything_but_git_and_git_reads_the_history(start, root):
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *words], cwd=root, check=True
        )

    for name in ("run.sh", "old.py", ".env", "study.ipynb"):
        (root / name).write_text("")
    (root / "run.sh").chmod(0o755)
    (root / ".gitignore").write_text("*.log\n")
    for words in (
        "init -q",
        "add .",
        "commit -qm first",
        "gc -q",
        "remote add origin https://me:s3cret@example.org/r",
    ):
        git(*words.split())
    kernel = start(workspace="direct")
    run = kernel.run(
        "P('run.sh').write_text('new\\n'); P('new.py').touch(); os.chmod('new.py', 0o755); os.remove('old.py')\n"
        "P('a.log').touch(); P('zeish.toml').touch(); P('.env').write_text('guest')"
    )
    assert "zeish.toml" in run.stderr and ".env" in run.stderr
    assert files_under(root) - {path for path in files_under(root) if path.startswith(".git/")} == {
        *("run.sh", "new.py", "a.log", ".env", ".gitignore", "study.ipynb", "zeish-out/study/.env")
    }
    assert [(root / name).stat().st_mode & 0o111 for name in ("run.sh", "new.py")] == [0o111, 0]
    assert text(root / ".env") == ""
    said = kernel.run(
        "!git status --porcelain; git log --format=%s; git diff --no-color run.sh; git rev-parse --show-toplevel"
    ).stdout
    assert said.splitlines()[:5] == [" D old.py", " M run.sh", "?? new.py", "?? zeish.toml", "first"]
    assert "+new" in said and str(root) in said
    said = kernel.run("!git commit -am x; git remote -v; grep -r s3cret .git; ls .git/hooks").stdout
    assert "Read-only" in said and "s3cret" not in said and "No such file" in said


@pytest.mark.full
@pytest.mark.parametrize("ending", ["shutdown", "kill"])
def test_the_last_files_come_out_however_the_kernel_ends(start, root, home, ending):
    kernel = start()
    kernel.run("%snapshot unsent-files-mine")
    request = kernel.send(
        "os.mkdir('/tmp/many')\nfor n in range(3000): P(f'/tmp/many/{n}.txt').write_text(str(n))\n"
        "os.sync(); os.rename('/tmp/many', 'many'); os.sync(); print('written', flush=True); time.sleep(600)"
    )
    kernel.until_printed(request, "written")
    if ending == "kill":
        os.kill(kernel.pid, signal.SIGKILL)
        until(lambda: not kernel.manager.is_alive() and not kernel.machines())
        assert not (root / "many").exists()
        assert start().value("len(os.listdir('many'))") == 3000
    else:
        kernel.stop()
    assert {path.name: path.read_text() for path in (root / "many").iterdir()} == {
        f"{n}.txt": str(n) for n in range(3000)
    }
    with Store(home) as store:
        assert names.listed(store, scopes.of_path(store, root / "study.ipynb")) == ["unsent-files-mine"]


@pytest.mark.filterwarnings("ignore::zeish_kernel.api.exceptions.EmulationWarning")
def test_commands_and_file_calls_have_the_same_tree_also_after_a_pause(template, root, monkeypatch):
    monkeypatch.chdir(root)
    (root / ".env").write_text("secret")
    with Sandbox.create(timeout=0, workspace="add") as box:
        for content in ("one", "two"):
            (root / "a.py").write_text(content)
            assert box.commands.run("cat a.py; cp a.py a.txt").stdout == text(root / "a.txt") == content
        (root / "a.py").write_text("three")
        assert box.files.read("a.py") == "three"
        assert "zeish-out/console/: a.py" in box.files.write("a.py", "four").note
        assert box.files.write("b.csv", "b").note is None and text(root / "b.csv") == "b"
        assert "`workspace_admit`" in box.commands.run("cat .env; true").stderr
        with pytest.raises(Exception, match="workspace_admit"):
            box.files.read(".env")
        box.run_code("import atexit, os; atexit.register(os.remove, 'b.csv')")
        box.pause()
        assert text(root / "b.csv") == "b"
        with Sandbox.connect(box.sandbox_id) as woken, woken.fork()[0] as clone:
            clone.commands.run("touch clone.csv")
            woken.files.rename("b.csv", "c.csv")
            time.sleep(1)
            assert sorted(path.name for path in root.glob("*.csv")) == ["c.csv"]


@pytest.mark.full
def test_a_shutdown_waits_for_as_long_as_files_move(start, root, monkeypatch):
    kernel = start()
    kernel.run(
        "import atexit; os.mkdir('/tmp/m'); atexit.register(os.rename, '/tmp/m', 'm')\n"
        "for n in range(8): P(f'/tmp/m/{n}.npy').write_bytes(b'x' * (200 << 20))"
    )
    monkeypatch.setattr("zeish_provisioner.provisioner._SHUTDOWN_SECONDS", 12)
    kernel.stop()
    assert [path.stat().st_size for path in (root / "m").iterdir()] == [200 << 20] * 8
    shutil.rmtree(root / "m")


@pytest.mark.full
def test_a_reset_waits_for_as_long_as_files_move(start, root):
    run = start(env={"ZEISH_PATIENCE": "1"}).run(
        "os.mkdir('/tmp/m')\nfor n in range(8): P(f'/tmp/m/{n}.npy').write_bytes(b'x' * (200 << 20))\n"
        "os.rename('/tmp/m', 'm')\n%vm reset"
    )
    assert [path.stat().st_size for path in (root / "m").iterdir()] == [200 << 20] * 8
    assert "didn't come out" not in run.stderr
    shutil.rmtree(root / "m")


def test_a_temporary_file_that_was_held_for_a_moment_gets_no_note(start, root):
    request = (kernel := start()).send(
        "P('tmpab').touch(); input(); os.rename('tmpab', 'a.json')", allow_stdin=True
    )
    until((root / "zeish-out/study/tmpab").exists)
    kernel.client.get_stdin_msg()
    kernel.client.input("")
    assert not kernel.wait(request).stderr and files_under(root) == {"a.json", "study.ipynb"}


@pytest.mark.full
def test_a_file_that_is_cut_short_while_it_arrives_has_no_zeros(start, root):
    kernel = start(workspace="sync")
    for _ in range(8):
        (root / "big.dat").unlink(missing_ok=True)
        assert not kernel.value("P('big.dat').exists()")
        (root.parent / "big.dat").write_bytes(b"x" * (1 << 20) * 150)
        (root.parent / "big.dat").rename(root / "big.dat")
        kernel.run(
            "import threading; threading.Thread(target=open, args=['big.dat']).start()\n"
            "while not os.stat('big.dat').st_blocks > 4096: time.sleep(0.01)\n"
            "os.truncate('big.dat', 3); assert P('big.dat').read_bytes() == b'xxx'"
        )
        assert (root / "big.dat").read_bytes() == b"xxx"
