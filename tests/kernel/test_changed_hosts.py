"""What a kernel does about its host: one without KVM, one that has slept, and one that has been upgraded."""

import os
import time

import pytest
from own_home import copy_home
from server.running import until

from zeish_kernel import Sandbox
from zeish_kernel.base import kvm
from zeish_kernel.kernel import preload
from zeish_kernel.store import names
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store
from zeish_kernel.vmm import registry

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")


@pytest.mark.skipif(not kvm.obstacle(), reason="`auto` doesn't emulate on this host")
def test_an_emulated_kernel_says_so_at_each_start_with_the_cure(launch):
    for kernel in (launch(vmm="auto"), launch(vmm="auto")):
        (line,) = kernel.run("pass").stderr.splitlines()
        assert "is emulated" in line and kvm.obstacle().cure in line
        assert kernel.run("pass").stderr == ""
    kernel.restart()
    assert kernel.run("pass").stderr.splitlines() == [line]


def test_the_guests_clock_catches_up_after_the_host_has_slept(template, monkeypatch):
    with Sandbox.create(timeout=0) as box:
        box.run_code("import time")
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + 3600)
        until(lambda: abs(float(box.run_code("time.time()").text) - time.time()) < 5, 10)


def test_a_template_for_kvm_rests_on_the_hosts_linux_and_microcode(tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text("microcode\t: 0xa0011d5\n")
    monkeypatch.setattr(kvm, "CPUINFO", tmp_path / "cpuinfo")
    assert registry.provider("firecracker").host_facts() == (os.uname().release, "0xa0011d5")


def test_a_template_that_no_longer_loads_is_built_again(home, template, tmp_path, monkeypatch):
    own = copy_home(home, template.id, tmp_path / "home")
    monkeypatch.setenv("ZEISH_HOME", str(own.path))
    monkeypatch.setattr(preload, "in_every_kernel", lambda runtime: ())  # it would double the build's time
    monkeypatch.setattr(preload, "warm_up_cells", lambda wanted: [])
    state = Store.state
    monkeypatch.setattr(
        Store, "state", lambda self, node: b"?" if node.id == template.id else state(self, node)
    )
    with Sandbox.create(timeout=0) as box:
        assert box.run_code("6 * 7").text == "42"
    with Store(own) as store:
        ((key,),) = store.db.connection.execute("SELECT name FROM refs WHERE kind = 'template'")
        assert names.target(store, Ref("", "template", key)).id != template.id
