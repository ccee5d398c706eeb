"""The probe on a host where KVM works."""

import os
import shutil

import pytest

from zeish_kernel.base import drivers
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import quiet
from zeish_kernel.errors import HostError
from zeish_kernel.vmm import registry
from zeish_kernel.vmm.firecracker import download
from zeish_kernel.vmm.jail import support

VMM = os.environ["ZEISH_VMM"]
BROKEN = """#!/bin/sh
case $1 in --version) echo '{} v99.0.0' ;; --snapshot-version) echo v99.0.0 ;; *) exit 1 ;; esac
"""


@pytest.fixture
def new_home(home, tmp_path):
    """One with the guest's Linux, and no answer kept."""
    shutil.copytree(home.path / "linux", tmp_path / "home/linux", ignore=shutil.ignore_patterns("package"))
    return Home(tmp_path / "home")


def break_on_path(names, folder, monkeypatch):
    for name in names:
        (folder / name).write_text(BROKEN.format(name))
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@pytest.mark.only_on("firecracker", "cloud-hypervisor")
async def test_the_probe_says_yes_and_remembers_it(home):
    steps, probe = [], registry.provider(VMM).probe
    verdict = await probe(home, steps.append, fresh=True)

    assert verdict.vmm, verdict.reason
    assert (verdict.vmm.name, verdict.cure) == (VMM, "")
    assert f"Trying {drivers.title(VMM)} {verdict.vmm.version} on this host" in steps
    assert not (home.path / "probe" / "trial").exists()

    steps.clear()
    assert await probe(home, steps.append) == verdict
    assert steps == []


async def test_a_guest_boots_and_is_saved_and_loaded_under_landlock(home, monkeypatch):
    monkeypatch.setattr(support, "_attempt", lambda **options: "Operation not permitted")
    monkeypatch.setattr(support, "find", support.trial)
    assert support.find().jail.startswith("Landlock")
    verdict = await registry.provider(VMM).probe(home, quiet, fresh=True)
    assert verdict.vmm, verdict.reason


@pytest.mark.only_on("firecracker")
async def test_one_on_path_that_fails_its_probe_gives_way_to_the_download(
    home, new_home, tmp_path, monkeypatch
):
    real = (await registry.choose(home, VMM, quiet)).vmm
    monkeypatch.setattr(
        download, "install", lambda release, program, progress: shutil.copy(real.program, program)
    )
    break_on_path(["firecracker"], tmp_path, monkeypatch)
    chosen = await registry.choose(new_home, "auto", quiet)

    assert chosen.vmm.program == str(new_home.path / "firecracker" / download.PINNED.version / "firecracker")
    assert "Firecracker 99.0.0 failed its probe" in chosen.reason


@pytest.mark.only_on("qemu-kvm", "cloud-hypervisor")
async def test_auto_comes_to_this_driver_when_those_before_it_fail(new_home, tmp_path, monkeypatch):
    def offline(release, program, progress):
        raise HostError("Can't download Firecracker (offline)", "check the network")

    monkeypatch.setattr(download, "install", offline)
    break_on_path({"firecracker", "cloud-hypervisor"} - {VMM}, tmp_path, monkeypatch)
    chosen = await registry.choose(new_home, "auto", quiet)

    assert chosen.vmm.name == VMM, chosen.reason
    assert "Can't download Firecracker" in chosen.reason
