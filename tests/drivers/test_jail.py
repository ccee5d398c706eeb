"""The jail of a running VMM, seen from outside, on whichever driver ZEISH_VMM names."""

import os
from pathlib import Path

import pytest


@pytest.mark.core
@pytest.mark.usefixtures("jail")
def test_the_guest_has_no_virtualization_and_the_vmm_is_confined_and_holds_shared_files_only_for_reading(
    kernel,
):
    kernel.run("%snapshot here")
    kernel.run("%restore here")
    assert not {"vmx", "svm"} & set(kernel.value("open('/proc/cpuinfo').read().split()"))
    record = max(kernel.machines().values(), key=lambda record: record.started)
    process = Path(f"/proc/{record.vmm_pid}")
    status = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines())
    assert record.vmm.partition("-")[0] in status["Name"]
    assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapPrm"], 16)) == ("2", "1", 0)
    for kind in ("user", "mnt", "net", "pid", "ipc"):
        assert os.readlink(process / "ns" / kind) != os.readlink(f"/proc/self/ns/{kind}")
    assert set(os.listdir(process / "root")) <= {
        "bin",
        "dev",
        "etc",
        "lib",
        "lib64",
        "nix",
        "proc",
        "usr",
        "vm",
    } | {Path(os.readlink(process / "exe")).parts[1]}
    assert not (process / "root" / kernel.home.path.relative_to("/") / "store").exists()
    assert os.statvfs(process / "root/vm/shared").f_flag & os.ST_RDONLY

    held = {fd: os.readlink(fd) for fd in (process / "fd").iterdir() if os.path.lexists(fd)}
    assert not [target for target in held.values() if "userfaultfd" in target]
    assert status["TracerPid"] == "0"
    shared = [fd for fd, target in held.items() if target.startswith("/vm/shared/")]
    assert shared and not [held[fd] for fd in shared if fd.lstat().st_mode & 0o200]
    maps = [line.split() for line in (process / "maps").read_text().splitlines()]
    assert {fields[1][3] for fields in maps if fields[-1] == "/vm/shared/memory"} == {"p"}
