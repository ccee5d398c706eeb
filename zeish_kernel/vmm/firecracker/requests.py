"""The API requests that boot, load and save a machine."""

from typing import NamedTuple

from zeish_kernel.store.records import Hardware
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.disks import disk
from zeish_kernel.vmm.firecracker import versions
from zeish_kernel.vmm.firecracker.versions import Version
from zeish_kernel.vmm.kvm.sockets import VSOCK

# Firecracker ends when the guest resets through the keyboard controller, which has nothing else to find.
_PLATFORM = (
    f"zeish.link=vsock reboot=k pci=off i8042.noaux i8042.nokbd swiotlb=noforce {driver.KVM_LINUX_OPTIONS}"
)

# It restores each vCPU's counter by itself, so they come apart at a load. Read through KVM, time still never goes back.
_SEVERAL_CPUS = "clocksource=kvm-clock"
_VMX, _SVM = (0x1, 5), (0x80000001, 2)
"""The leaf of CPUID, and the bit in ECX."""


class Request(NamedTuple):
    method: str
    route: str
    body: dict[str, object]


PAUSE = Request("PATCH", "/vm", {"state": "Paused"})
RESUME = Request("PATCH", "/vm", {"state": "Resumed"})


def boot(hardware: Hardware, command_line: str) -> list[Request]:
    size = {"vcpu_count": hardware.vcpus, "mem_size_mib": hardware.memory // versions.MIB}
    linux = {"kernel_image_path": driver.KERNEL, "initrd_path": driver.INITRAMFS}
    words = [command_line, _PLATFORM, *[_SEVERAL_CPUS] * (hardware.vcpus > 1)]
    puts: dict[str, dict[str, object]] = {
        "/machine-config": {**size, "track_dirty_pages": True},
        "/cpu-config": {"cpuid_modifiers": [_hidden(*_VMX), _hidden(*_SVM)]},
        "/boot-source": {**linux, "boot_args": " ".join(words)},
        "/drives/image": {**_drive("image", driver.IMAGE), "is_read_only": True},
        # Only with this cache type do the guest's flushes arrive, and make the qcow2 file whole.
        "/drives/disk": {**_drive("disk", disk.FILE), "is_read_only": False, "cache_type": "Writeback"},
        "/vsock": {"guest_cid": 3, "uds_path": VSOCK},
    }
    if "net" in hardware.devices:
        card: dict[str, object] = {
            "iface_id": "net",
            "host_dev_name": driver.TAP,
            "guest_mac": driver.GUEST_MAC,
        }
        puts["/network-interfaces/net"] = card
    puts["/actions"] = {"action_type": "InstanceStart"}
    return [Request("PUT", route, body) for route, body in puts.items()]


def _hidden(leaf: int, bit: int) -> dict[str, object]:
    cleared = {"register": "ecx", "bitmap": f"0b{'x' * (31 - bit)}0{'x' * bit}"}
    return {"leaf": hex(leaf), "subleaf": "0x0", "flags": 0, "modifiers": [cleared]}


def _drive(name: str, path: str) -> dict[str, object]:
    # A root device would add `root=` to the command line, and the initramfs chooses the root.
    return {"drive_id": name, "path_on_host": path, "is_root_device": False}


def load(version: Version, state: str) -> Request:
    body = {
        "snapshot_path": state,
        "mem_backend": {"backend_type": "File", "backend_path": driver.MEMORY},
        versions.dirty_tracking_field(version): True,
        "resume_vm": True,
    }
    return Request("PUT", "/snapshot/load", body)


def create(state: str, diff: str) -> Request:
    files = {"snapshot_path": state, "mem_file_path": diff}
    return Request("PUT", "/snapshot/create", {"snapshot_type": "Diff", **files})
