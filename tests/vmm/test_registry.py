"""The registry, with made-up drivers that each are one new folder."""

import ast
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import zeish_provisioner
from zeish_kernel import vmm
from zeish_kernel.base import drivers
from zeish_kernel.base.progress import quiet
from zeish_kernel.errors import HostError
from zeish_kernel.store.records import Hardware, Platform, Vmm
from zeish_kernel.vmm import registry
from zeish_kernel.vmm.jail import support

PROVIDER = """
from zeish_kernel.store.records import Vmm
from zeish_kernel.vmm.provider import Provider, Verdict

class Made(Provider):
    def driver_class(self):
        return self

    def mismatch(self, saved, here):
        return None if saved.version == here.version else "the versions differ"

    async def probe(self, home, progress, *, fresh=False):
        if {refusal!r}:
            return Verdict(None, {refusal!r}, "mend it")
        return Verdict(Vmm({name!r}, "1.0", "1.0", "cpu", "/program"), "it works")

PROVIDER = Made()
"""


@pytest.fixture
def declare(tmp_path, monkeypatch):
    """Hides the real drivers. Call it to add one."""
    monkeypatch.setattr(drivers, "ROOT", tmp_path)
    monkeypatch.setattr(vmm, "__path__", [*vmm.__path__, str(tmp_path)])

    def add(name, rank, *, emulated=False, refusal=""):
        (folder := tmp_path / f"made_{name.replace('-', '_')}").mkdir()
        facts = {"name": name, "title": name.upper(), "emulated": emulated, "rank": rank}
        (folder / "driver.json").write_text(json.dumps(facts))
        (folder / "provider.py").write_text(PROVIDER.format(name=name, refusal=refusal))
        drivers.declared.cache_clear()

    yield add
    drivers.declared.cache_clear()
    for name in [name for name in sys.modules if name.startswith("zeish_kernel.vmm.made_")]:
        del sys.modules[name]


def saved_by(name, version="1.0"):
    return Platform(Vmm(name, version, version, "cpu", ""), Hardware(1, 1, 1, ()), "", "", "", 1)


async def test_auto_takes_the_first_that_passes_and_imports_no_later_one(declare, home):
    declare("soft", 1, emulated=True)
    declare("third-kvm", 30)
    declare("second", 20, refusal="it is absent")
    declare("first", 10, refusal="it is too old")
    chosen = await registry.choose(home, "auto", quiet)

    assert (chosen.vmm.name, chosen.reason) == ("third-kvm", "it is too old, and it is absent")
    assert "zeish_kernel.vmm.made_soft.provider" not in sys.modules


async def test_a_named_driver_never_falls_back(declare, home):
    declare("hard", 1, refusal="there is no KVM")
    declare("soft", 2, emulated=True)
    with pytest.raises(HostError) as caught:
        await registry.choose(home, "hard", quiet)

    assert caught.value.cause == "The `vmm` setting asks for HARD, but there is no KVM"
    assert caught.value.cure == "mend it"
    assert (await registry.choose(home, "auto", quiet)).vmm.name == "soft"


async def test_when_all_refuse_each_reason_is_given_once(declare, home):
    declare("one", 1, refusal="there is no KVM")
    declare("two", 2, refusal="there is no KVM")
    with pytest.raises(HostError, match=r"^No VMM works here, because there is no KVM: run"):
        await registry.choose(home, "auto", quiet)


@pytest.mark.parametrize(
    ("wanted", "saved", "obstacle"),
    [
        ("auto", saved_by("soft"), None),
        ("soft", saved_by("soft"), None),
        ("soft", saved_by("hard"), None),
        ("hard", saved_by("hard"), None),
        ("hard", saved_by("soft"), "SOFT saved it and the `vmm` setting allows only HARD"),
        ("other", saved_by("soft"), "SOFT saved it and the `vmm` setting allows only OTHER"),
        ("hard", saved_by("other"), None),
        ("other", replace(saved_by("hard"), imported=True), None),
        (
            "hard",
            replace(saved_by("other"), imported=True),
            "it is an imported snapshot of OTHER, and the `vmm` setting asks for HARD",
        ),
        ("auto", saved_by("hard", "2.0"), "the versions differ"),
        ("auto", saved_by("later"), "later saved it and this zeish-kernel has no such driver"),
    ],
)
async def test_a_snapshot_loads_on_its_own_driver_if_the_setting_allows(
    declare, home, wanted, saved, obstacle
):
    declare("hard", 1)
    declare("other", 2)
    declare("soft", 3, emulated=True)
    verdict = await registry.for_snapshot(home, wanted, quiet, saved)

    if obstacle:
        assert (verdict.vmm, verdict.reason) == (None, obstacle)
    else:
        assert verdict.vmm.name == saved.vmm.name


@pytest.mark.parametrize("name", ["hard", "soft"])
async def test_an_imported_snapshot_is_loaded_only_in_the_jail(declare, home, monkeypatch, name):
    declare("hard", 1)
    declare("soft", 2, emulated=True)
    lack = support.Lack("this host has no bwrap", "Install bubblewrap.")
    monkeypatch.setattr(support, "find", lambda: support.Support(lack, lack))
    verdict = await registry.for_snapshot(home, "auto", quiet, replace(saved_by(name), imported=True))

    assert not verdict.vmm and "only in the jail" in verdict.reason and verdict.cure == lack.cure
    assert (await registry.for_snapshot(home, "auto", quiet, saved_by(name))).vmm


def test_auto_tries_the_real_drivers_in_this_order():
    assert list(drivers.declared()) == ["firecracker", "cloud-hypervisor", "qemu-kvm", "qemu"]


@pytest.mark.parametrize("name", drivers.declared())
def test_each_real_driver_has_its_code(name):
    assert registry.provider(name).driver_class().isolation


@pytest.mark.parametrize(("wanted", "expected"), [("qemu", []), ("auto", ["provider"] * 3)])
def test_a_start_on_emulation_leaves_the_other_drivers_unimported(tmp_path, wanted, expected):
    code = f"""
import asyncio, re, sys
import zeish_provisioner.local
from zeish_kernel.base.home import Home
from zeish_kernel.machine import choice
if {wanted!r} == "auto":
    from zeish_kernel.base import kvm
    kvm.DEVICE = {str(tmp_path / "absent")!r}
choice.driver_class(asyncio.run(choice.choose(Home({str(tmp_path)!r}), {wanted!r}, print)).vmm.name)
print(*sorted(name.split(".")[-1] for name in sys.modules if re.search(r"vmm.(fire|cloud|qemu_kvm).*[.]", name)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == expected


def test_no_module_outside_the_drivers_knows_one_by_name():
    """A comparison, a table or a pattern all need the name as a string."""
    packages = drivers.ROOT.parent, Path(zeish_provisioner.__file__).parent
    files = [file for package in packages for file in package.rglob("*.py")]
    found = [
        f"{file}:{node.lineno}"
        for file in files
        if not file.is_relative_to(drivers.ROOT)
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and drivers.declared().keys() & node.value.split("|")
    ]
    assert len(files) > 100 and found == []
