import os

import pytest

from zeish_kernel import settings
from zeish_kernel.base.sizes import host_memory
from zeish_kernel.errors import SettingsError
from zeish_kernel.machine import choice
from zeish_kernel.settings import sources
from zeish_kernel.store.records import Vmm

GIB = 1 << 30


@pytest.fixture(autouse=True)
def user_file(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("ZEISH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    sources.user_file().parent.mkdir(parents=True)
    return sources.user_file()


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project" / ".git").mkdir(parents=True)
    (tmp_path / "project" / "notebooks").mkdir()
    return tmp_path / "project"


def test_each_source_beats_the_ones_below(project, user_file, monkeypatch):
    def memory(**sources):
        return settings.load(project / "notebooks", defaults={"memory": "1G"}, **sources).memory / GIB

    assert memory() == 1
    user_file.write_text('memory = "2G"')
    assert memory() == 2
    (project / "zeish.toml").write_text('memory = "3G"')
    assert memory() == 3
    assert memory(spec={"memory": "4G"}) == 4
    monkeypatch.setenv("ZEISH_MEMORY", "5G")
    assert memory(spec={"memory": "4G"}) == 5
    assert memory(spec={"memory": "4G"}, arguments={"memory": "6G"}) == 6


@pytest.mark.parametrize("text", ["2g", "2 GiB", "2048M", "2GB", " 2.0 gb ", "2Gi"])
def test_sizes_as_people_type_them(project, text):
    assert settings.load(project, arguments={"memory": text}).memory == 2 * GIB


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(project, encoding):
    (project / "zeish.toml").write_bytes('# größer\r\nmemory = "3G"\r\nvcpus = 2\r\n'.encode(encoding))
    chosen = settings.load(project)
    assert (chosen.memory, chosen.vcpus) == (3 * GIB, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('memroy = "2G"', "`memroy` is no setting: did you mean `memory`"),
        ("memory = 2G", "can't be read as TOML .*line 1"),
        pytest.param("vcpus = " + "9" * 5000, "over 64 bits", id="a long number"),
        pytest.param("vcpus = 0x" + "f" * 5000, "over 64 bits", id="a long hex number"),
        pytest.param(f'memory = "{"9" * 5000}G"', "`memory` can't be", id="a long size"),
        pytest.param("envs = " + "[" * 9000, "nests more than", id="a deep list"),
        pytest.param(f"envs = '[\"a\", {'[' * 9000}'", "`envs` can't be", id="a deep list in a text"),
        pytest.param("a." * 30_000 + "a = 1", "nests more than", id="a deep key"),
        pytest.param("#" * 70_000, "limit of 64 KiB", id="a large file"),
        ('"\\u001b[2J\\nrow" = 1', r"`\\x1b\[2J\\nrow` is no setting"),
        ("memory = 2048", "`memory` can't be 2048: give a size with its unit"),
        ('memory = "1M"', "from 256 MiB"),
        ("vcpus = 0", "from 1 to 32"),
        ('workspace = "mount"', "use add, copy, sync, direct or none"),
        ('vmm = "xen"', "`vmm` can't be 'xen': use auto, firecracker.* or qemu"),
        ('envs = ["A B"]', "NAME=value"),
        ('network = ["none", "internet"]', "stands alone"),
    ],
)
def test_a_mistake_is_named_with_its_file(project, text, message):
    (project / "zeish.toml").write_text(text)
    with pytest.raises(SettingsError, match=message) as caught:
        settings.load(project)
    assert str(project / "zeish.toml") in str(caught.value)


@pytest.mark.parametrize("separator", ["\u2028", "\u2029", "\x85"])
def test_a_comment_ends_only_with_its_line(project, separator):
    (project / "zeish.toml").write_text(f"# a note{separator}vcpus = 7\n")
    assert settings.load(project).vcpus is None


def test_a_project_can_narrow_access_but_not_widen_it(project, user_file):
    user_file.write_text('network = "none"\nvmm = "firecracker"')
    wider = {
        "network": '"internet"',
        "vmm": '"qemu"',
        "workspace": '"sync"',
        "workspace_root": '"/etc"',
        "envs": '["AWS_SECRET_ACCESS_KEY"]',
        "outputs": '"trusted"',
        "snapshot_scope": '"theirs"',
        "snapshot": '"abcdef"',
        "ray_address": '"elsewhere:1"',
    }
    before, warnings = settings.load(project).trait_values(), []
    (project / "zeish.toml").write_text("\n".join(f"{name} = {value}" for name, value in wider.items()))
    assert settings.load(project, warn=warnings.append).trait_values() == before
    assert [warning.split("`")[1] for warning in warnings] == list(wider)

    (project / "zeish.toml").write_text('workspace = "none"\nmagics = false\nenvs = ["MODE=fast"]')
    chosen = settings.load(project)
    assert (chosen.workspace, chosen.magics, chosen.envs) == ("none", False, ("MODE=fast",))


def test_a_project_can_demand_the_strictest_driver(project):
    (project / "zeish.toml").write_text('vmm = "firecracker"')
    assert settings.load(project).vmm == "firecracker"


def test_a_file_in_the_output_folder_is_no_source(project):
    (out := project / "zeish-out" / "nb").mkdir(parents=True)
    (out / "zeish.toml").write_text('memory = "9G"')
    assert settings.load(out).memory is None


def test_auto_is_a_stable_share_within_what_the_vmm_holds(project):
    memory, vcpus = choice.size(settings.load(project), Vmm("qemu", "7.2.0", "7.2", "", ""))
    assert (
        memory.bit_count() == 1 and host_memory() / 4 < memory <= max(GIB, host_memory() / 2) and vcpus >= 1
    )
    assert choice.size(settings.load(project), Vmm("firecracker", "1.12.1", "7.0.0", "", ""))[0] <= 3 * GIB


@pytest.mark.parametrize(
    ("users", "projects", "result"),
    [("sync", "add", "add"), ("add", "copy", "copy"), ("add", "sync", "add"), ("copy", "add", "copy")],
)
def test_a_project_can_only_make_the_workspace_stricter(project, user_file, users, projects, result):
    user_file.write_text(f'workspace = "{users}"')
    (project / "zeish.toml").write_text(f'workspace = "{projects}"')
    assert settings.load(project, warn=lambda text: None).workspace == result


def test_only_the_user_grants_data_and_an_env_file_and_can_to_one_project(project, user_file, tmp_path):
    grant = 'data_folders = ["/mnt/data"]\nenv_file = ".env"\n'
    (project / ".env").write_text("WORD=mine")
    (project / "zeish.toml").write_text(grant)
    chosen = settings.load(project, warn=(warnings := []).append)
    assert (chosen.data_folders, chosen.envs) == ((), ())
    assert "data_folders" in "".join(warnings) and "env_file" in "".join(warnings)

    user_file.write_text(f'[projects."{project}/"]\n{grant}')
    chosen = settings.load(project / "notebooks")
    assert (chosen.data_folders, chosen.envs) == (("/mnt/data",), ("WORD=mine",))
    assert settings.load(tmp_path / "project-2").data_folders == ()
    user_file.write_text(f"[projects.study]\n{grant}")
    with pytest.raises(SettingsError, match="whole path in quotes"):
        settings.load(project)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ('"no"', False),
        ("[]", False),
        ('["a.b", " c", "a.b"]', ("a.b", "c")),
        ('"sklearn, torch"', ("sklearn", "torch")),
    ],
)
def test_a_project_may_list_what_to_preload(project, typed, meant):
    (project / "zeish.toml").write_text(f"preload = {typed}")
    assert settings.load(project).preload == meant


