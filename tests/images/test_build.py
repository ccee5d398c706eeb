"""Real builds, from a small base, under both kinds of confinement."""

import os
import shutil
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from images.making import entry, layer, layout, serving, zeish_image

from zeish_kernel.base import kvm
from zeish_kernel.base.progress import quiet
from zeish_kernel.errors import HostError, ImageError, SettingsError
from zeish_kernel.images import catalog, linux
from zeish_kernel.images.build import bubblewrap, builder, env_setup
from zeish_kernel.images.build.build_env import INPUTS
from zeish_kernel.images.build.recipes import Recipe
from zeish_kernel.images.tree import Tree
from zeish_kernel.indexes import host

PATH = {"PATH": "/bin"}
NO_KVM = """#!/bin/sh
case "$*" in *"-accel kvm"*) echo "KVM is busy"; exit 1 ;; esac
exec {} "$@"
"""


@pytest.fixture(
    scope="module", params=["bubblewrap", pytest.param("vm", marks=[pytest.mark.vm, pytest.mark.full])]
)
def site(request, home, tiny, tmp_path_factory):
    """A build environment, a server that is its package mirror, and another that is not."""
    folder = tmp_path_factory.mktemp("build-env")
    (folder / "page").write_text("served")
    tree = Tree()
    tree.apply(tiny)
    tree.apply(layer(folder / "top.tar", entry("owned", b"before", uid=1000, gid=100)))
    with serving(folder) as mirror, serving(folder) as private:
        with pytest.MonkeyPatch.context() as patch:
            if request.param == "vm":
                patch.setattr(bubblewrap, "obstacle", lambda: "user namespaces are forbidden")
                # A host whose KVM looks fine, and fails.
                (broken := folder / "qemu-system-x86_64").write_text(NO_KVM.format(shutil.which(broken.name)))
                broken.chmod(0o755)
                patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
                patch.setattr(kvm, "obstacle", lambda: None)
            patch.setenv("PIP_INDEX_URL", mirror.url.replace("//", "//me:hunter2@"))
            build_env = env_setup.open_one(home, tree, host.read(), folder, (steps := []).append)
        with closing(build_env):
            build_env.set_env(PATH)
            assert any("(KVM is busy). It is tried without" in step for step in steps) == (
                request.param == "vm"
            )
            assert type(build_env).__name__.lower() == request.param
            yield SimpleNamespace(build_env=build_env, mirror=mirror, private=private, folder=folder)
    shutil.rmtree(folder, ignore_errors=True)


def test_a_host_with_neither_namespaces_nor_qemu_is_told_what_to_install(home, tmp_path, monkeypatch):
    monkeypatch.setattr(bubblewrap, "obstacle", lambda: "user namespaces are forbidden")
    (tmp_path / "apt-get").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(HostError, match=r"forbidden.*has no QEMU: run .*apt-get install .* qemu-system-x86`"):
        env_setup.open_one(home, Tree(), host.read(), tmp_path, quiet)


def test_a_step_sees_no_host_file_or_secret(site, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    assert "No such file" in site.build_env.attempt(["ls", str(site.folder / "page")])[1]
    _, environments = site.build_env.attempt(["sh", "-c", "cat /proc/[0-9]*/environ"])
    assert f"PIP_INDEX_URL=http://{host.LOCAL}:" in environments
    assert "hunter2" not in environments


def test_a_step_reaches_the_mirror_and_no_other_host_port(site):
    def fetch(server, *options):
        return site.build_env.attempt(["wget", "-qO-", *options, f"{server.url}/page"])

    assert fetch(site.mirror)[1].strip() == "served"
    assert "403" in fetch(site.private)[1]
    assert fetch(site.private, "-Y", "off")[0] != 0
    assert site.private.paths == []


def test_a_failed_step_gives_its_last_words(site):
    with pytest.raises(ImageError, match=r"Trying failed with status 3 \(it's \| bad\): mend it"):
        site.build_env.run(
            "Trying", ["sh", "-c", 'echo "it\'s" > /dev/stderr; printf bad; exit 3'], "mend it"
        )


def test_what_steps_write_is_kept_and_what_they_leave_running_is_not(site):
    site.build_env.give({"deep/input": site.folder / "page"})
    site.build_env.workdir = "/tmp"
    script = f"cp {INPUTS}/deep/input copy; chown 5:5 copy; echo after > /owned; sleep 600 &"
    site.build_env.run("Writing", ["sh", "-ec", script], "")
    tree = site.build_env.finish()
    assert (tree.read("tmp/copy"), tree.read("owned")) == (b"served", b"after\n")
    assert (tree.get("owned").uid, tree.get("owned").gid) == (1000, 100)
    assert (tree.get("tmp/copy").uid, tree.get("tmp/copy").gid) == (5, 5)
    assert tree.get(INPUTS) is None


def fake_python(version):
    facts = (
        f'"version": {version}, "implementation": "CPython", "free_threaded": 0, "libc": "", "modules": []'
    )
    return f"""#!/bin/busybox sh\necho '{{"path": "/bin/python3", {facts}}}'\n""".encode()


@pytest.mark.parametrize(
    ("python", "options", "why"),
    [
        (None, [], "no working Python on its PATH"),
        (fake_python([3, 8, 10]), [], "is CPython 3.8, and a kernel needs CPython 3.10"),
        (fake_python(3), [], "no usable answer"),
        (None, ["--python", "/opt/python"], "correct --python"),
        (None, ["--apt", "curl"], "has no apt-get"),
        (None, ["--apt=-oEvil"], "no Debian package's name"),
        (None, ["--run", "echo oops; exit 9"], r"status 9 \(oops\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_that_cant_work_says_why(empty_home, tiny, tmp_path, python, options, why):
    files = [entry("bin/python3", python, mode=0o755)] if python else []
    base = layout(tmp_path / "oci", tiny, layer(tmp_path / "layer.tar", *files))
    with pytest.raises(ImageError, match=why):
        zeish_image("build", "broken", "--from", base, *options)
    assert catalog.listing(empty_home) == []


@pytest.mark.parametrize("in_machine", [False, pytest.param(True, marks=[pytest.mark.vm, pytest.mark.full])])
def test_a_stop_ends_a_silent_step(home, tiny, tmp_path, in_machine):
    stop, lines = threading.Event(), []

    def progress(line):
        lines.append(line)
        if ": Linux" in line:
            stop.set()

    recipe = Recipe(str(layout(tmp_path / "oci", tiny)), run=("busybox uname -sr; busybox sleep 3600",))
    with pytest.raises(ImageError, match="was stopped"):
        builder.build(home, None, recipe, progress, in_machine=in_machine, stop=stop)
    assert lines[-1].endswith(linux.ensure(home).release if in_machine else os.uname().release)


def test_an_unknown_builder_is_refused(empty_home, tmp_path, monkeypatch):
    monkeypatch.setenv("ZEISH_IMAGE_BUILDER", "host")
    with pytest.raises(SettingsError, match="auto, bubblewrap or vm"):
        zeish_image("build", "x", "--from", layout(tmp_path / "oci"))
