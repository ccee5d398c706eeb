"""Projects that list their packages for conda, pixi or uv."""

import json
import subprocess

import pytest
from images.making import serving, wheel

from zeish_kernel.base.progress import quiet
from zeish_kernel.cli import project as command
from zeish_kernel.errors import ImageError
from zeish_kernel.images import catalog, squashfs
from zeish_kernel.images.build.conda import PREFIX
from zeish_kernel.indexes.host import pips_own

ENVIRONMENT = """name: study
channels: [defaults]
dependencies:
  - python=3.12
  - jq
  - sel(osx): appnope
  - pip:
      - -r requirements.txt
variables: {MODE: 1.10}
"""
PIXI = """
[workspace]
channels = ["conda-forge"]
[dependencies]
python = "3.12.*"
[target.linux-64.dependencies]
jq = { version = ">= 1.6", channel = "conda-forge" }
[target.win-64.dependencies]
pywin32 = "*"
[feature.test.dependencies]
hypothesis = "*"
[pypi-dependencies]
six = "==1.16.0"
[activation.env]
DATA = "$PIXI_PROJECT_ROOT/data"
"""
SCM = """
[build-system]
requires = {requires}
build-backend = "{backend}"
[project]
name = "study"
dynamic = ["version"]
dependencies = ["needed @ file://{root}/needed.tar.gz"]
{tools}
"""


@pytest.fixture
def root(tmp_path):
    (tmp_path / "study/src/study").mkdir(parents=True)
    (tmp_path / "study/src/study/__init__.py").write_text("")
    return tmp_path / "study"


def plan(home, root):
    return command.plan(command.find(home, str(root)), "")


def build(home, root):
    """Its image, and the names of all the files in that."""
    command.build(project := command.find(home, str(root)), plan(home, root), "default", quiet)
    image = catalog.find(home, project.image)
    tree = squashfs.read(image.root, root.parent)
    (root.parent / "base.pseudo").unlink()
    return image, {path.rpartition("/")[2] for path, _ in tree.walk()}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_environment_file_is_read_as_people_save_it(empty_home, root, encoding):
    (root / "environment.yaml").write_text(ENVIRONMENT, encoding, newline="\r\n")
    wanted = plan(empty_home, root).conda
    assert (wanted.specs, wanted.pip) == (("python=3.12", "jq"), ("-r requirements.txt",))
    assert wanted.activation == ("export MODE=1.10",)


def test_pixis_default_environment_is_taken_and_a_lock_for_other_systems_is_not(empty_home, root):
    (root / "pixi.toml").write_text(PIXI)
    (root / "pixi.lock").write_text(
        "environments: {default: {packages: {osx-arm64: [conda: 'https://a.test/a']}}}"
    )
    wanted = plan(empty_home, root).conda
    assert (wanted.specs, wanted.pip) == (
        ("python *", "python 3.12.*", "conda-forge::jq >=1.6"),
        ("six==1.16.0",),
    )


def test_a_locks_pip_packages_come_from_where_it_says(empty_home, root):
    packages = [
        {"conda": "https://lock.test/forge/linux-64/python.conda", "sha256": "ab"},
        {"pypi": f"{pips_own()[1]}six.whl", "name": "six", "version": "1.15.0"},
        {"pypi": "https://own.corp/acme.whl", "name": "acme", "version": "1", "sha256": "cd"},
        {"pypi": "git+https://own.corp/r.git?subdirectory=py&rev=v1#0f0f", "name": "r", "version": "2"},
        {"pypi": "./", "name": "study"},
    ]
    platforms = [
        {"name": "gpu", "subdir": "linux-64", "virtual-packages": ["__cuda=12"]},
        {"name": "p1", "subdir": "linux-64"},
    ]
    environments = {"default": {"packages": {"gpu": [], "p1": packages}}}
    (root / "pixi.lock").write_text(
        json.dumps({"platforms": platforms, "environments": environments, "packages": packages})
    )
    wanted = plan(empty_home, root).conda
    assert wanted.locked == ("https://lock.test/forge/linux-64/python.conda#ab",)
    assert wanted.pip == (
        "six==1.15.0",
        "acme @ https://own.corp/acme.whl#sha256=cd",
        "r @ git+https://own.corp/r.git@0f0f#subdirectory=py",
        "-e ././",
    )


def test_a_private_index_is_never_taken_for_a_locks_main_one(empty_home, root):
    sources = {"a": "https://own.corp", "b": "https://own.corp", "six": pips_own()[0]}
    entries = (
        f'[[package]]\nname = "{name}"\nversion = "1"\nsource.registry = "{url}"\n'
        for name, url in sources.items()
    )
    (root / "uv.lock").write_text('requires-python = ">=3.10"\n' + "".join(entries))
    (root / ".python-version").write_text("3.11.9\n")
    wanted = plan(empty_home, root)
    assert (
        sorted(wanted.extra_indexes) == [("a", "1"), ("b", "1")] and str(wanted.python) == "==3.11.*,>=3.10"
    )


