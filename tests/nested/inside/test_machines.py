"""What QEMU's machines don't do: raw disks, a disk server, Diffs, and a link that resets."""

import asyncio
import ctypes
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from zeish_kernel import settings
from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import StoreFull
from zeish_kernel.machine import folders
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.pages import PageWriter
from zeish_kernel.store.records import Moment
from zeish_kernel.store.store import Store
from zeish_kernel.vmm.disks import serving
from zeish_kernel.vmm.disks.disk import FILE
from zeish_kernel.vmm.disks.fuse_disk import SERVER, fuse_mounts
from zeish_kernel.vmm.firecracker import diff
from zeish_kernel.vmm.jail import support
from zeish_kernel.vmm.kvm.api import Refused

pytestmark = pytest.mark.only_on("firecracker", "cloud-hypervisor")

REREAD = "os.sync(), open('/proc/sys/vm/drop_caches', 'w').write('1'), open('/root/f').read()"


def mounts(folder: Path) -> list[str]:
    return fuse_mounts(Path("/proc/self/mountinfo").read_bytes(), str(folder.resolve()))


def folder_of(kernel) -> Path:
    (name,) = kernel.machines()
    return folders.parent(kernel.home) / name / folders.WORK


def path_without_the_server(folder: Path) -> str:
    folder.mkdir()
    programs = {path.name: path for place in reversed(os.get_exec_path()) for path in Path(place).glob("*")}
    del programs[SERVER]
    for name, path in programs.items():
        (folder / name).symlink_to(path.absolute())
    return str(folder)


def test_a_host_without_the_server_uses_raw_disks_whose_snapshots_load_anywhere(launch, tmp_path):
    raw = launch(env={"PATH": path_without_the_server(tmp_path / "bin")})
    assert mounts(folder_of(raw)) == []
    assert (folder_of(raw) / FILE).stat().st_blocks * 512 < 1 << 30
    raw.run("import os\nopen('/root/f', 'w').write('one')\n%snapshot one")
    raw.run("open('/root/f', 'w').write('two')\n%snapshot two")
    raw.run("%restore one")
    assert raw.value(REREAD)[-1] == "one"

    served = launch(snapshot_scope=raw.settings["snapshot_scope"])
    assert len(mounts(folder_of(served))) == 1
    served.run("%restore two")
    assert served.value(REREAD)[-1] == "two"


@pytest.mark.skipif(os.geteuid() == 0, reason="root mounts without fusermount3")
def test_a_host_that_forbids_the_mount_uses_raw_disks_and_says_so(launch, home, tmp_path, monkeypatch):
    # Without new privileges fusermount3 isn't root, as in a container or a hardened service.
    server = tmp_path / SERVER
    server.write_text(f'#!/bin/sh\nexec setpriv --no-new-privs {shutil.which(SERVER)} "$@"\n')
    server.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    finding = asyncio.run(serving.check(home))
    assert not finding.ok and "FUSE" in finding.cure
    for said in home.path.glob("cache/announced-*"):
        said.unlink()
    kernel = launch()

    first = kernel.run("import os\nopen('/root/f', 'w').write('kept')")
    assert "gets a copy of its disk, as the FUSE mount failed" in first.stderr
    assert kernel.value(REREAD)[-1] == "kept"
    assert mounts(folder_of(kernel)) == []


def test_a_machine_ends_with_its_disk_server_and_leaves_no_mount(kernel):
    folder = folder_of(kernel)
    (server,) = [child for child in psutil.Process(kernel.pid).children() if child.name().startswith("qemu")]
    request = kernel.send("import time\nprint('begun', flush=True)\ntime.sleep(3600)")
    kernel.until_printed(request, "begun")

    server.send_signal(signal.SIGKILL)

    assert "killed" in kernel.wait(request).error
    assert kernel.manager.provisioner.process.wait(patience(60)) == 1
    assert mounts(folder) == []


@pytest.fixture
async def start(home, template):
    """Loads a node, by default the template, with no relay around it."""
    machines = []
    with Store(home, lazy=True) as store:

        async def load(node=template) -> Machine:
            runtime = Runtime(store, settings.load(home.path), home.path)
            machines.append(await Machine.start(runtime, node, role="clone"))
            await machines[-1].connect()
            return machines[-1]

        yield load
        for machine in machines:
            await machine.stop()


