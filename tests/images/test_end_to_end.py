"""An image built with every option, on top of another of ours, and a kernel that runs in it."""

import shutil
import sys
from contextlib import contextmanager

import pytest
from images.making import entry, layer, layout, tool, wheel, zeish_image
from notebook_kernel import NotebookKernel

from zeish_kernel.base.home import Home
from zeish_kernel.images import catalog, linux, squashfs

pytestmark = pytest.mark.full

MODULES = ("by_option", "by_file", "needed", "mirrored", "local")


@pytest.fixture(scope="module")
def built(home, slim, tmp_path_factory):
    """A home of its own, which holds the images `first` and `second`."""
    folder = tmp_path_factory.mktemp("built")
    own = Home(folder / "home")
    (own.folder() / "linux").symlink_to(linux.ensure(home).vmlinux.parent.parent)
    (index := folder / "wheels").mkdir()
    for name in ("by_option", "needed", "mirrored"):
        wheel(index, name)
    wheel(index, "by_file", "needed")
    (folder / "requirements.txt").write_text("by_file\n")
    tool(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    shutil.unpack_archive(wheel(index, "mirrored"), next(folder.glob("env/lib/*/site-packages")), "zip")
    users = layer(
        folder / "users.tar",
        entry("etc/passwd", b"root:x:0:0::/root:\nada:x:1000:100::/home/ada:\n"),
        entry("home/ada", uid=1000, gid=100),
    )
    settings = ("--config.env=GREETING=hello", "--config.workingdir=/srv/app", "--config.user=ada")
    base = layout(folder / "oci", slim, users, config=settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEISH_HOME", str(own.path))
        # The base lacks cloudpickle, which has to come from the host's real index.
        zeish_image("build", "first", "--from", base, "--apt", "hello", "--run", "hello -g $GREETING > here")
        patch.setenv("PIP_NO_INDEX", "1")
        patch.setenv("PIP_FIND_LINKS", str(index))
        patch.setenv("VIRTUAL_ENV", str(folder / "env"))
        options = ("--pip", "by_option", wheel(folder, "local"), "-r", folder / "requirements.txt")
        zeish_image("build", "second", "--from", "first", "--from-env", *options)
    yield own
    shutil.rmtree(folder)


def test_the_image_holds_what_was_asked_and_nothing_of_the_build(built, tmp_path):
    image = catalog.find(built, "second")
    assert (image.env["GREETING"], image.workdir, image.user) == ("hello", "/srv/app", "ada")
    assert not any("proxy" in name.lower() or ".build" in value for name, value in image.env.items())
    tree = squashfs.read(image.root, tmp_path)
    assert tree.read("srv/app/here") == b"hello\n"
    assert tree.get("home/ada").uid == 1000
    assert not tree.get("dev").children
    compiled = {path.rpartition("/")[2].split(".")[0] for path, _ in tree.walk() if path.endswith(".pyc")}
    assert {"cloudpickle", *MODULES} <= compiled
    assert not any(path.is_dir() for path in built.folder("images", "scratch").iterdir())
    (tmp_path / "base.pseudo").unlink()


DOCKERFILE = """FROM first
USER root
RUN apt-get purge --yes --auto-remove 'python3*' && rm -rf /usr/local/lib/python3* && ! command -v python3
ARG WHO
RUN useradd -m $WHO
USER $WHO
WORKDIR /home/$WHO/app
COPY --chown=$WHO Dockerfile .
RUN id -un > made
"""


@pytest.mark.vm
def test_a_dockerfile_with_no_python_runs_a_kernel_and_is_built_once(built, tmp_path, monkeypatch):
    monkeypatch.setenv("ZEISH_HOME", str(built.path))
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    for name in ("third", "again"):
        zeish_image("build", name, "--dockerfile", tmp_path / "Dockerfile", "--build-arg", "WHO=bob")
    assert catalog.find(built, "third").id == catalog.find(built, "again").id
    with started(built, tmp_path, image="third") as kernel:
        kernel.run("import pathlib; app = pathlib.Path.home() / 'app'")
        assert kernel.value("[file.owner() for file in (app, *app.iterdir())]") == ["bob"] * 3
        assert kernel.value("(app / 'made').read_text()") == "bob\n"


def test_what_a_build_adds_to_a_users_packages_is_that_users(built, tmp_path, monkeypatch):
    monkeypatch.setenv("ZEISH_HOME", str(built.path))
    script = "cd /usr/local/lib/python3*/dist-packages; chown ada . /srv/app; touch added.py"
    zeish_image("build", "owned", "--from", "first", "--run", script)
    tree = squashfs.read(catalog.find(built, "owned").root, tmp_path)
    owners = [node.uid for path, node in tree.walk() if "/added." in path]
    assert (owners, tree.get("srv/app").uid, tree.get("srv/app/here").uid) == ([1000, 1000], 1000, 0)
    (tmp_path / "base.pseudo").unlink()


@contextmanager
def started(built, tmp_path, **settings):
    """The shared fixture would first warm the default image's template, which this has no use for."""
    settings = {"autosnapshot": "off", **settings}
    kernel = NotebookKernel(tmp_path, "test.ipynb", {"ZEISH_HOME": str(built.path)}, settings, {})
    try:
        yield kernel.start()
    finally:
        kernel.stop()


@pytest.fixture
def kernel(built, tmp_path):
    with started(built, tmp_path, image="second", preload="pandas") as kernel:
        yield kernel


@pytest.mark.vm
def test_a_kernel_runs_in_it(kernel):
    assert "goes without `import pandas`" in kernel.run(f"import os, {', '.join(MODULES)}").stderr
    assert kernel.value("os.getuid(), os.getgid(), os.environ['GREETING']") == (1000, 100, "hello")
    assert kernel.run("!hello -g hi").stdout.strip() == "hi"
    # A .pyc counts only if the time in it is the source's, to the second.
    stamp = "int.from_bytes(open(local.__spec__.cached, 'rb').read()[8:12], 'little')"
    assert kernel.value(f"{stamp} - int(os.stat(local.__file__).st_mtime)") == 0
