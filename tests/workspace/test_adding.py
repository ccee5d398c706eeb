"""What lands and what is held, with no machine."""

import contextlib
import fcntl
import io
import os
import shutil
import sqlite3
import subprocess
import sys
import time

import pytest
from workspace.plain_guest import files_under, tree_of

from zeish_guest.workspace.writers import Access
from zeish_kernel.errors import RequestRefused
from zeish_kernel.workspace import beneath, kinds, review, svg

FIGURE = b'<svg xmlns="http://www.w3.org/2000/svg" xmlns:x="http://www.w3.org/1999/xlink">%b</svg>'


@pytest.fixture(params=["by descriptor", "by path, as on Windows"], autouse=True)
def way_to_open(request, monkeypatch):
    if request.param != "by descriptor":
        monkeypatch.setattr(beneath, "_BY_DESCRIPTOR", False)
        monkeypatch.setattr(
            "zeish_kernel.workspace.project._remote_devices", lambda: {os.stat("/tmp").st_dev}
        )


def write(folder, *names, content="mine"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


async def test_new_data_lies_in_place_until_the_user_edits_it(plain_kernel, root):
    kernel = await plain_kernel()
    for content in (b"1", b"22"):
        assert not await kernel.write("plots/a.png", content=content)
        assert tree_of(root) == {"plots": "folder", "plots/a.png": content}
    assert not (root / "zeish-out").exists()

    write(root, "plots/a.png")
    await kernel.sync()
    said = await kernel.write("plots/a.png", content=b"333")
    assert "zeish-out/nb/: plots/a.png (it changes a file of yours)" in said and "\n" not in said
    assert [(folder / "plots/a.png").read_text() for folder in (root, root / "zeish-out/nb")] == [
        "mine",
        "333",
    ]
    assert not await kernel.write("plots/a.png", content=b"4")


@pytest.mark.parametrize("mode", ["add", "sync"])
async def test_nothing_that_a_tool_would_run_or_obey_lies_in_place(plain_kernel, root, mode):
    names = {
        "conftest.py",
        "m.pkl",
        "m.pt.gz",
        "templates/404.html",
        "requirements.txt",
        "Makefile",
        "AGENTS.md",
    }
    names |= {"tests/test_notes.txt", ".envrc", ".vscode/a.json", "x.egg-info/a.csv", "kaggle.json", "a.so.1"}
    kernel = await plain_kernel(workspace=mode)
    (kernel.here / "latest.csv").symlink_to("/etc/passwd")
    await kernel.write(*names)
    assert files_under(root) == {f"zeish-out/nb/{name}" for name in names}
    assert not any(path.is_symlink() for path in root.rglob("*"))
    assert tree_of((await plain_kernel(notebook="b.ipynb")).here) == tree_of(kernel.here)


def test_each_kind_has_its_true_reason():
    data = "a.csv d/A.PARQUET notes.txt x.csv.gz a.duckdb.wal a.zip s/.zarray s/0.0 s/c/0/1 m/config.json run.log.1"
    assert not any(map(kinds.danger, [*data.split(), "ds/_SUCCESS", "p.parquet#1", "m/tokenizer.model"]))
    reasons = {"a.py": "code", "a.pth": "pickle", "a.html": "page", "Makefile": "unknown", "csv": "unknown"}
    obeyed = (
        "a.yaml requirements/dev.txt web/package.json CMakeLists.txt tsconfig.json uv.lock jest.config.json"
    )
    reasons |= dict.fromkeys(obeyed.split(), "obeyed")
    assert {name: kinds.danger(name) for name in reasons} == reasons


async def test_held_code_is_out_of_gits_and_pytests_way(plain_kernel, root):
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    await (await plain_kernel()).write("a.csv", "conftest.py", "test_a.py", content=b"raise SystemExit(9)")
    assert subprocess.check_output(["git", "status", "--short"], cwd=root, text=True) == "?? a.csv\n"
    assert subprocess.run(["pytest", "-q", "-p", "no:cacheprovider"], cwd=root).returncode == 5  # no tests


async def test_an_svg_lies_in_place_only_if_it_is_inert(plain_kernel, root):
    kernel, padding = await plain_kernel(), b" " * 300_000
    await kernel.write("a.svg", content=FIGURE % (padding + b"<path/>"))
    assert "a browser would run" in await kernel.write("a.svg", content=FIGURE % (padding + b"<script/>"))
    assert b"<path" in (root / "a.svg").read_bytes()
    assert b"<script" in (root / "zeish-out/nb/a.svg").read_bytes()


def test_what_makes_an_svg_active():
    from matplotlib.figure import Figure

    figure, drawn = Figure(), io.BytesIO()
    figure.subplots().imshow([[1, 2]]).axes.set_title("<script>")
    figure.savefig(drawn, format="svg")
    assert svg.is_inert(io.BytesIO(drawn.getvalue()))
    inner = [b'<g OnLoad="x"/>', b'<a x:href="javascript:x"/>', b"<foreignObject/>", b'<set to="x"/>', b"<g>"]
    inner += [b'<use href="data:image/svg+xml,x"/>', b'<g xmlns="http://www.w3.org/1999/xhtml"/>']
    before = [b'<?xml-stylesheet href="#x"?>', b'<!DOCTYPE svg [<!ATTLIST svg onload CDATA "x">]>']
    for active in [FIGURE % part for part in inner] + [part + FIGURE % b"" for part in before] + [b""]:
        assert not svg.is_inert(io.BytesIO(active)), active


@pytest.mark.parametrize(
    ("users", "removed", "written"),
    [
        (["ds/g=1/old.parquet"], ["ds/g=1/old.parquet"], ["ds/g=1/new.parquet", "ds/g=2/new.parquet"]),
        (["z/.zarray", "z/0.0"], [], ["z/.zarray", "z/1.0"]),
        (["a.duckdb"], [], ["a.duckdb", "a.duckdb.wal"]),
        (["shards/a-1.npy"], ["shards/a-1.npy"], ["shards/a-2.npy"]),
        ([], [], ["m/training_args.bin", "m/config.json", "m/model.safetensors"]),
    ],
)
@pytest.mark.parametrize("at_once", [True, False])
async def test_what_belongs_together_is_held_and_applied_together(
    plain_kernel, root, users, removed, written, at_once
):
    write(root, *users)
    kernel, before = await plain_kernel(), files_under(root)
    for name in removed:
        (kernel.here / name).unlink()
    for names in [written] if at_once or not users else [[], *zip(written)]:
        await kernel.write(*names)
    await kernel.write("other.csv")
    assert {path for path in files_under(root) if not path.startswith("zeish-out")} == {*before, "other.csv"}
    assert all((root / name).read_text() == "mine" for name in users)
    with pytest.raises(RequestRefused, match="belongs with"):
        kernel.settle(written[-1], apply=True)
    kernel.settle(apply=True)
    assert tree_of(root) == tree_of(kernel.here)
    assert not await kernel.sync() and not files_under(root / "zeish-out")


async def test_a_store_lands_once_what_held_it_back_has_gone(plain_kernel, root):
    kernel = await plain_kernel()
    await kernel.write("z/zarr.json", "z/c/0", "z/.tmpAbC")
    assert not (root / "z").exists()
    (kernel.here / "z/.tmpAbC").rename(kernel.here / "z/c/1")
    await kernel.sync()
    assert files_under(root) == {"z/zarr.json", "z/c/0", "z/c/1"} and not kernel.held()


async def test_a_rename_of_the_users_file_is_held_whole_and_a_rename_back_is_nothing(plain_kernel, root):
    write(root, "raw.csv")
    kernel = await plain_kernel()
    for old, new in (("raw.csv", "input.csv"), ("input.csv", "raw.csv")):
        (kernel.here / old).rename(kernel.here / new)
        await kernel.sync()
        assert tree_of(root) == {"raw.csv": b"mine"}
        assert kernel.held().keys() == ({old, new} if new != "raw.csv" else set())


async def test_an_append_or_a_rename_moves_no_old_bytes_and_keeps_the_file(plain_kernel, root, open_in_guest):
    open_in_guest["b.log"] = Access.WRITING
    kernel, start = await plain_kernel(), os.urandom(700_000)
    await kernel.write("a.log", content=start)
    with (root / "a.log").open("rb") as reader, (kernel.here / "a.log").open("ab", buffering=0) as writer:
        kernel.guest.sent = 0
        writer.write(b"one")
        await kernel.sync()
        (kernel.here / "a.log").rename(kernel.here / "b.log")
        writer.write(b"two")
        await kernel.sync()
        assert (reader.read(), kernel.guest.sent, files_under(root)) == (start + b"onetwo", 6, {"b.log"})

        (root / "b.log").rename(root / "c.log")
        await kernel.sync()
        with (root / "c.log").open("ab") as users:
            users.write(b"three")
        await kernel.sync()
        writer.write(b"four")
    assert tree_of(kernel.here) == {"c.log": start + b"onetwothreefour"}


async def test_both_sides_lines_of_an_open_log_are_kept(plain_kernel, root, open_in_guest):
    kernel = await plain_kernel()
    await kernel.write("a.log", content=b"1\n")
    open_in_guest["a.log"] = Access.WRITING
    for number in (2, 4):
        for folder, line in ((kernel.here, number), (root, number + 1)):
            with (folder / "a.log").open("a") as log:
                log.write(f"{line}\n")
        await kernel.sync()
    assert tree_of(kernel.here) == tree_of((await plain_kernel()).here) == {"a.log": b"1\n2\n3\n4\n5\n"}


@pytest.mark.parametrize("mode", ["add", "sync", "direct", "copy"])
async def test_a_change_on_both_sides_keeps_both_versions(plain_kernel, root, mode):
    write(root, "a.csv", "same.csv", "ds/part-0.csv")
    kernel = await plain_kernel(workspace=mode)
    write(root, "a.csv", "ds/part-0.csv", content="host")
    write(root, "same.csv", content="x")
    said = await kernel.write("a.csv", "same.csv", "ds/part-0.csv")
    assert "on the host: a.csv, ds." in said and "is a.guest-1.csv, ds.guest-1." in said
    assert {path: text for path, text in tree_of(kernel.here).items() if text != "folder"} == {
        **dict.fromkeys(["a.csv", "ds/part-0.csv"], b"host"),
        **dict.fromkeys(["a.guest-1.csv", "ds.guest-1/part-0.csv", "same.csv"], b"x"),
    }


async def test_a_file_that_a_program_of_the_users_has_locked_is_not_written(plain_kernel, root):
    kernel = await plain_kernel()
    await kernel.write("a.h5")
    with (root / "a.h5").open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        assert "locked" in await kernel.write("a.h5", content=b"y")
        assert file.read() == "x"
    await kernel.write("a.h5", content=b"z")
    assert files_under(root) == {"a.h5"} and (root / "a.h5").read_text() == "z"


async def test_a_file_with_another_name_outside_is_not_written_through(plain_kernel, root, tmp_path):
    write(tmp_path / "outside", "a.csv")
    os.link(tmp_path / "outside/a.csv", root / "a.csv")
    await (await plain_kernel(workspace="direct")).write("a.csv")
    assert [(folder / "a.csv").read_text() for folder in (root, tmp_path / "outside")] == ["x", "mine"]


async def test_only_the_version_that_was_shown_is_applied(plain_kernel, root):
    write(root, "a.py", ".env")
    kernel = await plain_kernel()
    await kernel.write("a.py", ".env", content=b"one\x1b[2J\rtwo")
    shown = kernel.held()
    assert review.diff(kernel.project, shown["a.py"]).endswith("-mine\n+one?[2J?two")
    assert "mine" in review.diff(kernel.project, shown[".env"])
    assert "mine" not in review.diff(kernel.project, shown[".env"], for_guest=True)
    await kernel.write("a.py", content=b"evil")
    with pytest.raises(RequestRefused, match="no longer"), kernel.workspace.host.current():
        review.settle(kernel.workspace.host, list(shown.values()), apply=True)
    assert tree_of(root) == {"a.py": b"mine", ".env": b"mine"}
    kernel.settle(apply=True)
    assert not await kernel.sync() and tree_of(root) == tree_of(kernel.here)
    assert sorted(path.read_text() for path in root.glob("zeish-out/nb/_earlier/*")) == ["mine", "mine"]


async def test_an_undo_spares_another_notebooks_files_and_what_it_displaces_expires(
    plain_kernel, root, monkeypatch
):
    write(root, "own.csv")
    kernel, other = await plain_kernel(workspace="direct"), await plain_kernel(notebook="b.ipynb")
    saved = kernel.snapshot()
    await kernel.write("own.csv", "new/a.csv")
    await other.write("new/b.csv")
    await kernel.restore(saved)
    assert tree_of(root) == tree_of(kernel.here) == {"own.csv": b"mine", "new": "folder", "new/b.csv": b"x"}
    write(root, "zeish-out/nb/_earlier/of-the-user.csv")
    assert len(list(root.glob("zeish-out/nb/_earlier/**/*.csv"))) == 4
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 7 * 86400 + 1)
    await kernel.stop()
    assert [path.name for path in root.glob("zeish-out/nb/_earlier/**/*.csv")] == ["of-the-user.csv"]


