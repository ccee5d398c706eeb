"""The probe's refusals and its memory. Its yes is tested on the real Firecracker, in tests/nested."""

import os
import subprocess
import sys
import time

import pytest

from zeish_kernel import settings
from zeish_kernel.base import kvm
from zeish_kernel.base.progress import quiet
from zeish_kernel.errors import HostError
from zeish_kernel.images import linux
from zeish_kernel.images.records import Linux
from zeish_kernel.machine import choice
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Hardware, Platform, Vmm
from zeish_kernel.store.store import Store
from zeish_kernel.vmm import registry
from zeish_kernel.vmm.firecracker import download
from zeish_kernel.vmm.kvm import kept_verdict
from zeish_kernel.vmm.provider import Verdict

probe = registry.provider("firecracker").probe


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch, on_path) -> list[str]:
    """A host with `svm`, a file for /dev/kvm, and no network. The list takes each attempt to download."""
    attempts = []

    def offline(release, program, progress):
        attempts.append(release.version)
        raise HostError("Can't download Firecracker (offline)", "Check the network.")

    file = tmp_path / "kvm"
    file.touch()
    (tmp_path / "cpuinfo").write_text("flags\t: fpu svm\n")
    monkeypatch.setattr(kvm, "DEVICE", str(file))
    monkeypatch.setattr(kvm, "CPUINFO", str(tmp_path / "cpuinfo"))
    monkeypatch.setattr(download, "install", offline)
    monkeypatch.setattr(linux, "ensure", lambda home, progress: Linux("0", file, file, (), tmp_path))
    return attempts


async def test_no_device(empty_home, tmp_path, downloads):
    (tmp_path / "kvm").unlink()
    verdict = await probe(empty_home, quiet)

    assert (verdict.vmm, downloads) == (None, [])
    assert "has no" in verdict.reason
    assert "--device" in verdict.cure


async def test_a_device_that_does_not_open(empty_home, tmp_path, downloads):
    (tmp_path / "kvm").unlink()
    (tmp_path / "kvm").mkdir()
    verdict = await probe(empty_home, quiet)

    assert (verdict.vmm, downloads) == (None, [])
    assert "can't open" in verdict.reason
    assert "usermod" in verdict.cure


async def test_a_software_kvm_is_not_worth_a_download(empty_home, tmp_path, downloads):
    (tmp_path / "cpuinfo").write_text("flags\t: fpu hypervisor svm_lock\n")
    verdict = await probe(empty_home, quiet)

    assert (verdict.vmm, downloads) == (None, [])
    assert "neither vmx nor svm" in verdict.reason


async def test_a_failed_download_is_remembered_for_a_while(empty_home, downloads, monkeypatch):
    verdict = await probe(empty_home, quiet)
    assert verdict == Verdict(None, "Can't download Firecracker (offline)", "Check the network.")
    assert await probe(empty_home, quiet) == verdict
    assert len(downloads) == 1

    await probe(empty_home, quiet, fresh=True)
    assert len(downloads) == 2

    # The second refusal holds for four times as long as the first.
    now = time.time()
    for waits, attempts in ((3, 2), (4, 3)):
        monkeypatch.setattr(time, "time", lambda waits=waits: now + waits * kept_verdict.RETRY_SECONDS)
        await probe(empty_home, quiet)
        assert len(downloads) == attempts


async def test_an_emulated_kernel_gives_the_cure_of_the_probe_that_failed(empty_home, tmp_path, caplog):
    await probe(empty_home, quiet)
    with Store(empty_home, lazy=True) as store:
        runtime = Runtime(store, settings.load(tmp_path, arguments={"vmm": "auto"}), tmp_path)
        choice.announce_emulation(runtime, Vmm("qemu", "", "", "", ""))
    (line,) = caplog.messages
    assert "is emulated" in line and "(offline): Check the network" in line


@pytest.mark.parametrize("damage", [b"", b"[]", b"{}", b"\xff"])
async def test_a_damaged_note_is_replaced(empty_home, downloads, damage):
    verdict = await probe(empty_home, quiet)
    (note,) = empty_home.path.glob("probe/*.json")
    note.write_bytes(damage)

    assert await probe(empty_home, quiet) == verdict
    assert len(downloads) == 2


