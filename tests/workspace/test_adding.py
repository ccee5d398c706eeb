"""`add` and renames on the host's side, with no machine."""

import io
import json
import os
import subprocess
from hashlib import sha256

import pytest
from workspace.lying_guest import LyingGuest, files_under, take

from zeish_kernel.workspace import beneath, rules, svg
from zeish_kernel.workspace.inbound import Inbound
from zeish_kernel.workspace.rewind import rewind

FIGURE = b'<svg xmlns="http://www.w3.org/2000/svg" xmlns:x="http://www.w3.org/1999/xlink">%b</svg>'


async def write(host_files, *names, content=b"x"):
    return await take(host_files, LyingGuest(names, len(content), content))


@pytest.fixture(params=["by descriptor", "by path, as on Windows"], autouse=True)
def way_to_open(request, monkeypatch):
    if request.param != "by descriptor":
        monkeypatch.setattr(beneath, "_BY_DESCRIPTOR", False)
        monkeypatch.setattr("zeish_kernel.workspace.tree.Tree.is_stale", lambda tree: tree.distrust() or True)


async def test_new_data_lies_in_place_until_the_user_edits_it(host_files_of, root):
    host_files, out = await host_files_of(), root / "zeish-out/nb"
    for content in (b"1", b"22"):
        assert not await write(host_files, "plots/a.png", content=content)
        assert (root / "plots/a.png").read_bytes() == (out / "plots/a.png").read_bytes() == content
    assert files_under(root) == {"plots/a.png"}

    (root / "plots/a.png").write_text("mine")
    said = await write(host_files, "plots/a.png", content=b"333")
    assert "zeish-out/nb/plots/a.png" in said and "sync" in said and "\n" not in said
    assert [(folder / "plots/a.png").read_text() for folder in (root, out)] == ["mine", "333"]


async def test_nothing_that_a_program_would_run_lies_in_place(host_files_of, root):
    names = {
        "conftest.py",
        "m.pkl",
        "m.pt",
        "templates/404.html",
        "requirements.txt",
        "Makefile",
        "AGENTS.md",
        "tests/test_notes.txt",
    }
    said = await write(await host_files_of(), *names)
    assert files_under(root) == {f"zeish-out/nb/{name}" for name in names}
    assert said.startswith("Saved as zeish-out/nb/") and "\n" not in said


async def test_a_users_file_stays_although_the_guest_has_seen_it(host_files_of, root):
    (root / "a.csv").write_text("mine")
    host_files = await host_files_of()
    await take(host_files, LyingGuest(["a.csv"], versions={"a.csv": host_files.own.files["a.csv"].version}))
    assert (root / "a.csv").read_text() == "mine"


async def test_a_link_of_the_users_is_not_followed(host_files_of, root, tmp_path):
    (root / "data").symlink_to(tmp_path / "outside")
    (root / "b.csv").symlink_to(tmp_path / "outside/b.csv")
    await write(await host_files_of(), "data/a.csv", "b.csv")
    assert not files_under(tmp_path / "outside")
    assert files_under(root) == {"zeish-out/nb/data/a.csv", "zeish-out/nb/b.csv"}


async def test_git_ignores_the_output_folder(host_files_of, root):
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    await write(await host_files_of(), "a.csv", "a.py")
    assert subprocess.check_output(["git", "status", "--short"], cwd=root, text=True) == "?? a.csv\n"


async def test_an_svg_lies_in_place_only_if_it_is_inert(host_files_of, root):
    host_files = await host_files_of()
    await write(host_files, "a.svg", content=FIGURE % b"<path/>")
    assert "zeish-out/nb/a.svg" in await write(host_files, "a.svg", content=FIGURE % b"<script/>")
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


