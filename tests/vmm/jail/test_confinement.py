"""What a program can do in the jail. A shell stands in for the VMM here: tests/drivers looks at a real one."""

import asyncio
import os
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from zeish_kernel.errors import SnapshotMismatch
from zeish_kernel.machine import choice
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings
from zeish_kernel.store.records import Hardware, Platform, Vmm
from zeish_kernel.vmm.jail import support
from zeish_kernel.vmm.launch import CONSOLE_TAIL, Launcher

pytestmark = pytest.mark.usefixtures("jail")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "vm/shared").mkdir(parents=True)
    (tmp_path / "vm/shared/memory").write_text("shared")
    (tmp_path / "secret").write_text("secret")
    return tmp_path / "vm"


async def run(folder, script, *, tap=True, **options):
    launcher = Launcher(folder, tap=tap)
    process = await launcher.launch(["/bin/sh", "-c", script], **options)
    code = await process.exited
    launcher.close()
    return code, process.output


@pytest.mark.parametrize("tap", [True, False])
async def test_it_writes_only_to_its_own_folder_and_sees_no_other(folder, tap, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    assert await run(folder, "cat shared/memory > own; echo $$ $TOKEN", tap=tap) == (0, "1\n")
    assert (folder / "own").read_text() == "shared"
    for script in (
        "echo x >> shared/memory",
        "echo x >> /proc/self/fd/0",
        "mv shared moved",
        "chmod 0 shared/memory",
        "ln shared/memory mine",
        "ln -s /etc/passwd link",
        "mkfifo pipe",
        "touch /usr/lib/new",
        "touch /new",
        "echo x > /proc/sys/kernel/hostname",
        "unshare --user true",
        f"cat {folder.parent}/secret",
        "cat ../secret",
        f"test -e /proc/{os.getpid()}",
    ):
        code, said = await run(folder, script, tap=tap, kvm=True, proc=True, memory_on_stdin=True)
        assert code in (1, 2) and "bwrap" not in said, script
    assert (folder / "shared/memory").read_text() == "shared"


async def test_it_gets_no_userfaultfd(folder):
    code, said = await run(folder, "perl -e 'syscall(323, 1) < 0 and die $!'")
    assert code and "not implemented" in said


async def test_memory_that_spilled_elsewhere_is_there_read_only(folder):
    (folder / "shared/memory").rename(folder.parent / "spilled")
    (folder / "shared/memory").symlink_to(folder.parent / "spilled")
    code, said = await run(folder, "cat; echo x > shared/memory", memory_on_stdin=True)
    assert code and said.startswith("shared") and "Read-only" in said


async def test_a_flood_of_output_is_bounded_and_stop_ends_the_program_itself(folder):
    process = await Launcher(folder).launch(["/bin/sh", "-c", "exec yes"])
    while len(process.output) < CONSOLE_TAIL:
        await asyncio.sleep(0.05)
    assert os.readlink(f"/proc/{process.pid}/ns/pid") != os.readlink("/proc/self/ns/pid")
    await process.stop()
    assert len(process.output) == CONSOLE_TAIL and not os.path.exists(f"/proc/{process.pid}")


@pytest.mark.parametrize(
    ("imported", "devices", "cause"), [(True, (), "only in the jail"), (False, ("net",), "needs a tap")]
)
async def test_firecracker_snapshots_that_need_what_the_host_lacks_are_refused(
    home, monkeypatch, tmp_path, imported, devices, cause
):
    monkeypatch.setattr(support, "find", lambda: support.Support(*[support.Lack("it is so", "")] * 2))
    vmm = Vmm("firecracker", "1.12.1", "7.0.0", "cpu", "")
    platform = replace(Platform(vmm, Hardware(1, 1, 1, devices), "", "", "", 1), imported=imported)
    node = SimpleNamespace(id="0123456789", manifest=SimpleNamespace(platform=platform))
    with pytest.raises(SnapshotMismatch, match=f"01234567 .*{cause}.*it is so"):
        await choice.loader(Runtime(SimpleNamespace(home=home), Settings(), tmp_path), node)


def test_a_container_that_covers_parts_of_proc_is_noticed_and_still_gets_a_jail():
    code = """
from zeish_kernel.vmm.jail import support
found = support.trial()
print(found.no_jail, found.no_proc and found.no_proc.cure)
"""
    # Linux gives no new /proc below a user namespace whose own has a part covered, as Podman's has.
    cover = 'mount --bind /dev/null /proc/uptime && exec "$@"'
    argv = ["unshare", "--map-root-user", "--mount", "sh", "-c", cover, "sh", sys.executable, "-c", code]
    assert re.fullmatch(r"None .*unmask=/proc.*\n", subprocess.check_output(argv, text=True))