@pytest.mark.parametrize(
    "text",
    ["[", "- a", "dependencies: numpy", "dependencies: [[a]]", "dependencies: [&a [*a]]", "a: " + "[" * 9999],
)
def test_an_environment_file_that_cant_be_read_is_named(empty_home, root, text):
    (root / "environment.yml").write_text(text)
    with pytest.raises(ImageError, match=r"Can't read .*environment\.yml .*correct it"):
        plan(empty_home, root)


@pytest.mark.full
def test_a_notebook_runs_in_its_conda_environment(small_home, root, launch):
    (root / "environment.yml").write_text(ENVIRONMENT)
    (root / "requirements.txt").write_text("six==1.16.0")
    build(small_home, root)
    kernel = launch(cwd=root, env={"ZEISH_HOME": str(small_home.path)}, preload="false", memory="1G")
    kernel.run("import os, shutil, six, study, sys", timeout=600)
    facts = "sys.version_info[:2], six.__version__, shutil.which('jq'), os.environ['MODE'], os.environ['CONDA_PREFIX']"
    assert kernel.value(facts) == ((3, 12), "1.16.0", f"{PREFIX}/bin/jq", "1.10", PREFIX)


@pytest.mark.full
def test_pixis_manifest_and_then_a_lock_of_what_that_gave(small_home, root):
    (root / "pixi.toml").write_text(PIXI)
    image, names = build(small_home, root)
    assert {"jq", "six-1.16.0.dist-info"} <= names and "hypothesis" not in names
    assert (image.python, image.env["DATA"]) == (f"{PREFIX}/bin/python", f"{root}/data")

    tree = squashfs.read(image.root, root.parent)
    listed = tree.get(f"{PREFIX}/conda-meta").children
    records = [
        json.loads(tree.read(f"{PREFIX}/conda-meta/{name}")) for name in listed if name.endswith(".json")
    ]
    (root.parent / "base.pseudo").unlink()
    packages = [{"conda": each["url"], "sha256": each["sha256"]} for each in records if each["name"] != "jq"]
    packages.append({"pypi": f"{pips_own()[1]}six.whl", "name": "six", "version": "1.15.0"})
    lock = {"environments": {"default": {"packages": {"linux-64": packages}}}, "packages": packages}
    (root / "pixi.lock").write_text(json.dumps(lock))
    names = build(small_home, root)[1]
    assert "six-1.15.0.dist-info" in names and "jq" not in names


@pytest.mark.full
def test_a_lock_gets_its_python_and_its_extra_index(small_home, root, tmp_path, monkeypatch):
    (tmp_path / "site/T0ken/cpu/six").mkdir(parents=True)
    wheel(tmp_path / "site/T0ken/cpu/six", "six", version="1.16.0+cpu")
    with serving(tmp_path / "site") as site:
        monkeypatch.setenv("PIP_FIND_LINKS", extra := f"{site.url}/T0ken/cpu/")
        declared = 'name = "study"\nversion = "1"\n'
        (root / "pyproject.toml").write_text(
            f'[project]\n{declared}requires-python = "==3.12.*"\ndependencies = ["six", "idna"]\n'
            f'[[tool.uv.index]]\nname = "cpu"\nurl = "{extra}"\nexplicit = true\n'
        )
        lock = 'version = 1\nrequires-python = "==3.12.*"\n'
        for name, version, url in (
            ("idna", "3.7", "https://index.invalid/simple"),
            ("six", "1.16.0+cpu", extra),
        ):
            lock += (
                f'[[package]]\nname = "{name}"\nversion = "{version}"\nsource = {{ registry = "{url}" }}\n'
            )
        lock += f'[[package]]\n{declared}source = {{ virtual = "." }}\n'
        lock += 'dependencies = [{ name = "idna" }, { name = "six" }]'
        (root / "uv.lock").write_text(lock)
        image, names = build(small_home, root)
    assert {"six-1.16.0+cpu.dist-info", "idna-3.7.dist-info", "python3.12"} <= names
    assert image.python == f"{PREFIX}/bin/python" and "/T0ken/cpu/six/" in site.paths


@pytest.mark.full
@pytest.mark.parametrize(
    ("requires", "backend", "tools"),
    [
        (["setuptools", "setuptools-scm"], "setuptools.build_meta", "[tool.setuptools_scm]"),
        (
            ["hatchling", "hatch-vcs"],
            "hatchling.build",
            '[tool.hatch]\nversion.source = "vcs"\nmetadata.allow-direct-references = true',
        ),
    ],
)
def test_only_the_projects_own_version_is_made_up(small_home, root, tmp_path, requires, backend, tools):
    (needed := tmp_path / "needed-2.5").mkdir()
    (needed / "PKG-INFO").write_text("Metadata-Version: 2.1\nName: needed\nVersion: 2.5\n")
    (needed / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["setuptools", "setuptools-scm"]\n'
        '[project]\nname = "needed"\ndynamic = ["version"]\n[tool.setuptools_scm]\n'
    )
    subprocess.run(["tar", "-czf", root / "needed.tar.gz", "-C", tmp_path, needed.name], check=True)
    text = SCM.format(requires=json.dumps(requires), backend=backend, tools=tools, root=root)
    (root / "pyproject.toml").write_text(text)
    assert {"study-0.dist-info", "needed-2.5.dist-info"} <= build(small_home, root)[1]
