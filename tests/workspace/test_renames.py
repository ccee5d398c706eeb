"""What follows a notebook or a folder that the user renames."""

import contextlib
import itertools
import os
import shutil

import pytest
from workspace.plain_guest import files_under, tree_of
from workspace.test_adding import write


@pytest.mark.parametrize("mode", ["add", "copy"])
@pytest.mark.parametrize("running", [True, False])
async def test_outputs_follow_a_rename_and_a_new_notebook_has_its_own(plain_kernel, root, mode, running):
    async def kernel(name):
        return await plain_kernel(notebook=f"{name}.ipynb", workspace=mode)

    (root / "Untitled.ipynb").touch()
    first = await kernel("Untitled")
    await first.write("m.pkl", "a.py", content=b"first")
    (root / "Untitled.ipynb").rename(root / "study.ipynb")
    (root / "Untitled.ipynb").touch()
    await (await kernel("Untitled")).write("n.pkl", content=b"second")
    await (first if running else await kernel("study")).write("m.pkl", content=b"third")
    found = {
        path: (root / "zeish-out" / path).read_text()
        for path in files_under(root / "zeish-out")
        if "/" in path
    }
    assert found == {"study/a.py": "first", "study/m.pkl": "third", "Untitled/n.pkl": "second"}


async def test_outputs_keep_their_places_when_the_notebook_moves(plain_kernel, root):
    (root / "a.ipynb").touch()
    await (await plain_kernel(notebook="a.ipynb")).write("m.pkl", "plot.png", "nb/n.pkl")
    (root / "a.ipynb").rename(root / "nb/b.ipynb")
    moved = await plain_kernel(root / "nb", "b.ipynb")
    assert moved.held().keys() == {"m.pkl", "nb/n.pkl"}
    await moved.write("../m.pkl", "../plot.png", content=b"y")
    assert files_under(root) == {
        "nb/b.ipynb",
        "plot.png",
        "nb/zeish-out/b/_root/m.pkl",
        "nb/zeish-out/b/n.pkl",
    }


@pytest.mark.parametrize("mode", ["add", "copy"])
@pytest.mark.parametrize(("old", "new"), [("project/nb", "project/deep/er"), ("project", "renamed")])
async def test_outputs_stay_known_when_a_folder_above_moves(plain_kernel, root, tmp_path, mode, old, new):
    for folder in ("nb", "deep"):
        (root / folder).mkdir()
    for name in "ab":
        (root / f"nb/{name}.ipynb").touch()
        kernel = await plain_kernel(root / "nb", f"{name}.ipynb", workspace=mode)
        await kernel.write(f"../{name}.pkl", f"../{name}.csv", f"{name}.png")
        await kernel.stop()
    (tmp_path / old).rename(tmp_path / new)
    root, folder = (root, "deep/er") if old == "project/nb" else (tmp_path / new, "nb")
    moved = await plain_kernel(root / folder, "a.ipynb", workspace=mode)
    assert [(moved.guest.folder / f"{name}.pkl").exists() for name in "ab"] == [True, mode == "add"]
    assert not await moved.write("../a.csv", "a.png", content=b"y")
    assert (root / folder / ("a.png" if mode == "add" else "zeish-out/a/a.png")).read_text() == "y"