async def memory_total(machine: Machine) -> int:
    return (await machine.call("usage")).data["memory_total"]


async def test_calls_under_way_outlive_every_reset_of_the_link(start):
    machine = await start()
    total = await memory_total(machine)
    for _ in range(5):
        calls = [memory_total(machine) for _ in range(10)]
        node, *answers = await asyncio.gather(machine.snapshot(Moment), *calls)
        assert answers == [total] * 10
        source, machine = machine, await start(node)
        assert [await memory_total(source), await memory_total(machine)] == [total, total]
        await source.stop()


@pytest.mark.only_on("firecracker")
async def test_a_snapshot_that_was_not_published_loses_no_page(start, monkeypatch):
    machine = await start()
    store = machine.runtime.store
    dropped = set()

    def full(manifest, *, memory, **rest):
        with Chain("memory", [memory]) as chain:
            dropped.update(chain.blocks().tolist())
        raise StoreFull("No room.")

    def newest_pages(node) -> set[int]:
        with store.chain("memory", node.memory) as chain:
            return set(chain.indexes[-1].blocks.tolist())

    with monkeypatch.context() as patch, pytest.raises(StoreFull):
        patch.setattr(store, "publish", full)
        await machine.snapshot(Moment)
    assert dropped
    # The pages that wait in memory must move to the disk with the next.
    monkeypatch.setattr(diff, "available_memory", lambda: 1 << 20)
    assert dropped <= await store.call(newest_pages, await machine.snapshot(Moment))

    node = await machine.snapshot(Moment)
    assert not dropped <= await store.call(newest_pages, node)
    assert await memory_total(await start(node)) == await memory_total(machine)
    assert (machine.folder / "diff").exists()


async def test_a_jail_that_can_have_no_proc_still_saves_and_loads(start, monkeypatch):
    monkeypatch.setattr(support, "find", lambda: support.Support(no_proc=support.Lack("covered", "")))
    machine = await start()
    copy = await start(await machine.snapshot(Moment))

    assert await memory_total(copy) == await memory_total(machine)
    assert copy.launcher.jailed and not os.path.exists(f"/proc/{copy.driver.process.pid}/root/proc")


@pytest.mark.parametrize("fault", ["cancelled", "no place for the disk's layer"])
async def test_the_guest_runs_on_after_a_capture_that_fails(start, tmp_path, fault):
    machine = await start()
    total = await memory_total(machine)
    await machine.link.pause()
    with PageWriter(tmp_path / "pages") as pages:
        disk = tmp_path / ("layer" if fault == "cancelled" else "missing/layer")
        capture = asyncio.create_task(machine.driver.capture(pages, disk))
        if fault == "cancelled":
            await asyncio.sleep(0.005)
            capture.cancel()
        with pytest.raises(asyncio.CancelledError if fault == "cancelled" else FileNotFoundError):
            await capture
    await machine.connect()

    assert await memory_total(await start(await machine.snapshot(Moment))) == total


@pytest.mark.only_on("cloud-hypervisor")
async def test_a_snapshot_waits_for_a_vcpu_that_is_held_up(start):
    machine = await start()
    total = await memory_total(machine)
    threads = Path(f"/proc/{machine.driver.process.pid}/task").iterdir()
    (vcpu,) = (int(thread.name) for thread in threads if (thread / "comm").read_text() == "vcpu0\n")
    ptrace, seize, interrupt, detach = ctypes.CDLL(None).ptrace, 0x4206, 0x4207, 17
    refusals, request = [], machine.driver.api.request

    async def hold_up_the_first_pause(method, route, body=None):
        if not route.endswith("pause") or refusals:
            return await request(method, route, body)
        assert ptrace(seize, vcpu, 0, 0) == ptrace(interrupt, vcpu, 0, 0) == 0
        try:
            return await request(method, route, body)
        except Refused as error:
            refusals.append(error)
            raise
        finally:
            ptrace(detach, vcpu, 0, 0)

    machine.driver.api.request = hold_up_the_first_pause
    copy = await start(await machine.snapshot(Moment))
    assert refusals and [await memory_total(machine), await memory_total(copy)] == [total, total]
