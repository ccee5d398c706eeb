"""An emulated CPU has AVX2 only where QEMU gets it right, and a death by what it lacks is explained."""

import pytest

from zeish_kernel import Sandbox
from zeish_kernel.base import emulation
from zeish_kernel.vmm.qemu import program

RUN = """
import ctypes, mmap
def run(code):
    page = mmap.mmap(-1, 4096, prot=7)
    page.write(bytes.fromhex(code) + b'\\xc3')
    return ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
"""
# vpcmpeqd, vpsrld by 31, vpaddd and vmovd on ymm0, which give 2; then vzeroupper.
AVX2 = "c5fd76c0 c5fd72d01f c5fdfec0 c5f97ec0 c5f877"
AVX512 = "62f17d48efc0"
HAS_AVX2 = "'avx2' in open('/proc/cpuinfo').read()"


@pytest.fixture
def avx2_is_right():
    return program.numbers(program.find("qemu", "").version) >= emulation.AVX2_FROM


def test_a_machine_has_avx2_only_on_a_qemu_that_gets_it_right(kernel, avx2_is_right):
    kernel.run(RUN)
    kernel.run("%snapshot here")
    assert kernel.run("%restore here").stderr == ""
    assert kernel.value(HAS_AVX2) == avx2_is_right
    if avx2_is_right:
        assert kernel.value(f"run({AVX2!r})") == 2
        error = kernel.attempt(f"run({AVX512!r})").error
        assert "SIGILL" in error and "no AVX-512" in error and "a host with KVM" in error
    else:
        error = kernel.attempt(f"run({AVX2!r})").error
        assert "SIGILL" in error and "no AVX2" in error and "older CPUs" in error and "QEMU 10" in error


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")
def test_a_snapshot_with_a_faulty_cpu_says_so_at_each_restore_until_it_is_left(
    launch, avx2_is_right, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(emulation, "cpu_for", lambda qemu: emulation.X86_64_V3)
        with Sandbox.create(timeout=0, preload=False) as box:
            box.run_code("x = 1; open('/root/kept', 'w').write('yes')")
            saved = box.create_snapshot().snapshot_id

    def warns(text):
        return "np.argsort" in text and "restart the kernel" in text

    kernel = launch(snapshot=saved)
    assert warns(kernel.run("assert x == 1").stderr) != avx2_is_right
    kernel.run("%snapshot again")
    assert warns(kernel.run("%restore again").stderr + kernel.run("pass").stderr) != avx2_is_right
    kernel.restart()
    assert not warns(kernel.run("pass").stderr)
    assert kernel.value(f"{HAS_AVX2}, open('/root/kept').read()") == (avx2_is_right, "yes")

    with Sandbox.create(saved, timeout=0) as box:
        assert warns("".join(box.run_code("x").logs.stderr)) != avx2_is_right
        box.pause(keep_memory=False)
        after = box.resume().run_code(f"{HAS_AVX2}, open('/root/kept').read()")
        assert (after.text, after.logs.stderr) == (repr((avx2_is_right, "yes")), [])
    Sandbox.delete_snapshot(saved)