@pytest.mark.parametrize("typed", ["scikit-learn", "os'); print('", 3, [f"m{n}" for n in range(65)]])
def test_only_modules_are_preloaded(typed):
    with pytest.raises(SettingsError, match="as `import` names them"):
        settings.Settings(preload=typed)


def test_a_project_has_no_say_in_spares_or_the_stores_limit(project):
    (project / "zeish.toml").write_text('spares = 16\nstore_limit = "1M"')
    chosen = settings.load(project, warn=(notes := []).append)
    assert (chosen.spares, chosen.store_limit, len(notes)) == (1, None, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "# mine\r\nmemory = '3G'",
        "[zeish]\nmemory = '3G' # mine\n",
        "memory = '3G' # mine\n[projects.'PROJECT']\nworkspace = 'copy'\n[projects.'/other']\nvcpus = 2\n",
        "[zeish] # mine\nmemory = '3G'\n[zeish.projects.'/other']\nvcpus = 2\n",
    ],
)
def test_a_grant_changes_only_its_project_and_keeps_the_users_file(
    project, user_file, tmp_path, text, encoding
):
    if text:
        user_file.write_bytes(text.replace("PROJECT", str(project)).encode(encoding))
    sources.set_for_project(project, "workspace", "direct")
    assert (settings.load(project).workspace, settings.load(tmp_path).workspace) == ("direct", "add")
    assert not text or (settings.load(project).memory == 3 << 30 and "# mine" in user_file.read_text())