@pytest.mark.parametrize("mode", ["add", "copy"])
async def test_a_notebook_that_git_replaced_keeps_its_outputs_and_a_new_untitled_gets_a_new_folder(
    plain_kernel, root, mode
):
    for name in ("study", "Untitled"):
        (notebook := root / f"{name}.ipynb").touch()
        await (await plain_kernel(notebook=notebook.name, workspace=mode)).write(f"{name}.pkl")
        (root / "new").touch()
        (root / "new").replace(notebook)
        later = await plain_kernel(notebook=notebook.name, workspace=mode)
        assert (later.here / f"{name}.pkl").exists() == (name == "study" or mode == "add")
    assert files_under(root / "zeish-out") == {"study/study.pkl", "Untitled.earlier-1/Untitled.pkl"}


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("moved", ["nb", "data"])
async def test_held_changes_follow_their_folder(plain_kernel, root, running, moved):
    write(root, "nb/nb.ipynb", f"{moved}/ds/g=1/old.parquet", f"{moved}/m.py")
    kernel = await plain_kernel(root / "nb")
    shutil.rmtree(kernel.guest.folder / moved / "ds")
    (kernel.guest.folder / moved / "latest").symlink_to("m.py")
    await kernel.write(f"../{moved}/ds/g=1/new.parquet", f"../{moved}/m.py")
    seen = tree_of(kernel.guest.folder / moved)
    (root / moved).rename(root / "kept")
    if not running:
        kernel = await plain_kernel(root / ("kept" if moved == "nb" else "nb"))
    assert not await kernel.sync() and not (kernel.guest.folder / moved).exists()
    assert tree_of(kernel.guest.folder / "kept") == seen
    await kernel.write(f"../{moved}/m.py", content=b"next run")
    kernel.settle(apply=True)
    assert tree_of(root / "kept") == seen and (root / moved / "m.py").read_text() == "next run"


async def test_a_renamed_folder_stays_the_same_in_the_machine_with_what_is_still_to_come_out(
    plain_kernel, root
):
    write(root, "a/deep/raw.csv")
    kernel = await plain_kernel()
    saved, inode = kernel.snapshot(), (kernel.here / "a/deep").stat().st_ino
    for old, new in ("ab", "bc"):
        write(kernel.here, f"{old}/deep/{old}.csv")
        (root / old).rename(root / new)
        assert not await kernel.sync() and (kernel.here / new / "deep").stat().st_ino == inode
    assert files_under(root) == files_under(kernel.here) == {f"c/deep/{n}.csv" for n in ("raw", "a", "b")}
    await kernel.restore(saved)
    assert os.listdir(kernel.here) == ["c"] and tree_of(kernel.here) == tree_of(root)


@pytest.mark.parametrize("held", [[], ["m.pkl"]])
async def test_an_undo_finds_the_earlier_versions_after_the_notebook_is_renamed(plain_kernel, root, held):
    write(root, "nb.ipynb", "a.csv")
    kernel = await plain_kernel(workspace="sync")
    saved = kernel.snapshot()
    await kernel.write("a.csv", *held)
    (root / "nb.ipynb").rename(root / "final.ipynb")
    await kernel.sync()
    await kernel.restore(saved)
    assert ((root / "a.csv").read_text(), kernel.guest.sent) == ("mine", 0)


async def test_a_copy_of_a_notebooks_folder_does_not_block_its_held_deletion(plain_kernel, root):
    write(root, "a/nb.ipynb", "old.csv")
    kernel = await plain_kernel(root / "a")
    (kernel.here / "../old.csv").unlink()
    await kernel.sync()
    shutil.copytree(root / "a", root / "b")
    kernel.settle(apply=True)
    assert not (root / "old.csv").exists() and not kernel.held()


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("notebook", ["", "a"])
@pytest.mark.parametrize("renames", ["b>c a>b", "a>c b>a", "a>c b>a c>b", "a>new/a", "a/deep>c a>d"])
async def test_held_files_follow_several_renames_at_once(
    plain_kernel, root, tmp_path, running, notebook, renames
):
    write(root, f"./{notebook}/nb.ipynb", "a/raw.csv", "a/deep/raw.csv", "b/deep/raw.csv")
    kernel = await plain_kernel(root / notebook)
    for folder in ("a", "b", "a/deep"):
        write(kernel.guest.folder, f"{folder}/m.pkl", content=folder)
        (kernel.guest.folder / folder / "latest").symlink_to(f"run-{folder[-1]}")
    await kernel.sync()
    plain = shutil.copytree(kernel.guest.folder, tmp_path / "plain", symlinks=True)
    for top, (old, new) in itertools.product((root, plain), (one.split(">") for one in renames.split())):
        os.renames(top / old, top / new)
    if not running:
        kernel = await plain_kernel(next(root.rglob("nb.ipynb")).parent)
    assert not await kernel.sync() and tree_of(kernel.guest.folder) == tree_of(plain)


