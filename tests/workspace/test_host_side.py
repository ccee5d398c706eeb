"""The host's rules, with no machine: what is on offer, and what a lying guest can make it write."""

import os

import pytest
from workspace.lying_guest import LyingGuest, files_under, take

from zeish_kernel.errors import GuestError, SettingsError
from zeish_kernel.workspace import plan, rules, tree
from zeish_kernel.workspace.inbound import Inbound, at_once
from zeish_kernel.workspace.layout import Layout
from zeish_kernel.workspace.outbound import Outbound


@pytest.mark.parametrize("mode", ["copy", "sync", "add"])
async def test_bad_names_write_nothing(host_files_of, root, tmp_path, mode):
    names = ["../outside/a.csv", f"{tmp_path}/outside/a.csv", "a/../../b.csv", ".git/hooks/x", "a//b.csv", ""]
    names += [
        "zeish.toml",
        "sub/ZEISH.toml",
        "a\x1b[2J.csv",
        "a\0.csv",
        "\udcff.csv",
        "a/" * 99 + "b",
        "n" * 300,
    ]
    said = await take(await host_files_of(workspace=mode), LyingGuest(names))
    assert not files_under(root) | files_under(tmp_path / "outside")
    assert "Not copied out" in said
    assert "\x1b" not in said


@pytest.mark.parametrize("link", ["zeish-out", "zeish-out/nb", "zeish-out/nb/sub", "zeish-out/nb/sub/a.csv"])
async def test_a_link_in_the_output_folder_is_not_followed(host_files_of, root, tmp_path, link):
    (tmp_path / "outside/a.csv").write_text("mine")
    (root / link).parent.mkdir(parents=True, exist_ok=True)
    (root / link).symlink_to(tmp_path / ("outside/a.csv" if link.endswith("csv") else "outside"))
    host_files = await host_files_of(workspace="copy")
    assert not host_files.outputs
    assert "a.csv" in await take(host_files, LyingGuest(["sub/a.csv"]))
    assert files_under(tmp_path / "outside") == {"a.csv"}
    assert (tmp_path / "outside/a.csv").read_text() == "mine"


async def test_more_than_was_offered_is_refused(host_files_of, root):
    with pytest.raises(GuestError):
        await take(await host_files_of(workspace="copy"), LyingGuest(["a.csv"], content=b"xx"))
    assert not files_under(root)


@pytest.mark.parametrize("mode", ["copy", "sync", "add"])
async def test_empty_files_spend_the_quota_across_kernels(host_files_of, root, mode):
    for batch in "ab":
        host_files = await host_files_of(workspace=mode, workspace_quota="1M")
        said = await take(host_files, LyingGuest([f"{batch}{n}.csv" for n in range(200)], 0, b""))
    assert 250 <= len(files_under(root)) <= 256
    assert "workspace_quota" in said


async def test_versions_kept_side_by_side_spend_the_quota(host_files_of, root):
    (root / "zeish-out/nb").mkdir(parents=True)
    (root / "zeish-out/nb/a.csv").write_bytes(bytes(400_000))
    host_files = await host_files_of(workspace="copy", workspace_quota="1M")
    for _ in range(3):
        await take(host_files, LyingGuest(["a.csv", "node_modules/a.csv"], 400_000, b"x" * 400_000))
    assert files_under(root / "zeish-out/nb") == {"a.csv", "a.guest-1.csv"}
    assert (root / "zeish-out/nb/a.csv").read_bytes() == bytes(400_000)


async def test_a_file_that_keeps_changing_has_one_copy_beside_the_users(host_files_of, root):
    (out := root / "zeish-out/nb").mkdir(parents=True)
    (out / "a.log").write_text("mine")
    inbound = Inbound(await host_files_of(workspace="copy"), LyingGuest(["a.log"]), 0, move=True)
    for _ in range(3):
        await Outbound(inbound, print).changes()
    assert files_under(out) == {"a.log", "a.guest-1.log"}
    (out / "a.guest-1.log").write_text("mine too")
    await Outbound(inbound, print).changes()
    assert (out / "a.guest-1.log").read_text() == "mine too"
    assert (out / "a.guest-2.log").read_text() == "x"


async def test_a_database_is_never_put_beside_a_journal_of_another_version(host_files_of, root):
    out, host_files = root / "zeish-out/nb", await host_files_of(workspace="copy")
    await take(host_files, LyingGuest(["a.db", "a.db-wal", "a.db-shm"]))
    assert files_under(out) == {"a.db", "a.db-wal", "a.db-shm"}
    await take(host_files, LyingGuest(["a.db"], content=b"y", databases=["a.db"]))
    assert files_under(out) == {"a.db"}
    (out / "a.db-wal").write_text("the user's")
    await take(host_files, LyingGuest(["a.db"], content=b"z", databases=["a.db"]))
    assert [(out / name).read_text() for name in ("a.db", "a.db-wal", "a.guest-1.db")] == [
        "y",
        "the user's",
        "z",
    ]

    (root / "b.db-journal").write_text("the user's")
    await take(await host_files_of(workspace="sync"), LyingGuest(["b.db"], databases=["b.db"]))
    assert (out / "b.db").exists() and not (root / "b.db").exists()


