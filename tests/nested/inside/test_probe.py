"""The probe on a host where Firecracker works."""

from zeish_kernel.vmm.firecracker.probe import probe
from zeish_kernel.vmm.firecracker.programs import find_for


async def test_the_probe_says_yes_and_remembers_it(home):
    steps = []
    verdict = await probe(home, steps.append, fresh=True)

    assert verdict.vmm, verdict.reason
    assert (verdict.vmm.name, verdict.cure) == ("firecracker", "")
    assert f"Trying Firecracker {verdict.vmm.version} on this host" in steps
    assert not (home.path / "probe" / "trial").exists()
    assert find_for(home, verdict.vmm) == verdict.vmm

    steps.clear()
    assert await probe(home, steps.append) == verdict
    assert steps == []
