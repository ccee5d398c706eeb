"""What to tell the user of a cell that met one of the machine's limits."""

from __future__ import annotations

import re
import shutil

from zeish_kernel.base import drivers, emulation
from zeish_kernel.base.sizes import format_size
from zeish_kernel.kernel import environment
from zeish_kernel.kernel.cell import NO_SPACE, Cell
from zeish_kernel.kernel.message import Message
from zeish_kernel.machine.machine import Machine
from zeish_kernel.store.records import Vmm

KEEP = "Installed packages last as long as this machine. `%vm keep` gives them to this project's later kernels too."
MORE_MEMORY = (
    "raise the `memory` setting in zeish.toml, restart the kernel, and run `%recover --all` for the variables"
)
_GOOD_QEMU = f"QEMU {emulation.AVX2_FROM[0]} or later"
MISCOMPUTES = (
    "This snapshot's CPU has AVX2, which this host's QEMU gets wrong: sorting, as by `np.argsort` and "
    "`df.sort_values`, and other vector code may give wrong results, and may have before. To leave it and keep "
    "the files, restart the kernel, or pause a sandbox with `keep_memory=False`. Then compute those results again."
)
_PIP_INSTALL = re.compile(r"^[ \t]*[%!][^\n#]{0,80}\bpip3? +(-\S+ +){0,4}install\b", re.M)
_REFUSED = re.compile(
    r"Connection refused|ECONNREFUSED|Errno 111\b|Name or service not known"
    r"|Could ?n[o']t (connect to server|resolve host)"
)
_NEARLY_NOTHING = 16 << 20


def illegal_instruction(vmm: Vmm) -> tuple[str, str]:
    """The cause and the cure of a death by SIGILL."""
    cause = "The kernel's Python was killed by SIGILL: a library used an instruction that"
    if not drivers.is_emulated(vmm.name):
        return f"{cause} this host's CPU lacks", "install a build of it for older CPUs"
    if vmm.cpu.startswith(f"{emulation.X86_64_V2} "):
        return (
            f"{cause} this machine's emulated CPU lacks (it is x86-64-v2, with no AVX2)",
            "install that package's build for older CPUs, such as `polars[rtcompat]`, or start a new machine "
            f"on {_GOOD_QEMU} or on KVM, where it has AVX2",
        )
    return (
        f"{cause} the emulated CPU lacks (it is x86-64-v3: AVX2, but no AVX-512)",
        "install a build of it for x86-64-v3, or use a host with KVM",
    )


def shrunk(size: int, before: int) -> str:
    return (
        f"This snapshot's machine has {format_size(size)} of memory, not {format_size(before)}. "
        "To take its variables to one of the size that you have set, restart the kernel and run `%recover --all`."
    )


def installs_packages(code: str) -> bool:
    return bool(_PIP_INSTALL.search(code)) and "%vm keep" not in code


def for_connection(errors: str, machine: Machine) -> str | None:
    """Said once for a machine."""
    if not _REFUSED.search(errors) or machine.network.was_explained:
        return None
    machine.network.was_explained = True
    return (
        "This machine has its own localhost, and reaches only what the `network` setting admits. "
        'For a service on the host or a private network, list it there, as in ["internet", "localhost:5432"].'
    )


def for_cell(cell: Cell, reply: Message, machine: Machine) -> str | None:
    hardware, home = machine.platform.hardware, machine.runtime.home.path
    name, text = str(reply.content.get("ename")), str(reply.content.get("evalue"))
    if name == "ModuleNotFoundError":
        return environment.for_missing_module(machine.runtime)
    if said := for_connection(f"{text[:4000]}\n{cell.last_printed}", machine):
        return said
    if name.endswith("MemoryError"):
        size = format_size(hardware.memory)
        return f"The machine has {size} of memory: {MORE_MEMORY}."
    if "Read-only file system" in text and machine.runtime.settings.data_folders:
        return "The folders in `data_folders` can only be read: write to a folder of the project."
    if not (cell.out_of_disk or NO_SPACE in text or "Input/output error" in text):
        return None
    if shutil.disk_usage(home).free < _NEARLY_NOTHING:
        machine.runtime.store.release_reserve()
        return f"The host's disk that holds {home} is full: free some space, for example with `zeish gc`."
    if "Input/output error" in text:
        return None
    return (
        f"The machine's disk holds {format_size(hardware.disk)}: delete files or %undo, "
        "or raise the `disk` setting in zeish.toml, restart the kernel and run `%vm reset`."
    )