async def test_only_its_own_notebook_gets_what_copy_holds(plain_kernel, root):
    write(root, "one/a.txt", "mine.csv")
    reader, private = await plain_kernel(), await plain_kernel(notebook="p.ipynb", workspace="copy")
    await (await plain_kernel(root / "one")).write("../models/m.pkl", "../mine.csv")
    assert not await private.write("other.csv")
    await reader.sync()
    assert files_under(reader.here) == {"one/a.txt", "mine.csv", "models/m.pkl"}
    assert files_under(private.here) == {"one/a.txt", "mine.csv", "other.csv"}
    assert [(one.here / "mine.csv").read_text() for one in (reader, private)] == ["x", "mine"]
    assert (root / "one/zeish-out/nb/_root/models/m.pkl").exists()


async def test_a_held_file_that_the_user_deletes_or_moves_is_held_no_more(plain_kernel, root):
    write(root, "a.py", "b.py", "c.py")
    kernel, out = await plain_kernel(), root / "zeish-out/nb"
    await kernel.write("a.py", "b.py", "c.py")
    (out / "a.py").unlink()
    (out / "b.py").rename(root / "b.py")
    shutil.copy(out / "c.py", root)
    assert not await kernel.sync() and not kernel.held()
    assert tree_of(kernel.here) == tree_of(root) == {"a.py": b"mine", "b.py": b"x", "c.py": b"x"}


