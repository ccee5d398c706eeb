"""The `net` device, between a small shell guest and a tap in a network namespace of the VMM's own."""

import asyncio
import re
import shutil

import pytest

from zeish_kernel.base import cpio
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.progress import quiet
from zeish_kernel.images import linux
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.pages import PageWriter
from zeish_kernel.store.records import Hardware
from zeish_kernel.vmm import driver, registry
from zeish_kernel.vmm.firecracker.driver import Firecracker
from zeish_kernel.vmm.launch import Launcher, Process

pytestmark = pytest.mark.only_on("firecracker")

HARDWARE = Hardware(192 << 20, 1, 1 << 20, ("image", "disk", "link", "net"))
INIT = b"""#!/busybox sh
/busybox mount -t devtmpfs dev /dev
for module in /*.ko; do /busybox insmod $module; done
/busybox ifconfig eth0 10.0.2.15 up
while :; do
    /busybox ping -c 1 -W 5 10.0.2.2 > /dev/null &&
        echo "<0>reached" $(/busybox ip -o link show eth0) > /dev/kmsg
    /busybox usleep 200000
done
"""
TAP = f"""
ip tuntap add {driver.TAP} mode tap && ip link set {driver.TAP} address 06:00:0a:00:02:02 up &&
ip address add 10.0.2.2/24 dev {driver.TAP} && exec "$@"
"""


class WithTap(Launcher):
    async def launch(self, argv, *, fds=(), helper=False, **jail):
        namespace = [] if helper else ["unshare", "--map-root-user", "--net", "sh", "-c", TAP, "sh"]
        return await Process.spawn([*namespace, *argv], self.folder, fds)


@pytest.fixture
async def machine(home, tmp_path):
    vmm = (await registry.choose(home, "firecracker", quiet)).vmm
    made = []

    def make() -> Firecracker:
        folder = tmp_path / str(len(made))
        (folder / "shared").mkdir(parents=True)
        (folder / driver.IMAGE).write_bytes(bytes(4096))
        made.append(Firecracker(vmm, HARDWARE, folder, [], WithTap(folder)))
        return made[-1]

    yield make
    for each in made:
        await each.stop()


async def reached_from(machine: Firecracker) -> str:
    """The guest's MAC address, once it has had an answer from the tap."""
    async with asyncio.timeout(patience(20)):
        while not (found := re.search(r"reached .*link/ether (\S{17})", machine.process.output)):
            assert not machine.process.exited.done(), machine.process.output
            await asyncio.sleep(0.2)
    return found[1]


async def test_a_guest_and_its_copy_each_reach_their_own_tap(machine, home, tmp_path):
    kernel = linux.ensure(home)
    files = {f"{order:02}.ko": module.read_bytes() for order, module in enumerate(kernel.modules)}
    files |= {"busybox": kernel.busybox.read_bytes(), "init": INIT}
    source = machine()
    (source.folder / driver.INITRAMFS).write_bytes(cpio.of_programs(files))
    shutil.copyfile(kernel.vmlinux, source.folder / driver.KERNEL)

    await source.boot("console=ttyS0 quiet panic=-1 printk.devkmsg=on cryptomgr.notests")
    assert await reached_from(source) == driver.GUEST_MAC

    with PageWriter(tmp_path / "pages") as pages:
        state = await source.capture(pages, tmp_path / "layer")
        pages.finish()
    await source.stop()
    copy = machine()
    with Chain("memory", [tmp_path / "pages"]) as chain, (copy.folder / driver.MEMORY).open("wb") as flat:
        flat.truncate(HARDWARE.memory)
        chain.write_flat(flat.fileno())
    await copy.load(state)
    assert await reached_from(copy) == driver.GUEST_MAC
