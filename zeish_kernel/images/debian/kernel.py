"""Debian's cloud kernel, taken apart into what a microVM boots from.

It ignores `virtio_mmio.device=` on its command line, so a VMM must describe its devices by ACPI.
"""

import lzma
import re
import shutil
import struct
import zlib
from pathlib import Path

import zstandard

from zeish_kernel.base.files import fsync
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images import folders
from zeish_kernel.images.debian.archive import Archive
from zeish_kernel.images.debian.index import unpack
from zeish_kernel.images.scratch import scratch
from zeish_kernel.images.tree import Tree

MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "virtio_net",
    "vmw_vsock_virtio_transport",
    "overlay",
    "squashfs",
    # ext4 asks for its checksum by name when it mounts, and a guest has no modprobe to answer.
    "crc32c_generic",
    "ext4",
    "fuse",
)


def install(home: Home, parent: Path, progress: Progress) -> tuple[str, list[str]]:
    """Fill `parent/RELEASE`. Returns the release, and the modules' names in load order."""
    archive = Archive(home, progress)
    index = archive.index()
    needs = index.newest("linux-image-cloud-amd64").needs
    name = next(options[0] for options in needs if options[0].startswith("linux-image-"))
    release = name.removeprefix("linux-image-")
    # Newer kernels come in parts, each named for the release.
    parts = [name, *(options[0] for options in index.newest(name).needs if options[0].endswith(release))]
    *debs, busybox_deb = archive.download([index.newest(part) for part in (*parts, "busybox-static")])

    progress(f"Unpacking Linux {release}")
    with scratch(home) as work:
        package, tools, out = Tree(), Tree(), work / "linux"
        for deb in debs:
            unpack(deb, package, work)
        unpack(busybox_deb, tools, work)
        (out / "modules").mkdir(parents=True)
        folders.write(package, out / "package")
        bz_image = _first(package, f"boot/vmlinuz-{release}", f"usr/lib/modules/{release}/vmlinuz")
        files = {"vmlinux": elf_of(bz_image), "busybox": _first(tools, "usr/bin/busybox", "bin/busybox")}
        modules = _load_order(package, release)
        files |= {f"modules/{module}.ko": code for module, code in modules.items()}
        for file, content in files.items():
            (out / file).write_bytes(content)
            (out / file).chmod(0o500 if file == "busybox" else 0o400)
            fsync(out / file)
        shutil.rmtree(parent / release, ignore_errors=True)
        out.rename(parent / release)
    return release, list(modules)


def elf_of(bz_image: bytes) -> bytes:
    """The ELF kernel inside a bzImage, found by the x86 boot protocol's header."""
    if bz_image[0x202:0x206] == b"HdrS":
        offset, length = struct.unpack_from("<II", bz_image, 0x248)
        start = (bz_image[0x1F1] + 1) * 512 + offset
        elf = _expand(bz_image[start : start + length])
        if elf.startswith(b"\x7fELF"):
            return elf
    raise ImageError(
        "Debian's kernel is packed in a way that this version can't read", "upgrade zeish-kernel"
    )


def _expand(data: bytes) -> bytes:
    # Streaming decoders, because the kernel's build appends the size after the stream.
    if data.startswith(b"\xfd7zXZ"):
        return lzma.LZMADecompressor().decompress(data)
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return zstandard.ZstdDecompressor().decompressobj().decompress(data)
    if data.startswith(b"\x1f\x8b"):
        return zlib.decompressobj(31).decompress(data)
    return data


def _load_order(package: Tree, release: str) -> dict[str, bytes]:
    """The package has no modules.dep, so each module's own `depends` field is read."""
    paths = {_module_name(path): path for path, _ in package.walk() if re.search(r"\.ko(\.\w+)?$", path)}
    listed = _first(package, f"usr/lib/modules/{release}/modules.builtin").decode()
    built_in = {_module_name(path) for path in listed.split()}
    ordered: dict[str, bytes] = {}

    def visit(name: str) -> None:
        if name in ordered or name in built_in:
            return
        code = _expand(_first(package, paths.get(name, f"module {name}")))
        depends = re.search(rb"\0depends=([\w,-]*)\0", code)
        for needed in filter(None, depends[1].decode().split(",") if depends else ()):
            visit(_module_name(needed))
        ordered[name] = code

    for name in MODULES:
        visit(name)
    return ordered


def _module_name(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0].replace("-", "_")


def _first(tree: Tree, *paths: str) -> bytes:
    for path in paths:
        if content := tree.read(path):
            return content
    raise ImageError(f"Debian's package has no {paths[0]}", "upgrade zeish-kernel")
