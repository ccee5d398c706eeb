"""A machine, as Cloud Hypervisor's API describes one.

A load is given this too, and never the copy in a snapshot, which could name any file.
"""

from zeish_kernel.store.records import Hardware
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.disks import disk
from zeish_kernel.vmm.kvm import sockets

_PLATFORM = f"zeish.link=vsock reboot=t {driver.KVM_LINUX_OPTIONS} swiotlb=noforce"


def for_boot(hardware: Hardware, command_line: str) -> dict[str, object]:
    linux = {"kernel": driver.KERNEL, "initramfs": driver.INITRAMFS, "cmdline": f"{command_line} {_PLATFORM}"}
    return {**for_load(hardware), "payload": linux}


def for_load(hardware: Hardware) -> dict[str, object]:
    zone = {"id": "ram", "size": hardware.memory, "file": driver.MEMORY, "shared": False}
    card = {"id": "net", "tap": driver.TAP, "mac": driver.GUEST_MAC}
    return {
        "cpus": {"boot_vcpus": hardware.vcpus, "max_vcpus": hardware.vcpus, "nested": False},
        "memory": {"size": 0, "zones": [zone], "thp": False},
        # One must be named, though only a boot opens it.
        "payload": {"kernel": driver.KERNEL},
        "disks": [_disk("image", driver.IMAGE, readonly=True), _disk("disk", disk.FILE, readonly=False)],
        "net": [card] if "net" in hardware.devices else None,
        "vsock": {"id": "link", "cid": 3, "socket": sockets.VSOCK},
        "serial": {"mode": "Tty"},
        "console": {"mode": "Off"},
    }


def _disk(name: str, path: str, *, readonly: bool) -> dict[str, object]:
    # Left to guess the format, it would obey a qcow2 header that the guest wrote.
    facts = {"id": name, "path": path, "readonly": readonly, "image_type": "Raw"}
    facts["sparse"] = not readonly  # or it allocates the whole of a raw disk at each start
    # Without a queue in the host's kernel, no read is still on its way into memory when the guest is paused.
    return {**facts, "disable_io_uring": True, "disable_aio": True}