async def test_a_name_that_another_folder_has_had_since_is_that_ones(plain_kernel, root):
    write(root, "out/first.csv")
    kernel = await plain_kernel()
    (root / "out").rename(root / "run1")
    await kernel.sync()
    await kernel.write("out/m.pkl")
    write(kernel.here, "out/unsent.csv")
    for old, new in (("run1", "baseline"), ("out", "new/run2")):
        os.renames(root / old, root / new)
    assert not await kernel.sync()
    assert files_under(kernel.here) == {"baseline/first.csv", "new/run2/m.pkl", "new/run2/unsent.csv"}


@pytest.mark.parametrize("mode", ["add", "direct"])
async def test_undo_and_redo_reach_into_a_folder_that_has_been_renamed(plain_kernel, root, mode):
    write(root, "d/a.csv", "d/b.csv")
    kernel = await plain_kernel(workspace=mode)
    before = kernel.snapshot()
    (kernel.here / "d/a.csv").unlink()
    await kernel.write("d/new.csv", "d/m.pkl")
    os.renames(root / "d", root / "p/e")
    await kernel.sync()
    after = kernel.snapshot()
    for snapshot, names in [(before, "a.csv b.csv"), (after, "b.csv new.csv m.pkl"), (before, "a.csv b.csv")]:
        assert "Not taken back" not in await kernel.restore(snapshot)
        assert files_under(kernel.here) == {f"p/e/{name}" for name in names.split()}
    assert not kernel.held() and tree_of(root) == tree_of(kernel.here)


async def test_a_link_in_a_renamed_folders_place_arrives_at_once(plain_kernel, root):
    write(root, "d/deep/a.csv")
    kernel = await plain_kernel()
    (root / "d").rename(root / "e")
    (root / "d").symlink_to("e")
    assert not await kernel.sync() and tree_of(kernel.here) == tree_of(root)


@pytest.mark.parametrize("during", ["changes", "read", "a look"])
async def test_a_folder_that_is_renamed_in_the_middle_of_a_round_is_followed(plain_kernel, root, during):
    write(root, "a/in.csv", "a/log.txt")
    kernel = await plain_kernel(workspace="direct")
    inodes = [(kernel.here / path).stat().st_ino for path in ("a", "a/log.txt")]

    def rename(*_):
        if not (root / "b").exists():
            (root / "a").rename(root / "b")

    with contextlib.ExitStack() as stack:
        # While they are open, no new entry gets their inodes.
        for path in ("a", "a/log.txt"):
            stack.callback(os.close, os.open(kernel.here / path, os.O_RDONLY))
        if during == "a look":
            (root / "a/log.txt").write_text("more")
            look = kernel.project.tree._look
            kernel.project.tree._look = lambda *args: rename() or look(*args)
        else:
            serve = getattr(kernel.guest._calls, f"do_{during}")
            setattr(kernel.guest._calls, f"do_{during}", lambda call: rename() or serve(call))
        await kernel.write("a/out.csv")
        assert [(kernel.here / path).stat().st_ino for path in ("b", "b/log.txt")] == inodes
    assert tree_of(root) == tree_of(kernel.here)
    assert tree_of(root).keys() == {"b", "b/in.csv", "b/log.txt", "b/out.csv"}


async def test_a_placeholder_is_filled_from_a_folder_whose_rename_the_machine_has_yet_to_follow(
    plain_kernel, root
):
    write(root, "a/in.csv")
    kernel = await plain_kernel()
    version = kernel.project.view["a/in.csv"].version
    (root / "a").rename(root / "b")
    host = kernel.workspace.host
    assert (await host.run(lambda _: host.find("a/in.csv", version))).source == "b/in.csv"
