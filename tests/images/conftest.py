"""Homes for the image tests."""

import re
import shutil

import pytest
from images.making import entry, layer, layout, zeish_image

from zeish_kernel.base.home import Home
from zeish_kernel.images import linux, squashfs
from zeish_kernel.images.build import builder

BULK = (
    r"usr/local/lib/python[\d.]+/dist-packages/"
    r"(numpy|scipy|pandas|pyarrow|sklearn|scikit|plotly|matplotlib(?!_inline)|mpl_|fontTools|PIL|pillow"
    r"|debugpy|narwhals|contourpy|kiwisolver|joblib|cloudpickle|sympy|mpmath|seaborn|openpyxl)[^/]*"
    r"|usr/lib/git-core|usr/share/perl|usr/lib/[^/]+/(perl|gconv|libperl[^/]*)|usr/local/share|usr/share/zoneinfo"
)


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    """A home with nothing in it, which the command line uses too."""
    monkeypatch.setenv("ZEISH_HOME", str(tmp_path / "home"))
    return Home()


@pytest.fixture(scope="session")
def tiny(home, tmp_path_factory):
    """A layer with a static shell and no Python."""
    files = [entry("bin/busybox", linux.ensure(home).busybox.read_bytes(), mode=0o755)]
    files += [entry(f"bin/{name}", link="busybox") for name in ("sh", "ls", "wget")]
    files += [entry(name) for name in ("dev", "proc")] + [entry("tmp", mode=0o1777)]
    return layer(tmp_path_factory.mktemp("tiny") / "tiny.tar", *files)


@pytest.fixture(params=["bubblewrap", pytest.param("vm", marks=[pytest.mark.vm, pytest.mark.full])])
def each_builder(request, monkeypatch):
    monkeypatch.setenv("ZEISH_IMAGE_BUILDER", request.param)


@pytest.fixture(scope="session")
def slim(home, tmp_path_factory):
    """A layer with a shell, apt, and a Python with ipykernel: the default image less its bulk."""
    folder = tmp_path_factory.mktemp("slim")
    tree = squashfs.read(builder.ensure(home, "default").root, folder)
    for path, _ in list(tree.walk()):
        parent, _, name = path.rpartition("/")
        if re.fullmatch(BULK, path):
            del tree.get(parent).children[name]
    with (folder / "slim.tar").open("wb") as out:
        tree.write_tar(out)
    (folder / "base.pseudo").unlink()
    yield folder / "slim.tar"
    (folder / "slim.tar").unlink()


@pytest.fixture(scope="module")
def small_home(slim, tmp_path_factory):
    """Its default image is a small one."""
    folder = tmp_path_factory.mktemp("projects")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEISH_HOME", str(folder / "home"))
        zeish_image("build", "default", "--from", layout(folder / "oci", slim))
    yield Home(folder / "home")
    shutil.rmtree(folder)
