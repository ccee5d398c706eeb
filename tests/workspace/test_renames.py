"""An output folder follows its notebook."""

import pytest
from workspace.plain_guest import files_under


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
async def test_a_notebook_that_git_replaced_keeps_its_outputs_and_a_deleted_untitled_does_not(
    plain_kernel, root, mode
):
    for name in ("study", "Untitled"):
        (notebook := root / f"{name}.ipynb").touch()
        await (await plain_kernel(notebook=notebook.name, workspace=mode)).write(f"{name}.pkl")
        (root / "new").touch()
        (root / "new").replace(notebook)
        later = await plain_kernel(notebook=notebook.name, workspace=mode)
        assert (later.here / f"{name}.pkl").exists() == (name == "study")
    assert files_under(root / "zeish-out") == {"study/study.pkl", "Untitled.earlier-1/Untitled.pkl"}