async def test_another_notebook_gets_the_newest_output_at_its_place(host_files_of, root):
    (root / "one").mkdir()
    (root / "mine.csv").write_text("mine")
    reader, private = await host_files_of(), await host_files_of(notebook="p.ipynb", workspace="copy")
    await write(await host_files_of(root / "one"), "models/m.pkl", "mine.csv")
    await write(private, "other.pkl")
    for host_files in (reader, private):
        await host_files.refresh()
    assert {path: entry.source for path, entry in reader.outputs.items()} == {
        path: f"one/zeish-out/nb/_root/{path}" for path in ("models/m.pkl", "mine.csv")
    }
    assert list(private.outputs) == ["other.pkl"]


async def test_a_notebook_keeps_its_version_when_another_takes_the_place(host_files_of, root):
    first, second = [await host_files_of(notebook=f"{name}.ipynb") for name in "ab"]
    await write(first, "x.csv", content=b"a")
    await write(second, "x.csv", content=b"b")
    places = ("x.csv", "zeish-out/a/x.csv", "zeish-out/b/x.csv")
    assert [(root / path).read_text() for path in places] == ["b", "a", "b"]
    await second.refresh()
    assert not second.outputs
    await write(first, "x.csv", content=b"c")
    assert [(root / path).read_text() for path in places] == ["c", "c", "b"]
    assert len(files_under(root)) == 2


async def test_an_output_that_the_user_deletes_is_gone(host_files_of, root):
    await write(await host_files_of(), "cache.parquet")
    (root / "cache.parquet").unlink()
    tomorrow = await host_files_of()
    assert not tomorrow.outputs and not os.listdir(root / "zeish-out/nb")


async def test_outputs_of_an_earlier_release_are_still_known(host_files_of, root, tmp_path):
    """It wrote to the output folder, and kept a ledger for each notebook."""
    (out := root / "zeish-out/nb").mkdir(parents=True)
    for name in ("a.csv", "edited.csv"):
        (out / name).write_text("old")
    version = (await host_files_of()).outputs["a.csv"].version
    ledger = tmp_path / f"home/workspaces/{sha256(os.fsencode(out)).hexdigest()[:32]}.1.jsonl"
    ledger.parent.mkdir(parents=True, exist_ok=True)
    ledger.write_text(f"\n{json.dumps(['zeish-out/nb/a.csv', version, True])}\n[")
    await write(await host_files_of(), "a.csv", "edited.csv")
    assert files_under(root) == {"a.csv", "edited.csv", "zeish-out/nb/edited.csv"}
    assert [(out / name).read_text() for name in ("a.csv", "edited.csv")] == ["x", "old"]


@pytest.mark.parametrize("mode", ["add", "copy"])
@pytest.mark.parametrize("running", [True, False])
async def test_outputs_follow_a_rename_and_a_new_notebook_starts_empty(host_files_of, root, mode, running):
    async def kernel(name):
        return await host_files_of(notebook=f"{name}.ipynb", workspace=mode)

    (root / "Untitled.ipynb").touch()
    first = await kernel("Untitled")
    await write(first, "m.pkl", "a.png", content=b"first")
    (root / "Untitled.ipynb").rename(root / "study.ipynb")
    (root / "Untitled.ipynb").touch()
    await write(await kernel("Untitled"), "m.pkl", content=b"second")
    await write(first if running else await kernel("study"), "m.pkl", content=b"third")
    found = {name: sorted(os.listdir(root / "zeish-out" / name)) for name in ("study", "Untitled")}
    assert found == {"study": ["a.png", "m.pkl"], "Untitled": ["m.pkl"]}
    paths = "study/a.png", "study/m.pkl", "Untitled/m.pkl"
    assert [(root / "zeish-out" / path).read_text() for path in paths] == ["first", "third", "second"]