async def test_files_that_take_each_others_names_keep_their_content(plain_kernel, root):
    kernel = await plain_kernel()
    for suffix in ("csv", "pt"):
        a, b, c = (kernel.here / f"{name}.{suffix}" for name in "abc")
        await kernel.write(a.name, content=b"first" * 9000)
        a.rename(b)
        await kernel.write(a.name, content=b"second" * 9000)
        for old, new in ((a, c), (b, a), (c, b)):
            old.rename(new)
        await kernel.sync()
        found = tree_of((await plain_kernel()).here)
        assert (found[a.name], found[b.name]) == (b"first" * 9000, b"second" * 9000)


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return [n for (n,) in db.execute("select n from t")]


def execute(path, script):
    program = f"import sqlite3; sqlite3.connect({str(path)!r}).executescript({script!r})"
    subprocess.run([sys.executable, "-Sc", program], check=True)


async def test_a_database_is_not_written_within_the_users_transaction(plain_kernel, root):
    kernel = await plain_kernel()
    execute(kernel.here / "a.db", "create table t (n)")
    await kernel.sync()
    program = "import sqlite3; db = sqlite3.connect('a.db'); db.execute('begin immediate'); input('in\\n')\n"
    program += "db.execute('insert into t values (1)'); db.commit()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-Sc", program], cwd=root, **pipes) as user:
        user.stdout.readline()
        execute(kernel.here / "a.db", "insert into t values (2)")
        await kernel.sync()
        user.communicate(b"\n")
    assert "Changed both" in await kernel.sync()
    assert [rows(root / name) for name in ("a.db", "a.guest-1.db")] == [[1], [2]]


