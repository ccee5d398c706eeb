"""What a new user does: install the package somewhere else, and start for the first time."""

import io
import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from zeish_kernel import cli
from zeish_kernel.base import host_packages
from zeish_kernel.indexes import apt
from zeish_kernel.store.store import Store

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.full
def test_the_wheel_works_outside_the_checkout(template, tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*argv):
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", CHECKOUT)
    (wheel,) = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        "venv/bin/python",
        "install",
        "--quiet",
        "--no-compile",
        wheel,
    )

    size = ("--memory", "2G", "--vcpus", "1")
    run("venv/bin/zeish", "install", "--sys-prefix", *size)
    spec = json.loads((tmp_path / "venv/share/jupyter/kernels/zeish/kernel.json").read_text())
    assert spec["argv"][0] == str(tmp_path / "venv/bin/python")
    for shipped in ("kernels/zeish/logo-64x64.png", "labextensions/zeish-kernel/static/loader.js"):
        assert (tmp_path / "venv/share/jupyter" / shipped).stat().st_size
    (tmp_path / "hello.py").write_text("import socket\nprint('hello from', socket.gethostname())\n")
    assert run("venv/bin/zeish", "run", "hello.py", *size) == "hello from zeish\n"


@pytest.mark.full
def test_two_first_starts_build_the_template_once(zeish, template, home, tmp_path):
    def forget():
        with Store(home) as store, store.db.transaction() as db:
            ours = "SELECT id FROM nodes WHERE manifest LIKE '%\"memory\": 536870912,%'"
            db.execute(f"DELETE FROM refs WHERE kind = 'template' AND node IN ({ours})")

    (tmp_path / "one.py").write_text("print(1)")
    forget()
    with ThreadPoolExecutor() as pool:
        words = ("run", "one.py", "--memory", "512M", "--vcpus", "1", "--preload", "false")
        runs = list(pool.map(lambda _: zeish(*words), range(2)))
    forget()
    assert [run.stdout for run in runs] == ["1\n"] * 2
    assert sorted("Booting image" in run.stderr for run in runs) == [False, True]


@pytest.mark.parametrize(
    ("release", "command"),
    [
        ({"ID": "fedora"}, "dnf install -y qemu-system-x86-core qemu-img fuse3 "),
        ({"ID": "endeavouros", "ID_LIKE": "arch"}, "pacman -S --needed --noconfirm qemu-base qemu-img "),
        (
            {"ID": "ubuntu", "ID_LIKE": "debian"},
            "apt-get install -y --no-install-recommends qemu-system-x86 ",
        ),
    ],
)
def test_a_bare_host_is_given_one_command_for_its_packages_and_a_mirror(
    tmp_path, monkeypatch, capsys, release, command
):
    for manager in ("apt-get", "dnf", "pacman"):
        (tmp_path / manager).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("ZEISH_DEBIAN_MIRROR", raising=False)
    monkeypatch.setattr(host_packages, "which", lambda program: None)
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)
    monkeypatch.setattr(apt, "FOLDER", tmp_path)
    monkeypatch.setattr(apt, "TOOL_DEFAULTS", ())
    monkeypatch.setattr(sys, "stdin", io.StringIO())

    assert cli.main(["install"]) == 1
    said = capsys.readouterr().err.splitlines()[-1]
    assert command in said and said.endswith(" debootstrap`.")
