"""An image built with every option, on top of another of ours, and a kernel that runs in it."""

import shutil
import sys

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


@pytest.fixture
def kernel(built, tmp_path):
    """The shared fixture would first warm the default image's template, which this has no use for."""
    settings = {"image": "second", "autosnapshot": "off", "preload": "pandas"}
    kernel = NotebookKernel(tmp_path, "test.ipynb", {"ZEISH_HOME": str(built.path)}, settings, {})
    try:
        yield kernel.start()
    finally:
        kernel.stop()


@pytest.mark.vm
def test_a_kernel_runs_in_it(kernel):
    assert "goes without `import pandas`" in kernel.run(f"import os, {', '.join(MODULES)}").stderr
    assert kernel.value("os.getuid(), os.getgid(), os.environ['GREETING']") == (1000, 100, "hello")
    assert kernel.run("!hello -g hi").stdout.strip() == "hi"
    # A .pyc counts only if the time in it is the source's, to the second.
    stamp = "int.from_bytes(open(local.__spec__.cached, 'rb').read()[8:12], 'little')"
    assert kernel.value(f"{stamp} - int(os.stat(local.__file__).st_mtime)") == 0