async def test_only_an_edit_overtakes_a_held_change_and_its_own_kernel_hears_of_it(plain_kernel, root):
    write(root, "a.py")
    with contextlib.closing(sqlite3.connect(root / "a.db")) as db:
        db.executescript("pragma journal_mode = wal; create table t (n)")
        kernel, other = await plain_kernel(), await plain_kernel(notebook="b.ipynb")
        execute(kernel.here / "a.db", "insert into t values (1)")
        await kernel.write("a.py")
    (root / "a.py").touch()
    assert not await kernel.sync() and rows(kernel.here / "a.db") == [1]
    write(root, "a.py", content="edit")
    assert "Changed both" not in await other.sync() and "a.guest-1.py" in await kernel.sync()


async def test_a_change_that_raised_no_event_holds_nothing_up(plain_kernel, root, tmp_path):
    kernel = await plain_kernel()
    await kernel.write("a.csv")
    time.sleep(0.02)
    os.link(root / "a.csv", tmp_path / "outside/a.csv")
    await kernel.write("a.csv", content=b"new")
    await kernel.sync()
    assert kernel.is_out and b"new" in tree_of(root).values()


async def test_a_dataset_that_both_sides_change_is_never_mixed(plain_kernel, root):
    kernel = await plain_kernel()
    await kernel.write("s/zarr.json", "s/0", "s/1", "s/2", content=b"old")
    saved = kernel.snapshot()
    write(root, "s/1", "s/2")
    await kernel.write("s/0", "s/1", "s/3", content=b"new")
    assert tree_of(root / "s") == {"zarr.json": b"old", "0": b"old", "1": b"mine", "2": b"mine"}
    assert tree_of(root / "s.guest-1") == {"zarr.json": b"old", "2": b"old", **dict.fromkeys("013", b"new")}

    await kernel.write("ds/part-0.csv")
    saved = kernel.snapshot()
    (kernel.here / "ds/part-0.csv").unlink()
    await kernel.write("ds/part-1.csv")
    write(root, "ds/part-1.csv")
    await kernel.restore(saved)
    assert tree_of(root / "ds") == tree_of(kernel.here / "ds") == {"part-1.csv": b"mine"}