async def test_a_new_program_is_tried_and_its_version_alone_earns_no_yes(empty_home, on_path, script):
    await probe(empty_home, quiet)
    on_path(script("1.17.0"))
    steps = []
    verdict = await probe(empty_home, steps.append)

    assert steps == ["Trying Firecracker 1.17.0 on this host"]
    assert verdict.vmm is None
    assert "ended as it started" in verdict.reason
    assert not (empty_home.path / "probe" / "trial").exists()


@pytest.mark.parametrize(
    ("version", "cause"), [("1.16.0", "vsock dead"), ("1.7.0", "older"), ("x", "version")]
)
async def test_an_unusable_one_on_path_gives_way_to_the_download(
    empty_home, on_path, script, downloads, version, cause
):
    on_path(script(version))
    verdict = await probe(empty_home, quiet)

    assert cause in verdict.reason and downloads == [download.PINNED.version]


@pytest.mark.parametrize(
    ("version", "first"), [("1.12.1", "1.16.2"), ("1.15.1", "1.16.2"), ("1.16.1", "1.16.1")]
)
async def test_one_with_faulty_snapshots_comes_after_any_without(empty_home, on_path, script, version, first):
    on_path(script(version))
    (kept := empty_home.folder("firecracker", "1.16.2") / "firecracker").write_bytes(script("1.16.2"))
    kept.chmod(0o755)
    assert (
        registry.provider("firecracker").finders(empty_home)[version != "1.16.1"](empty_home, quiet).version
        == first
    )


async def test_an_earlier_download_is_tried_when_the_pinned_one_cannot_be_had(empty_home, script):
    (kept := empty_home.folder("firecracker", "1.17.0") / "firecracker").write_bytes(script("1.17.0"))
    kept.chmod(0o755)
    steps = []
    await probe(empty_home, steps.append)

    assert steps == ["Trying Firecracker 1.17.0 on this host"]


@pytest.mark.parametrize(
    ("version", "linux", "flag", "refused"),
    [
        ("1.15.1", "6.18.0-9-generic", "user_shstk", True),
        ("1.12.1", "7.0.1", "ibt", True),
        ("1.16.1", "6.18.0", "ibt", False),
        ("1.15.1", "6.17.9", "ibt", False),
        ("1.15.1", "6.18.0", "avx2", False),
    ],
)
async def test_a_release_that_loses_the_guests_cet_state_starts_no_machine(
    empty_home, on_path, script, tmp_path, monkeypatch, version, linux, flag, refused
):
    on_path(script(version))
    (tmp_path / "cpuinfo").write_text(f"flags\t: svm {flag}\n")
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "host", linux, "", "x86_64")))
    steps = []
    verdict = await probe(empty_home, steps.append)

    assert ("doesn't save a register" in verdict.reason, not steps) == (refused, refused)
    saved = Vmm("firecracker", version, "11.0.0", kvm.cpu_name(), "")
    loader = await registry.for_snapshot(
        empty_home, "auto", quiet, Platform(saved, Hardware(1, 1, 1, ()), "", "", "", 1)
    )
    assert loader.vmm.version == version


async def test_a_kept_answer_imports_nothing_heavy(empty_home):
    await probe(empty_home, quiet)
    code = f"""
import sys
from zeish_kernel.base.home import Home
from zeish_kernel import settings
from zeish_kernel.machine import choice
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store
from zeish_kernel.base import kvm
from zeish_kernel.vmm.firecracker.provider import PROVIDER
kvm.DEVICE, kvm.CPUINFO = {kvm.DEVICE!r}, {kvm.CPUINFO!r}
try:
    PROVIDER.probe(Home({str(empty_home.path)!r}), print).send(None)
except StopIteration as done:
    print(done.value.reason)
heavy = {{"httpx", "numpy", "zeish_kernel.vmm.firecracker.driver", "zeish_kernel.vmm.kvm.trial"}}
print(sorted(heavy & sys.modules.keys()))
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()

    assert lines == ["Can't download Firecracker (offline)", "[]"]
