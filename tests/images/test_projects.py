"""A project's environment: which files it is built from, what a kernel is told, and what a guest may ask to keep."""

from types import SimpleNamespace

import pytest
from images.making import wheel

from zeish_kernel import settings
from zeish_kernel.base.fields import Fields
from zeish_kernel.base.progress import quiet
from zeish_kernel.cli import project as command
from zeish_kernel.errors import ImageError, RequestRefused
from zeish_kernel.images import catalog, squashfs
from zeish_kernel.kernel import environment
from zeish_kernel.magics import Magics, keep

PYPROJECT = '[project]\nname = "study"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["six"]\n'
LOCK = """version = 1
requires-python = ">=3.11"

[[package]]
name = "six"
version = "1.15.0"
source = { registry = "https://index.invalid/simple" }
wheels = [{ url = "https://index.invalid/six-1.15.0-py2.py3-none-any.whl", hash = "sha256:SIX" }]

[[package]]
name = "study"
version = "1"
source = { virtual = "." }
dependencies = [{ name = "six" }]
""".replace("SIX", "8b74bedcbbbaca38ff6d7491d76f2b06b3592611af620f8426e82dddb04a5ced")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "study/src").mkdir(parents=True)
    (tmp_path / "study/src/study.py").write_text("")
    return tmp_path / "study"


def build(home, root):
    project = command.find(home, str(root))
    command.build(project, command.plan(project, ""), "default", quiet)
    return project


def told(home, folder, **arguments):
    chosen, notices = settings.load(folder, arguments=arguments), []
    environment.choose(home, folder, chosen, notices.append)
    return chosen.image, "\n".join(notices)


def installed(home, project, scratch):
    """The names in its image's site-packages, and the folders that it imports from."""
    tree = squashfs.read(catalog.find(home, project.image).root, scratch)
    site = next(path for path, _ in tree.walk() if path.endswith("/zeish-project.pth"))
    assert [path for path, _ in tree.walk() if f"/{path}".startswith(f"{project.root}/")] == [
        f"{project.root}/src"[1:]
    ]
    found = set(tree.get(site.rpartition("/")[0]).children), tree.read(site).decode().split()
    (scratch / "base.pseudo").unlink()
    return found


@pytest.mark.full
def test_a_lock_gives_its_versions_from_the_users_own_index(small_home, root, tmp_path):
    (root / "pyproject.toml").write_text(PYPROJECT)
    others = "".join(
        f'{{ url = "https://index.invalid/six-1.15.0-{n}-py3-none-any.whl", hash = "sha256:{n:064}" }}, '
        for n in range(2000)
    )
    (root / "uv.lock").write_text(LOCK.replace("wheels = [", f"wheels = [{others}"))
    names, paths = installed(small_home, build(small_home, root), tmp_path)
    assert "six-1.15.0.dist-info" in names and not any(name.startswith("uv") for name in names)
    assert paths == [str(root / "src"), str(root)]
    (root / "uv.lock").write_text(LOCK.replace("8b74", "0000"))
    with pytest.raises(ImageError, match=r"(?s)Expected sha256 0000.*check uv\.lock"):
        build(small_home, root)


@pytest.mark.full
def test_requirements_as_saved_on_windows_and_the_hints_around_a_build(small_home, root, tmp_path):
    (root / "requirements.txt").write_bytes(f"# größer\r\n./{wheel(root, 'local').name}\r\n".encode("utf-16"))
    image, hint = told(small_home, root)
    assert image == "default" and f"zeish install --project {root}" in hint and "\n" not in hint
    assert told(small_home, root, workspace="none") == ("default", "")
    project = build(small_home, root)
    assert "local.py" in installed(small_home, project, tmp_path)[0]
    assert told(small_home, root / "src") == (project.image, "")
    assert told(small_home, root, image="another") == ("another", "")

    (root / "requirements.txt").write_text("./missing-1-py3-none-any.whl\n")
    assert "requirements.txt changed" in told(small_home, root)[1]
    before = catalog.find(small_home, project.image)
    with pytest.raises(ImageError, match=r"(?s)missing.*check requirements\.txt"):
        build(small_home, root)
    assert catalog.find(small_home, project.image) == before
    assert "requirements.txt changed" in told(small_home, root)[1]


def test_a_build_is_given_code_but_no_secret_or_data(empty_home, root):
    (root / "pyproject.toml").write_text(PYPROJECT)
    (root / ".zeishignore").write_text("private.py\n")
    for name in (".env", "private.py", "table.csv", "study.ipynb", "README.md", "src/VERSION.txt"):
        (root / name).write_text("text")
    (root / "linked.py").symlink_to(root / ".env")
    plan = command.plan(command.find(empty_home, str(root / "src")), "..")
    assert sorted(plan.files) == ["README.md", "pyproject.toml", "src/VERSION.txt", "src/study.py"]
    assert (plan.dependencies, plan.is_package) == (("six",), False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.ruff]", "declares a project"),
        ("[project", "correct it"),
        ('[project]\ndependencies = "six"', "give a list"),
    ],
)
def test_a_project_that_cant_be_read_is_refused(empty_home, root, text, message):
    (root / "pyproject.toml").write_text(text)
    with pytest.raises(ImageError, match=message):
        command.plan(command.find(empty_home, str(root)), "")


@pytest.mark.full
def test_a_home_with_the_older_default_image_is_told_once(small_home, root):
    assert told(small_home, root)[1] == ""
    next((small_home.path / "images").glob("default-recipe-*")).unlink()
    assert "zeish image build default" in told(small_home, root)[1]
    assert told(small_home, root)[1] == ""


def test_a_guest_can_keep_only_names_and_versions():
    assert keep.checked(["Ruamel_Yaml==0.18.6", "torch==2.9.0+cpu"]) == {
        "ruamel-yaml": "0.18.6",
        "torch": "2.9.0+cpu",
    }
    for pin in (
        "x",
        "x==",
        "-e==1",
        "./x==1",
        "x==1 --pre",
        "x==1\n",
        "x[a]==1",
        "x @ file:///x==1",
        "x==1.whl",
        "x==1;",
    ):
        with pytest.raises(RequestRefused, match="no package's name"):
            keep.checked([pin])
    with pytest.raises(RequestRefused, match="at most"):
        keep.checked(["x==1"] * (keep.MOST_PACKAGES + 1))


@pytest.mark.full
async def test_keeping_again_drops_only_what_this_machine_has_uninstalled(small_home, root, monkeypatch):
    project, kept = command.find(small_home, str(root)), {}
    monkeypatch.setattr(project, "kept", lambda plain: dict(kept))
    monkeypatch.setattr(project, "kept_image", "default")

    async def build(project, plain, wanted, session):
        kept.clear()
        kept.update(wanted)

    monkeypatch.setattr(keep, "_build", build)
    runtime = SimpleNamespace(project=project, home=small_home, settings=settings.load(root), may_keep=True)
    machine = SimpleNamespace(platform=SimpleNamespace(image="another"))
    magics, session = Magics(), SimpleNamespace(runtime=runtime, machine=machine)

    async def keep_with(*names):
        added = [f"{name}==1" for name in names]
        await keep.keep(
            magics, session, Fields({"added": added, "present": list(names), "from_elsewhere": []})
        )
        return sorted(kept)

    assert await keep_with("a", "b") == ["a", "b"]
    kept["by-another-kernel"] = "1"
    assert await keep_with("a") == ["a", "by-another-kernel"]