async def test_notes_on_open_files_are_screened(host_files_of):
    said = await take(
        await host_files_of(workspace="copy"),
        LyingGuest(["a.h5"], open=["a.h5", 1, {}], busy=["\x1b[2J"], databases=7),
    )
    assert "a.h5" in said and "?[2J" in said and "\x1b" not in said


async def test_sync_writes_nothing_where_nothing_enters_from(host_files_of, root):
    (root / "env").mkdir()
    (root / "env/pyvenv.cfg").touch()
    (root / ".zeishignore").write_text("private/\n")
    names = {"env/a.txt", "private/new/a.csv", "conda-meta/a.json"}
    await take(await host_files_of(workspace="sync"), LyingGuest([*names, "new/deep/a.csv"]))
    assert files_under(root / "zeish-out/nb") == names
    assert (root / "new/deep/a.csv").exists()


async def test_a_placeholder_gets_only_what_may_enter(host_files_of, root, tmp_path):
    for path in (root / ".env", tmp_path / "outside/a"):
        path.write_text("secret")
    (root / "inner").symlink_to(root / ".env")
    inbound = Inbound(await host_files_of(workspace="copy"), None, 0, move=True)
    for source in (".env", "inner", "../outside/a", "zeish-out/nb/../../.env"):
        with pytest.raises(OSError, match=r"workspace|symbolic"):
            await inbound.fill("1", source, print, at_once)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_ignore_file_reads_the_same_however_it_was_saved(root, encoding, newline):
    (root / ".zeishignore").write_bytes(newline.join(["clé/", "*.log ", "!keep.log"]).encode(encoding))
    ignores = rules.read_ignores(root)
    assert [ignores(path) for path in ("clé/", "cle\u0301/", "a/b.log", "keep.log")] == [
        True,
        True,
        True,
        False,
    ]


async def test_an_unreadable_ignore_file_keeps_everything_out(host_files_of, root):
    (root / "a.csv").touch()
    (root / ".zeishignore").write_bytes("clé/".encode("cp1252"))
    host_files = await host_files_of(workspace="copy")
    assert not host_files.own.files
    assert "UTF-8" in host_files.trouble
    (root / ".zeishignore").unlink()
    await host_files.refresh()
    assert list(host_files.own.files) == ["a.csv"]


async def test_nothing_of_a_home_enters(host_files_of, tmp_path, monkeypatch):
    home = tmp_path / "outside"
    monkeypatch.setenv("HOME", str(home))
    (home / "taxes.csv").touch()
    host_files = await host_files_of(home)
    assert not host_files.own.files
    assert "home" in host_files.trouble
    for chosen in ("~", "/", "missing"):
        with pytest.raises(SettingsError, match="workspace_root"):
            await host_files_of(workspace_root=chosen)


@pytest.mark.parametrize("watched", [True, False])
async def test_the_list_of_files_follows_the_host(host_files_of, root, monkeypatch, watched):
    if not watched:
        monkeypatch.setattr(tree, "_remote_devices", lambda: {root.stat().st_dev})
    for name in ("a/deep/1", "b/deep/2"):
        (root / name).parent.mkdir(parents=True)
        (root / name).touch()
    host_files = await host_files_of(workspace="copy")
    assert host_files.own.is_stale() != watched
    for old, new in (("a", "c"), ("b", "a"), ("c", "b")):
        os.rename(root / old, root / new)
    await host_files.refresh()
    (root / "a/deep/2").write_text("more")
    await host_files.refresh()
    assert {path: entry.size for path, entry in host_files.own.files.items()} == {
        "a/deep/2": 4,
        "b/deep/1": 0,
    }


def test_only_the_large_folder_is_gated():
    paths = ["nb/a.py", "data/x.csv", *(f"data/images/{n}" for n in range(50_000))]
    folders = ["nb", "data", "data/images"]
    assert plan.gates(paths, folders, plan.Given(), "nb") == {"data/images"}
    assert not plan.gates(paths, folders, plan.Given(), "data/images")


@pytest.mark.parametrize(
    "path", ["nb/a", "nb/_root/a", "nb/_downloads/a", "a", "nb2/a", "_root/a", "nb/nb/a"]
)
def test_each_output_finds_its_way_back(tmp_path, path):
    layout = Layout(tmp_path, "nb", "study", broad=False)
    assert layout.place_of(layout.output_of(path)) == path


def test_what_counts_as_data():
    assert all(map(rules.is_data, ["a.csv", "d/A.PARQUET", "notes.txt", "scores.json", "x.csv.gz"]))
    obeyed = ["a.py", "a.ipynb", "a.pth", "a.pkl", "a.svg", "Makefile", "a.yaml", "requirements/dev.txt"]
    assert not any(map(rules.is_data, [*obeyed, "web/package.json", "CMakeLists.txt", "tsconfig.json"]))
