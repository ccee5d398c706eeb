"""The host's rules, with no machine: what enters, and what a lying guest can make it write."""

import os
import stat

import pytest
from workspace.plain_guest import files_under, tree_of

from zeish_guest.workspace.tree import Tree
from zeish_kernel.errors import GuestError, SettingsError
from zeish_kernel.workspace import inbound, rules
from zeish_kernel.workspace.entries import Entry
from zeish_kernel.workspace.layout import Layout

MODES = ["copy", "add", "sync", "direct"]


async def offer(kernel, names, size=1, content=b"x", **lists):
    """The guest says that it has written these files, with this size, and sends this content for each."""

    def changes(data, blobs):
        data |= {"changes": [[name, stat.S_IFREG | 0o4777, size, 5, "", ""] for name in names], **lists}

    def read(data, blobs):
        blobs[:] = [content] * len(data["pieces"])
        data["pieces"] = [[0, "end"]] * len(blobs)

    kernel.guest.lies = {"changes": changes, "read": read}
    return await kernel.sync()


@pytest.mark.parametrize("mode", MODES)
async def test_bad_names_write_nothing(plain_kernel, root, tmp_path, mode):
    names = ["../outside/a.csv", f"{tmp_path}/outside/a.csv", "a/../../b.csv", ".git/hooks/x", "a//b.csv", ""]
    names += [
        "zeish.toml",
        "sub/ZEISH.toml",
        ".zeishignore",
        ".GIT/config",
        "zeish-out/b/a.py",
        ".zeish/notebook",
    ]
    names += ["a\x1b[2J.csv", "a\0.csv", "\udcff.csv", "a/" * 99 + "b", "n" * 300 + ".csv"]
    said = await offer(await plain_kernel(workspace=mode), names)
    assert not files_under(root) | files_under(tmp_path / "outside")
    assert "Not copied out" in said and "\x1b" not in said


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "link", ["zeish-out", "zeish-out/nb", "zeish-out/nb/sub", "zeish-out/nb/sub/a.py", "sub", "sub/a.py"]
)
async def test_a_link_is_not_followed(plain_kernel, root, tmp_path, link, mode):
    (tmp_path / "outside/a.py").write_text("mine")
    (root / link).parent.mkdir(parents=True, exist_ok=True)
    (root / link).symlink_to(tmp_path / ("outside/a.py" if link.endswith("py") else "outside"))
    kernel = await plain_kernel(workspace=mode)
    assert not files_under(kernel.here)
    await offer(kernel, ["sub/a.py"])
    assert tree_of(tmp_path / "outside") == {"a.py": b"mine"}


async def test_more_than_was_offered_is_refused_and_no_file_is_a_program(plain_kernel, root):
    kernel = await plain_kernel(workspace="direct")
    with pytest.raises(GuestError):
        await offer(kernel, ["a.csv"], content=b"xx")
    assert not files_under(root)
    await offer(kernel, ["a.csv"])
    assert not (root / "a.csv").stat().st_mode & 0o7113


@pytest.mark.parametrize("mode", MODES)
async def test_empty_files_spend_the_quota_across_kernels(plain_kernel, root, mode):
    for batch in "xy":
        kernel = await plain_kernel(workspace=mode, workspace_quota="1M")
        said = await kernel.write(*(f"{batch}{n}.png" for n in range(200)), content=b"")
    assert 250 <= len(files_under(root)) <= 256
    assert "workspace_quota" in said and not kernel.is_out


async def test_a_guest_gets_only_what_may_enter_whatever_it_names(plain_kernel, root, tmp_path):
    for path in (root / ".env", tmp_path / "outside/a"):
        path.write_text("secret")
    (root / "inner").symlink_to(root / ".env")
    await (await plain_kernel(notebook="p.ipynb", workspace="copy")).write("secret.csv")
    host = (kernel := await plain_kernel()).workspace.host
    for path in (".env", "inner", "../outside/a", "zeish-out/p/secret.csv", "secret.csv"):
        entry = host.project.own.get(path) or host.project.own["zeish-out/p/secret.csv"]
        assert not host.find(path, entry.version)
        await offer(kernel, ["a.csv"], 6, b"public", lazy=[["a.csv", path, entry.version, 6]])
        assert (root / "a.csv").read_text() == "public"


async def test_credentials_and_hidden_files_enter_only_if_the_user_admits_them(plain_kernel, root):
    private = {
        ".env",
        "credentials.json",
        "conf/kaggle.json",
        "id_ed25519",
        "tls/server.key",
        ".aws/config",
        ".aws/sso",
    }
    plain = {"z/.zattrs", "id_ed25519.pub", "tokens.json", "secret_santa.csv", "secrets.py", "keys.csv"}
    for name in private | plain:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    (root / "zeish.toml").write_text('workspace_admit = ["*"]\ngit = true\nworkspace = "direct"')
    kernel = await plain_kernel()
    assert files_under(kernel.here) == {*plain, "zeish.toml"}
    assert (kernel.settings.git, kernel.settings.workspace) == (False, "add")
    assert "conf/kaggle.json stays outside" in await kernel.workspace.explain(
        "No such file: 'conf/kaggle.json'"
    )
    assert not await kernel.workspace.explain("No such file: 'other.json'")
    admitted = await plain_kernel(workspace_admit=[".env", "kaggle.json", ".aws/config"])
    assert files_under(admitted.here) - files_under(kernel.here) == {
        ".env",
        "conf/kaggle.json",
        ".aws/config",
    }