async def test_nothing_is_added_to_the_users_dataset_or_database_but_a_sweep_is_neither(plain_kernel, root):
    write(root, "t/_delta_log/0.json", "u.duckdb", "2024-journal", "empty/.gitkeep")
    kernel = await plain_kernel()
    held = {"t/_delta_log/1.json", "u.duckdb.wal", "2024", "runs/lr=0.1/m.pt"}
    await kernel.write(*held, "runs/lr=0.1/loss.csv", "runs/summary.csv", "empty/part-0.csv")
    assert kernel.held().keys() == held


async def test_a_reset_says_when_the_last_machine_keeps_files(plain_kernel, root):
    kernel = await plain_kernel(workspace_quota="1M")
    (kernel.here / "small.csv").write_text("1")
    assert not await kernel.reset() and (root / "small.csv").read_text() == "1"
    (kernel.here / "big.csv").write_bytes(bytes(2 << 20))
    assert "%undo goes back to it" in await kernel.reset()


@pytest.mark.parametrize("mode", ["add", "sync"])
@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("edit", ["touch", "remove"])
async def test_an_edit_under_a_held_dataset_moves_all_of_that_aside(plain_kernel, root, mode, running, edit):
    write(root, "ds/g=1/old.parquet", "ds/g=2/old.parquet")
    kernel = await plain_kernel(workspace=mode)
    shutil.rmtree(kernel.here / "ds")
    await kernel.write("ds/g=1/new.parquet")
    os.utime(root / "ds/g=1/old.parquet", (5, 5)) if edit == "touch" else shutil.rmtree(root / "ds")
    said = await kernel.sync() if running else (kernel := await plain_kernel(workspace=mode)).first
    assert "ds.guest-1" in said
    assert files_under(kernel.here) == {p for p in files_under(root) if p.startswith("ds/")} | {
        "ds.guest-1/g=1/new.parquet"
    }


