"""What a kernel does about its host: one without KVM, one that has slept, and one that has been upgraded."""

import os
import time

import pytest
from provisioner.client_messages import panel
from server.running import until

from zeish_kernel import Sandbox
from zeish_kernel.base import kvm
from zeish_kernel.vmm import registry

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")


@pytest.mark.skipif(not kvm.obstacle(), reason="`auto` doesn't emulate on this host")
def test_an_emulated_kernel_says_so_quietly_to_a_person_and_not_in_a_batch_run(launch):
    kernel = launch(vmm="auto")
    first = kernel.run("pass")
    assert (first.stderr, first.shown) == (
        "",
        "Emulated: slow, and no security boundary. Run zeish doctor for the cure.",
    )
    assert kernel.run("pass").shown == ""
    kernel.restart()
    assert kernel.run("pass", allow_stdin=False).shown == ""
    with_status_bar = launch(vmm="auto")
    assert panel(with_status_bar, "status")["emulated"] and with_status_bar.run("pass").shown == ""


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
