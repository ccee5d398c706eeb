"""The workspace on real machines."""

import hashlib
import os
import time

import pytest
from workspace.plain_guest import files_under

from zeish_kernel.base.deadlines import patience

ODD = "données 数据/naïve файл.csv"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def contents(folder):
    return {path: (folder / path).read_text() for path in files_under(folder)}


@pytest.fixture
def root(tmp_path):
    write(tmp_path, {"secret.txt": "outside", "project/pyproject.toml": "", "project/nb/helper.py": "N = 1"})
    return tmp_path / "project"


@pytest.fixture
def start(launch, root):
    def start(**settings):
        kernel = launch(cwd=root / "nb", notebook="My study.ipynb", **{"workspace": "copy", **settings})
        kernel.first = kernel.run("import os, hashlib; from pathlib import Path as P")
        return kernel

    return start


@pytest.fixture
def out(root):
    return root / "nb/zeish-out/My study"


def read(kernel, path):
    return kernel.value(f"P({path!r}).read_text() if P({path!r}).exists() else None")


def test_files_go_in_and_results_come_out_and_back(start, root, out):
    hidden = [".env", ".git/config", "env/pyvenv.cfg", "env/lib.py", "private/key", "data/big.log"]
    write(root, {"data/x.csv": "1,2", ODD: "é", "gone.txt": "", **dict.fromkeys(hidden, "no")})
    write(root, {".zeishignore": b"\xef\xbb\xbfprivate/\r\n*.log\r\n"})
    (root / "empty").mkdir()
    (root / "leak").symlink_to(root.parent / "secret.txt")
    (root / "nb/data").symlink_to(root / "data")
    kernel = start()
    assert kernel.value("os.getcwd()") == str(root / "nb")
    assert kernel.value("sorted(os.listdir('..'))") == sorted(
        ["data", ODD.split("/")[0], "empty", "gone.txt", "nb", "pyproject.toml"]
    )
    assert kernel.value("os.listdir('data')") == ["x.csv"]
    assert read(kernel, f"../{ODD}") == "é"

    # Case 19, with an edit of the same size in the same second.
    kernel.run("import helper, importlib")
    before = (root / "nb/helper.py").stat()
    write(root, {"nb/helper.py": "N = 2", "new/deep/y.txt": "y"})
    os.utime(root / "nb/helper.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    (root / "gone.txt").unlink()
    assert kernel.value("importlib.reload(helper).N") == 2
    assert (read(kernel, "../new/deep/y.txt"), read(kernel, "../gone.txt")) == ("y", None)

    run = kernel.run(
        "os.makedirs('plots/été'); P('plots/été/a b.txt').write_text('plot'); P('../data/x.csv').write_text('3')\n"
        "P('run.sh').write_text('x'); os.chmod('run.sh', 0o4755); os.remove('helper.py')\n"
        "P('.bashrc').touch(); P('zeish.toml').touch(); os.symlink('/etc/passwd', 'link'); os.mkfifo('pipe')"
    )
    assert contents(out) == {
        "plots/été/a b.txt": "plot",
        "_root/data/x.csv": "3",
        "run.sh": "x",
        ".bashrc": "",
    }
    assert not (out / "run.sh").stat().st_mode & 0o7111
    assert all(name in run.stdout + run.stderr for name in ("zeish.toml", "pipe"))
    assert (root / "data/x.csv").read_text() == "1,2"
    assert (root / "nb/helper.py").exists()
    assert not kernel.run("1").of("stream")

    kernel.run("P('/tmp/far.txt').write_text('far')\n%download /tmp/far.txt")
    assert (out / "_downloads/far.txt").read_text() == "far"
    for path in ("../.env", "../private/key", "../env/lib.py", "../leak", "../../secret.txt"):
        assert "workspace" in kernel.attempt(f"%upload {path}").error
    assert kernel.attempt("%download pipe").error
    kernel.stop()

    tomorrow = start()
    assert (read(tomorrow, "plots/été/a b.txt"), read(tomorrow, "../data/x.csv")) == ("plot", "3")
    assert tomorrow.value("os.readlink('link'), os.path.exists('helper.py')") == ("/etc/passwd", False)
    write(root, {"data/x.csv": "mine"})
    assert read(tomorrow, "../data/x.csv") == "mine"


def test_restore_and_clones_leave_the_host_alone(start, root, out):
    write(root, {"nb/input.txt": "old"})
    kernel = start()
    kernel.run("P('result.txt').write_text('first')\n%snapshot early")
    kernel.run("P('result.txt').write_text('second'); os.mkdir('d'); P('d/later.txt').write_text('later')")
    write(root, {"nb/input.txt": "edited"})
    kernel.run("%restore early")
    assert [read(kernel, f"{name}.txt") for name in ("result", "input")] == ["first", "edited"]
    assert not kernel.value("os.path.exists('d')")
    assert contents(out) == {"result.txt": "second", "d/later.txt": "later"}

    kernel.run("%%fork --collect *.txt 2\nP('kept.txt').write_text(str(fork_index)); P('lost.bin').touch()")
    kernel.run("P('result.txt').write_text('third')")
    assert contents(out) == {
        "result.txt": "third",
        "d/later.txt": "later",
        "fork-0/kept.txt": "0",
        "fork-1/kept.txt": "1",
    }


@pytest.mark.full
def test_sync_changes_data_in_place_and_loses_nothing_to_a_quota(start, root, out):
    (root / "nb/My study.ipynb").touch()
    write(root, {"nb/a.csv": "a", "nb/keep.csv": "keep", "nb/huge.bin": bytes(3 << 20)})
    (root.parent / "elsewhere").mkdir()
    (root / "nb/trap").symlink_to(root.parent / "elsewhere")
    kernel = start(workspace="sync", workspace_limit="1M", workspace_quota="1M")
    told = "".join(message["content"].get("text", "") for message in kernel.heard)
    assert "huge.bin" in told
    assert "%upload" in told
    assert not kernel.value("os.path.exists('huge.bin')")
    kernel.run("%upload huge.bin\nassert P('huge.bin').read_bytes() == bytes(3 << 20)")

    run = kernel.run(
        "P('a.csv').write_text('A'); os.remove('keep.csv')\n"
        "for name in ('helper.py', 'requirements.txt', 'new.csv'): P(name).write_text('new')\n"
        "os.mkdir('trap'); P('trap/x.csv').write_text('x'); P('big.csv').write_bytes(bytes(2 << 20))"
    )
    assert contents(out) == {
        "helper.py": "new",
        "requirements.txt": "new",
        "trap/x.csv": "x",
    }
    names = "a.csv", "keep.csv", "new.csv", "helper.py"
    assert [(root / "nb" / name).read_text() for name in names] == ["A", "keep", "new", "N = 1"]
    assert not list((root.parent / "elsewhere").iterdir())
    assert not (root / "nb/big.csv").exists()
    assert all(word in run.stdout + run.stderr for word in ("big.csv", "workspace_quota"))
    kernel.stop()
    assert "`%snapshots rm unsent-files-" in start(workspace="sync", workspace_quota="1M").first.stderr
    assert "unsent" not in start(workspace="sync").run("%snapshots").shown
    assert (root / "nb/big.csv").stat().st_size == 2 << 20


@pytest.mark.full
def test_large_folders_and_files_arrive_when_needed(start, root, out):
    big = {name: os.urandom(3 << 20) for name in ("a.bin", "b.bin", "c.bin", "d.bin")}
    digest = {name: hashlib.md5(content).hexdigest() for name, content in big.items()}
    write(root / "nb", big)
    for folder in ("one", "two", "three", "wide"):
        write(root / "data", {f"{folder}/{n}.txt": str(n) for n in range(450)})
    write(root, {"data/x.csv": "x"})
    kernel = start()
    kernel.run(
        "assert P('../data/x.csv').read_text() == 'x'\n"
        "assert os.stat('a.bin').st_size == 3 << 20 and os.stat('a.bin').st_blocks < 100\n"
        "assert 'data/one' in open('/proc/mounts').read()\n"
        "%snapshot early\n"
        "assert P('../data/one/7.txt').read_text() == '7'\n"
        "sums = !md5sum a.bin\n"
        "found = !find ../data/wide -type f | wc -l\n"
        "os.rename('b.bin', 'moved.bin')"
    )
    assert kernel.value("sums[0][:32], found[:]") == (digest["a.bin"], ["450"])
    assert files_under(out) == {"moved.bin"}
    assert (out / "moved.bin").read_bytes() == big["b.bin"]

    check = "len(os.listdir('../data/{}')), hashlib.md5(P('{}').read_bytes()).hexdigest()"
    kernel.run(f"%%fork --from early\n{check.format('two', 'c.bin')}")
    assert kernel.value("forks[0].value") == (450, digest["c.bin"])

    kernel.run("%restore early")
    kernel.restart()
    kernel.run("import os, hashlib; from pathlib import Path as P")
    assert kernel.value(check.format("three", "d.bin")) == (450, digest["d.bin"])
    assert files_under(out) == {"moved.bin"}

    deadline = time.monotonic() + patience(120)
    while kernel.value("os.stat('c.bin').st_blocks < 6000"):
        assert time.monotonic() < deadline, "an idle kernel gets the rest"
        time.sleep(8)


@pytest.mark.full
def test_a_cell_that_waits_shows_progress_and_can_be_interrupted(start, root):
    with (root / "nb/huge.bin").open("wb") as file:
        file.truncate(7 << 30)
    kernel = start()
    request = kernel.send("open('huge.bin')")
    kernel.until_printed(request, "Copying nb/huge.bin in")
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.wait(request).error
    run = kernel.run("import time; time.sleep(3)")
    assert not run.of("stream"), "nothing waits for the file any more"


def test_without_a_workspace_nothing_moves(start, root):
    kernel = start(workspace="none")
    assert kernel.value("os.getcwd(), os.path.exists('helper.py')") == ("/home/user", False)
    kernel.run("P('a.txt').touch()")
    for magic in ("%upload helper.py", "%download a.txt"):
        assert "needs a workspace" in kernel.attempt(magic).error
    assert not (root / "nb/zeish-out").exists()


def test_a_cells_files_are_out_by_its_reply_whatever_the_cells_around_it_did(start, out):
    kernel = start()
    for turn in range(4):
        for cell in ["pass"] * turn + [f"P('n.txt').write_text('{turn}')"]:
            reply = kernel.client.execute(cell, reply=True, timeout=120)
            assert reply["content"]["status"] == "ok" and "zeish_no_files" not in reply["metadata"]
        assert (out / "n.txt").read_text() == str(turn)