async def test_outputs_keep_their_places_when_the_notebook_moves(host_files_of, root):
    (root / "a.ipynb").touch()
    await write(await host_files_of(notebook="a.ipynb"), "m.pkl", "plot.png", "nb/n.pkl")
    (root / "nb").mkdir()
    (root / "a.ipynb").rename(root / "nb/b.ipynb")
    moved = await host_files_of(root / "nb", "b.ipynb")
    assert moved.outputs.keys() == {"m.pkl", "nb/n.pkl"}
    assert (root / "nb/zeish-out/b/_root/plot.png").read_text() == "x"
    await write(moved, "m.pkl", "plot.png", content=b"y")
    outputs = {"plot.png", "nb/zeish-out/b/_root/m.pkl", "nb/zeish-out/b/n.pkl"}
    assert files_under(root) == {"nb/b.ipynb", *outputs}


@pytest.mark.parametrize("mode", ["add", "copy"])
@pytest.mark.parametrize(("old", "new"), [("project/nb", "project/deep/er"), ("project", "renamed")])
async def test_outputs_stay_known_when_a_folder_above_moves(host_files_of, root, tmp_path, mode, old, new):
    for folder in ("nb", "deep"):
        (root / folder).mkdir()
    for name in "ab":
        (root / f"nb/{name}.ipynb").touch()
        kernel = await host_files_of(root / "nb", f"{name}.ipynb", workspace=mode)
        await write(kernel, f"{name}.pkl", f"{name}.csv", f"nb/{name}.png")
    (tmp_path / old).rename(tmp_path / new)
    root, folder = (root, "deep/er") if old == "project/nb" else (tmp_path / new, "nb")
    moved = await host_files_of(root / folder, "a.ipynb", workspace=mode)
    assert "a.pkl" in moved.outputs and ("b.pkl" in moved.outputs) == (mode == "add")
    assert not await write(moved, "a.csv", f"{folder}/a.png", content=b"y")
    out = root / folder / "zeish-out"
    assert [(out / path).read_text() for path in ("a/a.png", "a/_root/a.csv", "b/_root/b.csv")] == [
        "y",
        "y",
        "x",
    ]
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"a", "b"}


async def test_another_notebooks_output_counts_once_against_the_limit(host_files_of):
    await write(await host_files_of(notebook="a.ipynb"), "m.pkl", content=bytes(700_000))
    assert not (await host_files_of(workspace_limit="1M")).left_out


async def test_a_restore_takes_what_never_came_out_even_where_another_has_written(host_files_of, root):
    await write(await host_files_of(notebook="a.ipynb"), "model.npy")
    host_files = await host_files_of()
    await rewind(
        Inbound(host_files, LyingGuest(["model.npy"], content=b"y", unsent=["model.npy"]), 0, move=False),
        print,
    )
    found = {(root / path).read_text() for path in files_under(root)}
    assert (root / "model.npy").read_text() == "y" and found == {"x", "y"}


@pytest.mark.parametrize("mode", ["add", "copy"])
async def test_a_notebook_that_git_replaced_keeps_its_outputs_and_a_deleted_untitled_does_not(
    host_files_of, root, mode
):
    for name in ("study", "Untitled"):
        (notebook := root / f"{name}.ipynb").touch()
        await write(await host_files_of(notebook=notebook.name, workspace=mode), f"{name}.pkl")
        (root / "new").touch()
        (root / "new").replace(notebook)
        later = await host_files_of(notebook=notebook.name, workspace=mode)
        assert (f"{name}.pkl" in later.outputs) == (name == "study")
    assert files_under(root / "zeish-out") == {"study/study.pkl", "Untitled.earlier-1/Untitled.pkl"}


@pytest.mark.parametrize(
    ("platform", "names"),
    [
        ("win32", ["GIT~1/hooks/a.csv", "a\\..\\..\\b.csv", "C:x.csv", "NUL.csv", "a.py:x.csv", "a /b.csv"]),
        ("darwin", ["\u200c.git/a.csv"]),
    ],
)
def test_a_name_that_another_system_takes_for_a_different_one_is_refused(monkeypatch, platform, names):
    monkeypatch.setattr(rules.sys, "platform", platform)
    assert all(map(rules.objection, names))
    assert not rules.objection("data/console 1.csv")
