"""A machine of the size that users get: several CPUs, and memory on both sides of the gap below 4 GiB."""

import os

from zeish_kernel import AsyncSandbox
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.progress import quiet
from zeish_kernel.vmm import registry

# Each thread keeps a CPU busy outside the GIL, on memory of its own, and its work can be checked at any moment.
BUSY = """
import hashlib, mmap, os, struct, threading, time
def work(cpu, memory):
    os.sched_setaffinity(0, {cpu})
    while True:
        with locks[cpu]:
            turns[cpu] += 1
            memory[turns[cpu] % 64 * 4096] = turns[cpu] % 256
            digests[cpu] = hashlib.sha1(memory).digest()
        time.sleep(0)
def check():
    seen = list(turns)
    while any(now < then + 2 for now, then in zip(turns, seen)):
        time.sleep(0.01)
    with locks[0], locks[1]:
        return [hashlib.sha1(memory).digest() for memory in memories] == digests, hashlib.sha1(held).digest() == whole
def above_4_gib():
    with open('/proc/self/pagemap', 'rb', 0) as pagemap:
        return struct.unpack('Q', os.pread(pagemap.fileno(), 8, id(held) // 4096 * 8))[0] % 2**55 >= 1 << 20
turns, digests, locks = [0, 0], [b'', b''], [threading.Lock(), threading.Lock()]
memories, held = [bytearray(1 << 18), bytearray(1 << 18)], os.urandom(1001) * 8000
whole = hashlib.sha1(held).digest()
for cpu, memory in enumerate(memories):
    threading.Thread(target=work, args=(cpu, memory), daemon=True).start()
"""


async def test_busy_cpus_and_high_memory_go_through_snapshot_restore_and_fork(home, template):
    async def value(box, code):
        execution = await box.run_code(code, timeout=patience(60))
        assert not execution.error, execution.error
        return execution.text

    vmm = (await registry.choose(home, os.environ["ZEISH_VMM"], quiet)).vmm
    # A Firecracker that is known to corrupt larger machines is refused them.
    gibibytes = (registry.provider(vmm.name).max_memory(vmm) or 5 << 30) >> 30
    async with await AsyncSandbox.create(vcpus=2, memory=f"{gibibytes}G", timeout=0) as box:
        await value(box, BUSY)
        assert await value(box, "os.cpu_count(), above_4_gib()") == f"(2, {gibibytes > 3})"
        for _ in range(2):
            saved = await box.create_snapshot()
            assert await value(box, "check()") == "(True, True)"
            await value(box, "held = b''")
            await box.restore(saved)
            await AsyncSandbox.delete_snapshot(saved.snapshot_id)
            assert await value(box, "check()") == "(True, True)"
        async with (await box.fork())[0] as clone:
            assert [await value(each, "check()") for each in (clone, box)] == ["(True, True)"] * 2
