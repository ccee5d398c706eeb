"""The emulated CPU runs what ordinary wheels are built for, and a death by what it lacks is explained."""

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


def test_a_new_machine_is_x86_64_v3_before_and_after_a_restore(kernel):
    kernel.run(RUN)
    assert "x86-64-v3 (supported" in kernel.run("!/lib64/ld-linux-x86-64.so.2 --help").stdout
    kernel.run("%snapshot here")
    kernel.run("%restore here")
    assert kernel.value(f"run({AVX2!r})") == 2

    error = kernel.attempt(f"run({AVX512!r})").error
    assert "SIGILL" in error and "no AVX-512" in error and "a host with KVM" in error