async def test_an_undo_brings_an_earlier_version_back_only_at_its_own_path(plain_kernel, root):
    (root / "a.csv").write_text("import os")
    kernel = await plain_kernel(workspace="sync")
    users = kernel.project.view["a.csv"].version
    await kernel.write("a.csv", "conftest.py")
    with (replica := kernel.guest.replica).lock:
        replica.agree({"versions": {"conftest.py": users}, "as": "base", "facts": {}})
    await kernel.restore(kernel.snapshot())
    assert not (root / "conftest.py").exists()


def test_a_copy_of_a_credential_is_one_too():
    copies = (
        "credentials.json~|credentials.json.bak|a/#.env#|kaggle (1).json|key.pem~|credentials-Copy1.json|id_rsa.old"
        "|kaggle - Copy.json|kaggle copy 2.json|kaggle.json.1|secrets.prod.yaml|credentials2.json|secrets_old/a.csv"
        "|kaggle - Copy (2).json|kaggle (copy).json|Copy of kaggle.json|kaggle.json.~1~|a.pem.bak2|a.pem.bak-20240131"
    )
    others = "secretary.json|data (1).csv|secrets_of_trees.csv|keys.csv~|z.zarr/0.0|run_1/a.csv|monkey.old"
    others += "|#1.csv|-1.csv|(1).jpg|_tmp.csv|token_12.json"
    assert [name for name in copies.split("|") if not rules.is_private(name)] == []
    assert [name for name in others.split("|") if rules.is_private(name)] == []


async def test_sync_writes_nothing_where_nothing_enters_from(plain_kernel, root):
    (root / "env").mkdir()
    (root / "env/pyvenv.cfg").touch()
    (root / ".zeishignore").write_text("private/\n")
    names = {"env/a.txt", "private/new/a.csv"}
    await (await plain_kernel(workspace="sync")).write(*names, "new/deep/a.csv")
    assert files_under(root / "zeish-out/nb") == names
    assert (root / "new/deep/a.csv").exists()


async def test_direct_cannot_move_the_root(plain_kernel, root):
    (root / "nb").mkdir()
    kernel = await plain_kernel(root / "nb", workspace="direct")
    await kernel.write("pyproject.toml", "../other/pyproject.toml")
    assert kernel.held().keys() == {"nb/pyproject.toml"}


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


async def test_an_unreadable_ignore_file_keeps_everything_out(plain_kernel, root):
    (root / "a.csv").touch()
    (root / ".zeishignore").write_bytes("clé/".encode("cp1252"))
    kernel = await plain_kernel()
    assert not files_under(kernel.here) and "UTF-8" in kernel.first
    (root / ".zeishignore").unlink()
    await kernel.sync()
    assert files_under(kernel.here) == {"a.csv"}


async def test_nothing_of_a_home_enters_or_lands_there(plain_kernel, tmp_path, monkeypatch):
    home = tmp_path / "outside"
    monkeypatch.setenv("HOME", str(home))
    (home / "taxes.csv").touch()
    kernel = await plain_kernel(home, workspace="direct")
    assert not files_under(kernel.here) and "home" in kernel.first
    await kernel.write("a.csv")
    assert files_under(home) == {"taxes.csv", "zeish-out/nb/a.csv"}
    for chosen in ("~", "/", "missing"):
        with pytest.raises(SettingsError, match="workspace_root"):
            await plain_kernel(workspace_root=chosen)


@pytest.mark.parametrize("watched", [True, False])
def test_a_listing_follows_its_folder(root, watched):
    for name in ("a/deep/1", "b/deep/2"):
        (root / name).parent.mkdir(parents=True)
        (root / name).touch()
    tree = Tree(
        str(root), lambda path, status, log: status.st_size if stat.S_ISREG(status.st_mode) else "folder"
    )
    if not watched:
        tree.close()
    tree.refresh()
    assert tree.is_stale() != watched
    for old, new in (("a", "c"), ("b", "a"), ("c", "b")):
        os.rename(root / old, root / new)
    tree.walk_if_blind()
    tree.refresh()
    (root / "a/deep/2").write_text("more")
    tree.walk_if_blind()
    assert tree.refresh() == {"a/deep/2": 0}
    assert {path: size for path, size in tree.entries.items() if size != "folder"} == {
        "a/deep/2": 4,
        "b/deep/1": 0,
    }
    tree.close()


def test_only_the_large_folder_is_gated():
    new = dict.fromkeys(
        ["nb/a.py", "data/x.csv", *(f"data/images/{n}" for n in range(50_000))], Entry(stat.S_IFREG)
    )
    new |= dict.fromkeys(["nb", "data", "data/images"], Entry(stat.S_IFDIR))
    assert inbound.gates(new, "nb") == {"data/images"}
    assert not inbound.gates(new, "data/images")


@pytest.mark.parametrize(
    "path", ["nb/a", "nb/_root/a", "nb/_downloads/a", "a", "nb2/a", "_root/a", "nb/nb/a"]
)
def test_each_output_finds_its_way_back(tmp_path, path):
    layout = Layout(tmp_path, "nb", "study", broad=False)
    assert layout.place_of(layout.output_of(path)) == path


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


async def test_a_copy_of_a_file_of_the_hosts_spends_the_quota(plain_kernel, root):
    (root / "big.csv").write_bytes(bytes(900_000))
    kernel = await plain_kernel(workspace_quota="1M")
    names, version = [f"{name}.png" for name in "abcd"], kernel.project.own["big.csv"].version
    await offer(kernel, names, 0, b"", lazy=[[name, "big.csv", version, 0] for name in names])
    assert [(root / name).stat().st_size for name in names] == [0] * 4
