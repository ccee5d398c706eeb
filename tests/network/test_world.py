"""Runs the tests of in_world.py, each on a kind of host, as an unprivileged user with a home of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from zeish_kernel.cli import main
from zeish_kernel.images import catalog, linux
from zeish_kernel.images.build import builder

HERE = Path(__file__).parent
pytestmark = [pytest.mark.vm, pytest.mark.timeout(1800), pytest.mark.xdist_group("world")]


def copy_images(home, target, name="default"):
    image = builder.ensure(home, name)
    linux.ensure(home)

    def skipped(parent, names):
        others = [name for name in names if Path(parent).name == "files" and image.id not in name]
        return [*others, "package", "scratch"]

    for part in ("images", "linux"):
        shutil.copytree(home.path / part, target / part, symlinks=True, ignore=skipped)


@pytest.fixture(scope="module")
def folder(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    folder.chmod(0o755)
    copy_images(home, folder / "user/home")
    yield folder
    shutil.rmtree(folder)


def in_world(folder, host, selection):
    kept = ("PYTHONPATH", "ZEISH_PATIENCE", "LD_LIBRARY_PATH")
    env = {name: os.environ[name] for name in kept if name in os.environ}
    env |= {"PATH": f"{os.environ['PATH']}:/usr/sbin", "HOME": f"{folder}/user", "WORLD": str(folder)}
    env |= {"ZEISH_TEST_HOME": f"{folder}/user/home", "ZEISH_PRELOAD": "false"}
    argv = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    argv += [sys.executable, HERE / "world.py", folder, host, sys.executable, "-m", "pytest", "-q"]
    argv += ["-p", "no:cacheprovider", f"--basetemp={folder}/user/tmp", HERE / "in_world.py", "-k", selection]
    done = subprocess.run(argv, cwd=HERE.parents[1], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_on_a_full_host(folder):
    in_world(folder, "full", "not without and not clients")


@pytest.mark.full
def test_without_the_tun_device(folder):
    in_world(folder, "full", "saves_a_machine_with_a_card")
    in_world(folder, "no-tun", "without_tun")


@pytest.mark.full
def test_without_user_namespaces(folder):
    in_world(folder, "no-namespaces", "without_namespaces")


@pytest.mark.full
def test_real_clients_with_a_secret(home, tmp_path_factory):
    packages = ["httpx", "aiohttp", "openai", "anthropic", "huggingface_hub"]
    if not catalog.exists(home, "clients"):
        assert main(["image", "build", "clients", "--apt", "nodejs", "wget", "--pip", *packages]) == 0
    (folder := tmp_path_factory.mktemp("clients")).chmod(0o755)
    copy_images(home, folder / "user/home", "clients")
    in_world(folder, "full", "clients")
    shutil.rmtree(folder)