async def test_an_undo_says_what_it_leaves(plain_kernel, root):
    write(root, "applied.csv", "mine.csv")
    kernel = await plain_kernel()
    await kernel.write("edited.csv", "before.csv", "before.py")
    kernel.settle(apply=True)
    write(root, "before.csv")
    await kernel.sync()
    saved = kernel.snapshot()
    await kernel.write("edited.csv", "applied.csv", content=b"bad")
    kernel.settle(apply=True)
    await kernel.write("mine.csv")
    kernel.settle(apply=False)
    write(root, "edited.csv", "before.csv", "before.py", content="edit")
    assert (await kernel.restore(saved)).startswith("Not taken back: applied.csv, edited.csv (you ")


async def test_an_undo_that_changes_no_file_says_nothing(plain_kernel, root):
    kernel = await plain_kernel()
    await kernel.write("a.csv", content=b"1")
    first, second = kernel.snapshot(), kernel.snapshot()
    await kernel.write("a.csv", content=b"2")
    assert "Taken back" in await kernel.restore(second)
    assert not await kernel.restore(first) and (root / "a.csv").read_text() == "1"


async def test_a_users_file_stays_held_through_further_renames(plain_kernel, root):
    write(root, "a.csv")
    kernel = await plain_kernel()
    for old, new in ("ab", "bc"):
        (kernel.here / f"{old}.csv").rename(kernel.here / f"{new}.csv")
        await kernel.sync()
    assert kernel.held().keys() == {"a.csv", "c.csv"}


async def test_an_undo_holds_again_what_was_held(plain_kernel, root):
    await (await plain_kernel()).write("a.svg", content=FIGURE % b"<script/>")
    kernel = await plain_kernel()
    saved = kernel.snapshot()
    (kernel.here / "a.svg").unlink()
    await kernel.sync()
    await kernel.restore(saved)
    assert files_under(root) == {"zeish-out/nb/a.svg"}


async def test_direct_lands_no_link_that_leads_out_and_an_undo_gives_back_the_execute_bit(plain_kernel, root):
    write(root, "run.sh")
    (root / "run.sh").chmod(0o755)
    kernel = await plain_kernel(workspace="direct")
    saved = kernel.snapshot()
    for name, target in {
        "a": "sub",
        "b": "a/../../outside",
        "c": ".git/hooks",
        "d": "/etc",
        "e": "a/../x",
    }.items():
        (kernel.here / name).symlink_to(target)
    (kernel.here / "run.sh").unlink()
    await kernel.sync()
    assert kernel.held().keys() == set("bcde") and tree_of(root) == {"a": "-> sub"}
    await kernel.restore(saved)
    assert (root / "run.sh").stat().st_mode & 0o777 == 0o755
